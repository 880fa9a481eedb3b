"""Read COCO-on-Places (Ahmed et al., 2021). Row 17 of `train.h5py` goes by `train.h5py/17`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from occamnets.data.samples import DataSource, Sample, Splits

CLASSES = ("boat", "airplane", "truck", "dog", "zebra", "horse", "bird", "train", "bus")
ANOMALIES = "anotest.h5py"

_SUFFIX = ".h5py"
_SCORED_ANOMALIES = 100  # as in both papers: average precision depends on how rare they are
_GROUPS = ("majority", "minority")
# By split. The paper tunes and reports on backgrounds that are seen, but no longer spurious.
_TRAINING_FILES = {"train": "train", "val": "valsgtest"}
_OTHER_FILES = {"test": "sgtest"} | {n: n for n in ("idtest", "oodtest", "validtest", "valoodtest")}
# No image in these has its class's own background, though `g` is 0 throughout the first.
_SHIFTED_FILES = ("valsgtest", "sgtest", "valoodtest", "oodtest")


def is_coco_on_places(folder: Path) -> bool:
    return any(map(is_part, _files(folder, with_test=True).values()))


def is_part(path: Path) -> bool:
    """Whether this is one of the set's HDF5 files."""
    return path.suffix == _SUFFIX and path.is_file()


def read_coco_on_places(source: DataSource, with_test: bool) -> Splits:
    source.check_needs_no_table()
    files = _files(source.path, with_test)
    splits = {name: _read(file) for name, file in files.items() if file.exists()}
    return {name: samples for name, samples in splits.items() if samples}


def rows(file: Path) -> list[Path]:
    """The paths of its images. Of the anomalies, those that the benchmark scores."""
    with _opened(file) as content:
        paths = [file / str(row) for row in range(len(content["images"]))]
    return paths[:_SCORED_ANOMALIES] if file.name == ANOMALIES else paths


def read_image(path: Path) -> Image.Image:
    with _opened(path.parent) as content:
        pixels = content["images"][int(path.name)]
        if not (pixels.min() >= -0.01 and pixels.max() <= 1.01):  # resizing can overshoot
            raise ValueError(f"image {path.name} has pixels outside 0 to 1")
    return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0))


def _files(folder: Path, with_test: bool) -> dict[str, Path]:
    stems = _TRAINING_FILES | (_OTHER_FILES if with_test else {})
    return {name: folder / f"{stem}{_SUFFIX}" for name, stem in stems.items()}


def _read(file: Path) -> list[Sample]:
    with _opened(file) as content:
        if "y" not in content:
            raise ValueError("it has no labels, 'y'")
        labels = _names(content, "y", CLASSES)
        if file.stem in _SHIFTED_FILES:
            groups = ["minority"] * len(labels)
        else:
            groups = _names(content, "g", _GROUPS) if "g" in content else []
    return [Sample(p, labels[i], groups[i] if groups else None) for i, p in enumerate(rows(file))]


def _names(content: Any, column: str, names: tuple[str, ...]) -> list[str]:
    numbers = content[column][()].ravel()
    if len(numbers) != len(content["images"]) or not np.isin(numbers, range(len(names))).all():
        raise ValueError(
            f"its {column!r} must be one integer for each image, from 0 to {len(names) - 1}"
        )
    return [names[int(number)] for number in numbers]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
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
