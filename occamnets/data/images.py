"""Find image files, and open them as RGB."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from occamnets.data import hdf5

MAX_PIXELS = 80_000_000
_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}
_SUFFIXES |= {".tif", ".tiff", ".webp"}
_RUN_FILES = ("run.json", "checkpoint.pt", "backbone.json", "features.safetensors", "cascade.json")
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}


class UnreadableImageError(ValueError):
    def __init__(self, message: str) -> None:
        # A DataLoader raises a worker's error anew, with a traceback in front of the message.
        super().__init__(message.rpartition(f"{type(self).__name__}: ")[2].strip())


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def entries(folder: Path) -> list[Path]:
    """Sorted, without hidden files, those that operating systems leave behind, and our runs."""
    return sorted(
        path
        for path in folder.iterdir()
        if not (
            path.name.startswith(".") or path.name.lower() in _SYSTEM_FILES or _holds_runs(path)
        )
    )


def _holds_runs(path: Path) -> bool:
    """Such as `runs` after `occamnets train . --out runs/first`."""
    if not path.is_dir():
        return False
    inside = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
    return any(entry.name in _RUN_FILES for entry in inside) or (
        bool(inside) and all(map(_holds_runs, inside))
    )


def files_under(folder: Path) -> Iterator[Path]:
    for path in entries(folder):
        yield from files_under(path) if path.is_dir() else [path]


def only_images(files: list[Path]) -> list[Path]:
    if others := [path for path in files if not is_image(path)]:
        warnings.warn(
            f"Skipped {len(others)} file(s) with no known image extension, such as {others[0]}.",
            stacklevel=2,
        )
    return [path for path in files if is_image(path)]


def find_images(paths: list[Path]) -> list[Path]:
    """The files named, and the images anywhere under the folders named."""
    found = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist. Give image files or folders of them.")
        if path.is_dir():
            images = only_images(list(files_under(path)))
        else:
            images = hdf5.image_paths(path) if hdf5.is_hdf5(path) else [path]
        if not images:
            raise ValueError(f"{path} holds no images. Give image files or folders of them.")
        found += images
    return found


def open_image(path: Path) -> Image.Image:
    if hdf5.is_hdf5(path.parent):
        try:
            return hdf5.read_image(path)
        except ValueError as error:
            raise UnreadableImageError(str(error)) from error
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray(np.asarray(image) / 257 + 0.5)
        return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")


def check_header(path: Path) -> None:
    """Catches most unreadable files without the cost of decoding them."""
    if not hdf5.is_hdf5(path.parent):
        with _opened(path):
            pass


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"it has more than {MAX_PIXELS:,} pixels"
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode in ("F", "I") and image.format != "PPM":
                raise ValueError("its 32-bit pixels have no set range, as 8-bit and 16-bit ones do")
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadableImageError(
            f"Cannot read the image {path}: {too_large}. Shrink it."
        ) from error
    except (OSError, ValueError, SyntaxError) as error:
        cause = "not an image file" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UnreadableImageError(
            f"Cannot read the image {path}: {cause}. Replace or remove it."
        ) from error
