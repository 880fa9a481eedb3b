"""Read COCO-on-Places (Ahmed et al., 2021) from its HDF5 files."""

from __future__ import annotations

from pathlib import Path

from occamnets.data import hdf5
from occamnets.data.samples import Sample, Splits

CLASSES = ("boat", "airplane", "truck", "dog", "zebra", "horse", "bird", "train", "bus")
ANOMALIES = "anotest.h5py"

_GROUPS = ("majority", "minority")
# By split. The paper tunes and reports on backgrounds that are seen, but no longer spurious.
_TRAINING_FILES = {"train": "train", "val": "valsgtest"}
_OTHER_FILES = {"test": "sgtest"} | {n: n for n in ("idtest", "oodtest", "validtest", "valoodtest")}


def is_coco_on_places(folder: Path) -> bool:
    return any(map(hdf5.is_hdf5, _files(folder, with_test=True).values()))


def read_coco_on_places(folder: Path, with_test: bool) -> Splits:
    files = _files(folder, with_test)
    splits = {name: _read(file) for name, file in files.items() if file.exists()}
    return {name: samples for name, samples in splits.items() if samples}


def _files(folder: Path, with_test: bool) -> dict[str, Path]:
    stems = _TRAINING_FILES | (_OTHER_FILES if with_test else {})
    return {name: folder / f"{stem}{hdf5.SUFFIX}" for name, stem in stems.items()}


def _read(file: Path) -> list[Sample]:
    labels, groups = _names(file, "y", CLASSES), _names(file, "g", _GROUPS)
    if labels is None:
        raise ValueError(f"{file} has no labels, 'y'. Download or generate it again.")
    paths = hdf5.image_paths(file)
    return [Sample(path, labels[i], groups[i] if groups else None) for i, path in enumerate(paths)]


def _names(file: Path, column: str, names: tuple[str, ...]) -> list[str] | None:
    numbers = hdf5.read_column(file, column)
    if numbers and not 0 <= min(numbers) <= max(numbers) < len(names):
        raise ValueError(
            f"{file} is not a COCO-on-Places file: its {column!r} must be from 0 to "
            f"{len(names) - 1}. Download or generate it again."
        )
    return None if numbers is None else [names[number] for number in numbers]
