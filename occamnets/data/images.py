"""Find image files, decode them, check them, and recognise them by their content.

An image in one of COCO-on-Places' HDF5 files has the path `<file>/<row>`.
"""

import hashlib
import io
import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from occamnets._common.display import with_progress
from occamnets._common.files import LOCK_FILE
from occamnets.data.samples import Splits

MAX_PIXELS = 80_000_000
ANOMALIES = "anotest.h5py"
_SCORED_ANOMALIES = 100  # as in both papers: average precision depends on how rare they are
_EXTENSION = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|p[gp]m|png|tiff?|webp)", re.IGNORECASE)
# Of Pillow's other formats, some are little tested, and EPS runs a program.
_UPLOAD_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_MAX_UPLOAD_SIDE = 2**16  # resizing a long, thin image takes gigabytes
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}
# Every folder that a command writes has one of these, with our `format_version` in it.
_DESCRIPTIONS = ("run.json", "backbone.json", "cascade.json")
_FILES_AT_ONCE = 64
_TAIL_BYTES = 256


def find_images(paths: list[Path], skip_bad_files: bool = False) -> list[Path]:
    """List the files named, and the images anywhere under the folders named."""
    found = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist. Give image files or folders of them.")
        if path.is_dir():
            images = only_images(list(files_under(path)))
        else:
            images = hdf5_images(path) if is_hdf5(path) else [path]
        if not images:
            raise ValueError(f"{path} holds no images. Give image files or folders of them.")
        found += images
    return check_images_open(found, skip_bad_files=True) if skip_bad_files else found


def is_image(path: Path) -> bool:
    return bool(_EXTENSION.fullmatch(path.suffix)) and not path.is_dir()


def only_images(files: list[Path]) -> list[Path]:
    if others := [path for path in files if not is_image(path)]:
        warnings.warn(
            f"Skipped {len(others)} file(s) with no known image extension, such as {others[0]}.",
            stacklevel=2,
        )
    return [path for path in files if is_image(path)]


def files_under(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    """Yield the files at any depth. A folder that several links lead to is read once."""
    seen = seen or set()
    if folder.resolve() in seen:
        warnings.warn(f"Skipped {folder}: a link already led to its files.", stacklevel=2)
        return
    seen.add(folder.resolve())
    for path in entries(folder):
        yield from files_under(path, seen) if path.is_dir() else [path]


def entries(folder: Path) -> list[Path]:
    """List a folder in order, without hidden and system files, our outputs, or links that loop."""
    found, here = [], folder.resolve()
    for path in sorted(_visible(folder)):
        if not path.is_dir():
            found.append(path)
        elif here.is_relative_to(path.resolve()):
            warnings.warn(f"Skipped {path}: it links back to a folder above it.", stacklevel=2)
        elif not _is_output(path):
            found.append(path)
        elif picture := next(filter(is_image, path.rglob("*")), None):
            warnings.warn(
                f"Skipped {path}, with pictures such as {picture.name}: occamnets wrote a run "
                "there. Keep runs and data apart.",
                stacklevel=2,
            )
    return found


def _visible(folder: Path) -> list[Path]:
    paths = folder.iterdir()
    return [p for p in paths if not (p.name.startswith(".") or p.name.lower() in _SYSTEM_FILES)]


def _is_output(folder: Path) -> bool:
    """Whether a command wrote this folder, or every folder in it, as after `--out runs/first`."""
    if (folder / LOCK_FILE).exists() and not any(map(is_image, folder.iterdir())):
        return True  # a run under way, or killed before its first epoch
    for name in _DESCRIPTIONS:
        with suppress(OSError, ValueError, TypeError):
            if "format_version" in json.loads((folder / name).read_bytes()):
                return True
    inside = _visible(folder)
    return bool(inside) and all(p.is_dir() and not p.is_symlink() and _is_output(p) for p in inside)


def open_image(path: Path) -> Image.Image:
    """Decode an image and turn it upright. It keeps its mode: `Preprocessing` makes it RGB."""
    if is_hdf5(path.parent):
        with open_hdf5(path.parent) as content:
            pixels = content["images"][int(path.name)].transpose(1, 2, 0)
            if not (pixels.min() >= -0.01 and pixels.max() <= 1.01):  # resizing can overshoot
                raise ValueError(f"image {path.name} has pixels outside 0 to 1")
        return Image.fromarray((pixels.clip(0, 1) * 255).round().astype("uint8"))
    try:
        return _decode(Image.open(path))
    except Exception as error:  # each of Pillow's decoders has its own
        raise ValueError(
            f"Cannot read the image {path}: {_cause(error)}. Replace or remove it."
        ) from error


def open_upload(content: bytes) -> Image.Image:
    """Decode a file's bytes as `open_image` does, where they come from a stranger."""
    try:
        if not content:
            raise ValueError("it is empty")
        image = Image.open(io.BytesIO(content), formats=_UPLOAD_FORMATS)
        if max(image.size) > _MAX_UPLOAD_SIDE:
            raise ValueError(f"a side has more than {_MAX_UPLOAD_SIDE:,} pixels")
        return _decode(image)
    except Exception as error:
        raise ValueError(
            f"Cannot read the upload: {_cause(error)}. Send one whole photo, as any of "
            f"{', '.join(_UPLOAD_FORMATS)}."
        ) from error


def fault_of(path: Path) -> str | None:
    """Say why `open_image` would refuse the file, or return None if it would not."""
    try:
        if not is_hdf5(path.parent):
            _decode(Image.open(path), small=True)
    except Exception as error:
        return _cause(error)
    return None


def _decode(image: Image.Image, small: bool = False) -> Image.Image:
    with image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.mode in ("F", "I") and image.format != "PPM":
            raise ValueError("its 32-bit pixels have no set range, as 8-bit and 16-bit ones do")
        if small:
            image.draft("L", (1, 1))  # reads all of a JPEG, at a fraction of the cost
        image.load()
        image.getexif()
        image.info.pop("exif", None)  # else Pillow rewrites it, and fails on any mistyped tag
        return ImageOps.exif_transpose(image)


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it has more than {MAX_PIXELS:,} pixels"
    if isinstance(error, Image.UnidentifiedImageError):
        return "not an image file"
    return getattr(error, "strerror", None) or str(error)


def has_transparency(path: Path) -> bool:
    if is_hdf5(path.parent):
        return False
    with Image.open(path) as image:
        return image.has_transparency_data


def is_hdf5(path: Path) -> bool:
    return path.suffix == ".h5py" and path.is_file()


def hdf5_images(file: Path) -> list[Path]:
    """List the file's images. Of the anomalies, these are the ones that the benchmark scores."""
    with open_hdf5(file) as content:
        paths = [file / str(row) for row in range(len(content["images"]))]
    return paths[:_SCORED_ANOMALIES] if file.name == ANOMALIES else paths


@contextmanager
def open_hdf5(file: Path) -> Iterator[Any]:
    """Open a COCO-on-Places file. An error within the block is reported as the file's fault."""
    try:
        import h5py
    except ModuleNotFoundError as error:
        raise ImportError(f'Reading {file} needs h5py: pip install "occamnets[hdf5]"') from error
    try:
        with h5py.File(file, "r", locking=False) as content:
            shape: tuple[int, ...] = getattr(content.get("images"), "shape", ())
            if len(shape) != 4 or shape[1] != 3:
                raise ValueError("it has no 'images' of shape (N, 3, height, width)")
            yield content
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{file} is not a COCO-on-Places file: {error}. Download or generate it again."
        ) from error


def check_images_open(
    paths: Sequence[Path], progress: bool = True, skip_bad_files: bool = False
) -> list[Path]:
    """Decode every image and return the good ones. One error, or warning, lists all the others."""
    shares = [paths[i : i + _FILES_AT_ONCE] for i in range(0, len(paths), _FILES_AT_ONCE)]
    with ThreadPoolExecutor(min(32, os.cpu_count() or 1)) as threads:
        results = chain.from_iterable(threads.map(lambda s: list(map(fault_of, s)), shares))
        checked = with_progress(results, "Checking images", progress, len(paths))
        faults = {path: fault for path, fault in zip(paths, checked, strict=True) if fault}
    good = [path for path in paths if path not in faults]
    listed = "".join(f"\n  {path}: {fault}" for path, fault in faults.items())
    if faults and not (skip_bad_files and good):
        remedy = "Replace or remove them, or pass --skip-bad-files" if good else "Replace them"
        raise ValueError(f"Cannot read {len(faults):,} image(s):{listed}\n{remedy}.")
    if faults:
        warnings.warn(f"Skipped {len(faults):,} unreadable image(s):{listed}", stacklevel=2)
    return good


def without_bad_files(splits: Splits) -> Splits:
    good = set(check_images_open([s.path for s in chain(*splits.values())], skip_bad_files=True))
    kept = {name: [s for s in samples if s.path in good] for name, samples in splits.items()}
    if empty := [name for name, samples in kept.items() if not samples]:
        raise ValueError(f"No image of the {empty[0]} split can be read. Replace them.")
    return kept


def image_hashes(paths: Sequence[Path]) -> list[int]:
    return [image_hash(path) for path in with_progress(paths, "Reading images")]


def image_hash(path: Path) -> int:
    """Hash a file's bytes, or the pixels of an image in an HDF5 file."""
    return hash_of(path.read_bytes() if path.is_file() else open_image(path).tobytes())


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def warn_of_copies(splits: Splits, scored: str) -> None:
    """Warn of images that have two labels, or are in both the train and the `scored` split."""
    places: dict[Path, set[tuple[str, str]]] = defaultdict(set)
    for name, samples in splits.items():
        for sample in samples:
            places[sample.path].add((name, sample.label))
    leaked, mislabelled = [], []
    for copies in _same_content(list(places)):
        names, labels = map(set, zip(*chain(*(places[path] for path in copies)), strict=True))
        files = " = ".join(map(str, copies[:2]))
        if scored != "train" and {"train", scored} <= names:
            leaked.append(files)
        if len(labels) > 1:
            mislabelled.append(f"{files} ({' and '.join(map(repr, sorted(labels)))})")
    warn_of_leaks(leaked, f"both train and {scored}", scored)
    if mislabelled:
        warnings.warn(
            f"{len(mislabelled):,} image(s) have more than one label, such as {mislabelled[0]}. "
            "Keep one for each: a model gives one answer.",
            stacklevel=2,
        )


def warn_of_leaks(images: Sequence[object], where: str, scored: str) -> None:
    if images:
        warnings.warn(
            f"{len(images):,} image(s) are listed under {where}, such as {images[0]}, so {scored} "
            "accuracy will be too high. Remove the copies.",
            stacklevel=2,
        )


def _same_content(paths: list[Path]) -> list[list[Path]]:
    """Group files that have the same bytes. Sizes and tails tell most apart without a full read."""
    groups = [[path for path in paths if path.is_file() and path.stat().st_size]]
    for key in (lambda path: path.stat().st_size, _tail, image_hash):
        parts = defaultdict(list)
        for number, group in enumerate(groups):
            for path in group:
                parts[number, len(group) > 1 and key(path)].append(path)
        groups = list(parts.values())
    return groups


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read()
