"""Open the DATA that a command is given, and serve its images."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, StackDataset

from occamnets.data.folders import UnlabelledError, read_folders, split_folders
from occamnets.data.images import (
    files_under,
    find_images,
    is_image,
    open_image,
    readable,
    readable_splits,
)
from occamnets.data.label_table import check_no_table_is_missed, metadata_files, read_table
from occamnets.data.samples import (
    UNSPLIT,
    DataSource,
    Sample,
    Splits,
    abridged,
    spelled_as,
    with_one_spelling,
)
from occamnets.paper.datasets import (
    is_archive,
    is_celeba,
    is_coco_on_places,
    is_part,
    read_archive,
    read_celeba,
    read_coco_on_places,
)

_PUBLISHED = (
    (is_archive, read_archive),
    (is_coco_on_places, read_coco_on_places),
    (is_celeba, read_celeba),
)


def read_splits(data: DataSource | Path, with_test: bool = True) -> Splits:
    """Without the test split, that one may be unlabelled, and there may be no split left."""
    source = data if isinstance(data, DataSource) else DataSource(data)
    if not source.path.exists():
        raise FileNotFoundError(f"{data} does not exist. Give a folder of images or a CSV file.")
    if is_part(source.path):
        raise ValueError(
            f"{data} is one part of a data set. Give its folder, and choose a --split."
        )
    splits = _read(source, with_test)
    return readable_splits(splits) if source.skip_bad_files else splits


def _read(source: DataSource, with_test: bool) -> Splits:
    if not source.path.is_dir():
        splits = read_table(source, with_test)
    elif read := next((read for matches, read in _PUBLISHED if matches(source.path)), None):
        return read(source, with_test)
    elif tables := metadata_files(source):
        splits = _read_with_metadata(source, tables, with_test)
    else:
        splits = _read_by_names(source, with_test)
    return with_one_spelling(splits, source.path)


def _read_with_metadata(source: DataSource, tables: dict[str, Path], with_test: bool) -> Splits:
    if UNSPLIT in tables:
        splits = read_table(replace(source, path=tables[UNSPLIT]), with_test)
        if with_test or UNSPLIT in splits:
            _warn_of_unlisted(tables[UNSPLIT], splits)
        return splits
    splits = {}
    for name, folder in split_folders(source.path).items():
        if name == "test" and not with_test:
            continue
        if name in tables:
            listed = read_table(replace(source, path=tables[name]))
            _warn_of_unlisted(tables[name], listed)
        else:
            listed = read_folders(folder, with_test=True)
        splits[name] = [sample for samples in listed.values() for sample in samples]
    return splits


def _warn_of_unlisted(table: Path, splits: Splits) -> None:
    listed = {sample.path for samples in splits.values() for sample in samples}
    if others := [p for p in files_under(table.parent) if p not in listed and is_image(p)]:
        warnings.warn(
            f"Skipped {len(others):,} image(s) that {table} does not list, such as {others[0]}.",
            stacklevel=2,
        )


def _read_by_names(source: DataSource, with_test: bool) -> Splits:
    source.check_needs_no_table()
    try:
        splits = read_folders(source.path, with_test)
    except UnlabelledError:  # a table of those images would be the better remedy
        loose = (p for folder in split_folders(source.path).values() for p in folder.iterdir())
        check_no_table_is_missed(source.path, dict.fromkeys(loose, ""))
        raise
    labels = {sample.path: sample.label for samples in splits.values() for sample in samples}
    check_no_table_is_missed(source.path, labels)
    return splits


def is_only_folders(data: DataSource) -> bool:
    """Whether DATA is no table or published set, so that its images can be had without labels."""
    has_own_layout = any(matches(data.path) for matches, _ in _PUBLISHED)
    return data.path.is_dir() and not has_own_layout and not metadata_files(data)


def image_files(data: DataSource, with_test: bool) -> dict[str, list[Path]]:
    """By split, for work that needs no labels. In folders they may be at any depth."""
    if not is_only_folders(data):
        return {n: [s.path for s in each] for n, each in read_splits(data, with_test).items()}
    data.check_needs_no_table()
    folders = {n: f for n, f in split_folders(data.path).items() if with_test or n != "test"}
    return {name: usable_images([f], data.skip_bad_files) for name, f in folders.items()}


def usable_images(paths: list[Path], skip_bad_files: bool) -> list[Path]:
    """The files named, and the images anywhere under the folders named."""
    found = find_images(paths)
    return readable(found, skip_bad_files=True) if skip_bad_files else found


def check_images_open(paths: Sequence[Path], progress: bool) -> None:
    """So that a bad file stops a job at its start."""
    readable(paths, skip_bad_files=False, progress=progress)


def labelled_images(
    samples: Sequence[Sample], classes: Sequence[str], transform: Callable[[Image.Image], Tensor]
) -> Dataset[Any]:
    """Pairs of an image and its label's position in `classes`."""
    numbers = {name: number for number, name in enumerate(classes)}
    spelled, labels = spelled_as(classes, {sample.label for sample in samples}), []
    for sample in samples:
        if spelled[sample.label] not in numbers:
            raise ValueError(
                f"{sample.path} has the label {sample.label!r}, which is not one of the model's "
                f"classes ({abridged(classes)}). Rename the label, or leave those images out."
            )
        labels.append(numbers[spelled[sample.label]])
    return StackDataset(ImageFiles([sample.path for sample in samples], transform), labels)  # type: ignore[arg-type]


class ImageFiles(Dataset[Tensor]):
    """Reads each image when it is asked for."""

    def __init__(self, paths: Sequence[Path], transform: Callable[[Image.Image], Tensor]) -> None:
        self.paths = paths
        self.transform = transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(open_image(self.paths[index]))
