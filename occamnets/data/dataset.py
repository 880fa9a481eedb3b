"""Open the DATA that a command is given, and serve its images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, StackDataset

from occamnets._common.progress import with_progress
from occamnets.data import hdf5
from occamnets.data.celeba import is_celeba, read_celeba
from occamnets.data.coco_on_places import is_coco_on_places, read_coco_on_places
from occamnets.data.folders import read_folders, split_folders
from occamnets.data.images import check_header, find_images, open_image
from occamnets.data.mnist_archive import is_archive, read_archive
from occamnets.data.samples import UNSPLIT, Sample, Splits, abridged
from occamnets.data.table import read_table

_PUBLISHED = (
    (is_archive, read_archive),
    (is_coco_on_places, read_coco_on_places),
    (is_celeba, read_celeba),
)


def read_splits(data: Path, with_test: bool = True) -> Splits:
    """Without the test split, that one may be unlabelled."""
    if not data.exists():
        raise FileNotFoundError(f"{data} does not exist. Give a folder of images or a CSV file.")
    if hdf5.is_hdf5(data):
        raise ValueError(
            f"{data} is one part of a data set. Give its folder, and choose a --split."
        )
    if not data.is_dir():
        return read_table(data, with_test)
    read = next((read for matches, read in _PUBLISHED if matches(data)), read_folders)
    return read(data, with_test)


def has_own_layout(data: Path) -> bool:
    """Whether a folder is a published data set, and not merely folders of images."""
    return any(matches(data) for matches, _ in _PUBLISHED)


def training_images(data: Path) -> list[Path]:
    """The train split's files, or all where there are no splits. Folders need no labels."""
    if data.is_dir() and not has_own_layout(data):
        found = {name: [folder] for name, folder in split_folders(data).items()}
    else:
        found = {
            n: [s.path for s in each] for n, each in read_splits(data, with_test=False).items()
        }
    if not (paths := found.get("train") or found.get(UNSPLIT)):
        raise ValueError(f"{data} has no train split. Add one.")
    return sorted(find_images(paths) if paths[0].is_dir() else paths)


def check_images_open(paths: Sequence[Path], progress: bool) -> None:
    """So that a bad file stops a job at its start."""
    for path in with_progress(paths, "Checking images", show=progress):
        check_header(path)


def labelled_images(
    samples: Sequence[Sample], classes: Sequence[str], transform: Callable[[Image.Image], Tensor]
) -> Dataset[Any]:
    """Pairs of an image and its label's position in `classes`."""
    numbers = {name: number for number, name in enumerate(classes)}
    labels = []
    for sample in samples:
        if sample.label not in numbers:
            raise ValueError(
                f"{sample.path} has the label {sample.label!r}, which is not one of the model's "
                f"classes ({abridged(classes)}). Rename the label, or leave those images out."
            )
        labels.append(numbers[sample.label])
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
