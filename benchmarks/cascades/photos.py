"""The photos of each data set: to train on, to choose a cascade on, and to test it."""

import csv
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.datasets import ImageFolder

from occamnets import Preprocessing

TRAINING_PHOTOS, TEST_PHOTOS = 2400, 2400
Files = Sequence[tuple[str | Path, int]]


class Photos(Dataset[tuple[Tensor, int]]):
    """Squashed to a square once, and kept in memory."""

    def __init__(self, files: Files, preprocessing: Preprocessing) -> None:
        self.preprocessing, size = preprocessing, preprocessing.size
        self.images = [Image.open(file).convert("RGB").resize((size, size)) for file, _ in files]
        self.labels = [label for _, label in files]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> tuple[Tensor, int]:
        return self.preprocessing(self.images[i]), self.labels[i]


class Splits(NamedTuple):
    train: Dataset[tuple[Tensor, int]]
    calibration: Dataset[tuple[Tensor, int]]
    test: Dataset[tuple[Tensor, int]]
    classes: int
    preprocessing: Preprocessing


def trashnet(folder: Path) -> Splits:
    files = _shuffled(ImageFolder(folder).samples)
    return _splits(files[:1000], files[1000:2000], files[2000:], size=224)


def intel(folder: Path) -> Splits:
    train, test = (_shuffled(ImageFolder(folder / s).samples) for s in ("seg_train", "seg_test"))
    return _splits(train[:TRAINING_PHOTOS], train[-1500:], test[:TEST_PHOTOS], size=150)


def waterbirds(folder: Path, calibration: int = 1199) -> Splits:
    """Its validation and test photos are alike, so those are shuffled together."""
    with (folder / "metadata.csv").open() as file:
        rows = _shuffled([*csv.DictReader(file)])
    train, others = (
        [(folder / r["img_filename"], int(r["y"])) for r in rows if r["split"] in splits]
        for splits in ("0", "12")
    )
    return _splits(train[:TRAINING_PHOTOS], others[:calibration], others[-TEST_PHOTOS:], size=224)


def _shuffled(items: list) -> list:
    return random.Random(0).sample(items, len(items))


def _splits(*parts: Files, size: int) -> Splits:
    classes = 1 + max(label for _, label in parts[0])
    preprocessing = Preprocessing(size, crop_share=1, interpolation="bicubic", fit="squash")
    return Splits(*(Photos(files, preprocessing) for files in parts), classes, preprocessing)
