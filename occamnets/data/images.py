"""Find image files, decode them, check them, and know them by their content."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

from PIL import Image, ImageOps

from occamnets._common.display import with_progress
from occamnets._common.files import LOCK_FILE
from occamnets.data.samples import Splits
from occamnets.paper import datasets as coco_on_places

MAX_PIXELS = 80_000_000
_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}

_FILES_AT_ONCE = 64
_TAIL_BYTES = 256
_SUFFIXES |= {".tif", ".tiff", ".webp"}
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}
# Every folder that a command writes has one of these, with our `format_version` in it.
_DESCRIPTIONS = ("run.json", "backbone.json", "cascade.json")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def entries(folder: Path) -> list[Path]:
    """What may be data, sorted: no hidden or system file, output of ours, or link that loops."""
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


def files_under(top: Path) -> Iterator[Path]:
    """At any depth. A folder that links lead to more than once is read once."""
    seen: set[Path] = set()

    def walk(folder: Path) -> Iterator[Path]:
        if folder.resolve() in seen:
            warnings.warn(f"Skipped {folder}: a link already led to its files.", stacklevel=2)
            return
        seen.add(folder.resolve())
        for path in entries(folder):
            yield from walk(path) if path.is_dir() else [path]

    return walk(top)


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
            images = coco_on_places.rows(path) if coco_on_places.is_part(path) else [path]
        if not images:
            raise ValueError(f"{path} holds no images. Give image files or folders of them.")
        found += images
    return found


def open_image(path: Path) -> Image.Image:
    """Upright, and in the file's own mode: `Preprocessing` makes it RGB."""
    if coco_on_places.is_part(path.parent):
        return coco_on_places.read_image(path)
    try:
        return _decode(path)
    except Exception as error:  # each of Pillow's decoders has its own
        raise ValueError(
            f"Cannot read the image {path}: {_cause(error)}. Replace or remove it."
        ) from error


def fault_of(path: Path) -> str | None:
    """Why `open_image` would refuse the file, if it would."""
    try:
        if not coco_on_places.is_part(path.parent):
            _decode(path, small=True)
    except Exception as error:
        return _cause(error)
    return None


def _decode(path: Path, small: bool = False) -> Image.Image:
    with Image.open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.mode in ("F", "I") and image.format != "PPM":
            raise ValueError("its 32-bit pixels have no set range, as 8-bit and 16-bit ones do")
        if small:
            image.draft("L", (1, 1))  # reads all of a JPEG, at a fraction of the cost
        image.load()
        image.getexif()
        image.info.pop("exif", None)  # or Pillow writes it anew, which one mistyped tag fails
        return ImageOps.exif_transpose(image)


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it has more than {MAX_PIXELS:,} pixels"
    if isinstance(error, Image.UnidentifiedImageError):
        return "not an image file"
    return getattr(error, "strerror", None) or str(error)


def has_transparency(path: Path) -> bool:
    if coco_on_places.is_part(path.parent):
        return False
    with Image.open(path) as image:
        return image.has_transparency_data


def image_hashes(paths: Sequence[Path]) -> list[int]:
    return [image_hash(path) for path in with_progress(paths, "Reading images")]


def image_hash(path: Path) -> int:
    """Of its content, whatever its name. A row of an HDF5 file has no bytes of its own."""
    return hash_of(path.read_bytes() if path.is_file() else open_image(path).tobytes())


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def readable(paths: Sequence[Path], skip_bad_files: bool, progress: bool = True) -> list[Path]:
    """Decodes them all. One error lists the bad ones, unless those are to be left out."""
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


def readable_splits(splits: Splits) -> Splits:
    """Without the bad files."""
    paths = [sample.path for samples in splits.values() for sample in samples]
    good = set(readable(paths, skip_bad_files=True))
    kept = {name: [s for s in samples if s.path in good] for name, samples in splits.items()}
    if empty := [name for name, samples in kept.items() if not samples]:
        raise ValueError(f"No image of the {empty[0]} split can be read. Replace them.")
    return kept


def warn_of_copies(splits: Splits, scored: str) -> None:
    """Of an image with two labels, or in both the train split and the `scored` one."""
    places: dict[Path, set[tuple[str, str]]] = defaultdict(set)
    for name, samples in splits.items():
        for sample in samples:
            places[sample.path].add((name, sample.label))
    leaked, mislabelled = [], []
    for copies in _same_content(list(places)):
        names, labels = map(set, zip(*set().union(*map(places.__getitem__, copies)), strict=True))
        files = " = ".join(map(str, copies[:2]))
        leaked += [files] * (scored != "train" and {"train", scored} <= names)
        mislabelled += [f"{files} ({' and '.join(map(repr, sorted(labels)))})"] * (len(labels) > 1)
    warn_of_repeats(leaked, f"both train and {scored}", scored)
    if mislabelled:
        warnings.warn(
            f"{len(mislabelled):,} image(s) have more than one label, such as {mislabelled[0]}. "
            "Keep one for each: a model gives one answer.",
            stacklevel=2,
        )


def warn_of_repeats(images: Sequence[object], where: str, scored: str) -> None:
    if images:
        warnings.warn(
            f"{len(images):,} image(s) are listed under {where}, such as {images[0]}, so {scored} "
            "accuracy will be too high. Remove the copies.",
            stacklevel=2,
        )


def _same_content(paths: list[Path]) -> list[list[Path]]:
    """Files with the same bytes, together. The cheap tests spare reading most of them."""
    groups = [[path for path in paths if path.is_file() and path.stat().st_size]]
    for test in (lambda path: path.stat().st_size, _tail, image_hash):
        groups = [part for group in groups for part in _divided(group, test)]
    return groups


def _divided(paths: list[Path], test: Callable[[Path], Hashable]) -> Iterable[list[Path]]:
    parts = defaultdict(list)
    for path in paths:
        parts[len(paths) > 1 and test(path)].append(path)
    return parts.values()


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read()
