"""The sets of photos, and a frozen ResNet's features of each part of them."""

import csv
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from occamnets import wrap
from occamnets.data.preprocessing import Preprocessing
from occamnets.debias import FrozenFeatures
from occamnets.debias.features import Source
from shifted.planted import Photo, paste, plant


@dataclass(frozen=True)
class PhotoSet:
    """Its parts are `train`, `familiar`, and two that are shifted: `val` and `test`."""

    name: str
    size: int
    parts: Callable[[str], list[Photo]]
    classes: list[str]
    work: Path
    backbone: str = "resnet18"

    def model(self) -> nn.Module:
        return timm.create_model(f"{self.backbone}.a1_in1k", True, num_classes=len(self.classes))

    @cached_property
    def occamnet(self) -> nn.Module:
        """As `occamnets train` builds it. A refit replaces all that an earlier one changed."""
        example = torch.empty(1, 3, self.size, self.size)
        return wrap(self.model(), example_input=example)

    @cached_property
    def features(self) -> Callable[[str], FrozenFeatures]:
        """Of a part. They are kept, and so are the restyled ones that a refit adds."""
        return cache(self._read)

    def images(self, part: str) -> Dataset:
        return _Prepared(self, part)

    def _read(self, part: str) -> FrozenFeatures:
        if (self.name, part) == ("unmarked", "familiar"):
            part = "test"
        file, batches = self.work / f"{self.name}-{part}.pt", DataLoader(self.images(part), 8)
        if not file.exists():
            self.work.mkdir(parents=True, exist_ok=True)
            torch.save(vars(FrozenFeatures.of(self.model(), batches)) | {"source": None}, file)
        source = Source(batches, (3, self.size, self.size))
        return replace(FrozenFeatures(**torch.load(file)), source=source)


class _Prepared(Dataset):
    def __init__(self, photos: PhotoSet, part: str) -> None:
        self.photos, self.classes = photos.parts(part), photos.classes
        self.prepare = Preprocessing(photos.size, crop_share=0.95, interpolation="bicubic")

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        path, label, _ = self.photos[row]
        return self.prepare(Image.open(path).convert("RGB")), self.classes.index(label)


def styles(folder: Path, work: Path) -> PhotoSet:
    tables = {
        "train": ("train-groups.csv", "train"),
        "familiar": ("train-groups.csv", "val"),
        "val": ("balanced.csv", "val"),
        "test": ("test.csv", "test"),
    }

    def parts(part: str) -> list[Photo]:
        table, split = tables[part]
        with (folder / table).open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["split"] == split]
        return [Photo(folder / row["path"], row["label"], row["group"]) for row in rows]

    return PhotoSet("styles", 160, parts, _classes(parts("train")), work)


def imagenet20(folder: Path, work: Path, marked: bool = False) -> PhotoSet:
    """The familiar part is the test photos again, with marks that follow the class."""
    classes = sorted(each.name for each in (folder / "train").iterdir())

    def parts(part: str) -> list[Photo]:
        paths = sorted((folder / part.replace("familiar", "test")).glob("*/*"))
        photos = [Photo(path, path.parent.name) for path in paths]
        if not marked:
            return photos
        return plant(photos, classes, part in ("val", "test"), work / "watermark" / part)

    return PhotoSet("watermark" if marked else "unmarked", 160, parts, classes, work)


def bar(folder: Path, work: Path) -> PhotoSet:
    """Every tenth training photo is held out as familiar. `val` is every third of `test`."""

    def parts(part: str) -> list[Photo]:
        paths = sorted((folder / ("test" if part in ("val", "test") else "train")).iterdir())
        photos = [Photo(path, path.stem.rpartition("_")[0]) for path in paths]
        if part == "train":
            del photos[::10]
        return photos[:: {"familiar": 10, "val": 3}.get(part, 1)]

    return PhotoSet("bar", 320, parts, _classes(parts("train")), work)


def waterbirds(folder: Path, work: Path, backbone: str) -> PhotoSet:
    """`test` has 500 photos of each group, and `familiar` some of those, in training's shares."""

    def parts(part: str) -> list[Photo]:
        split = {"train": "0", "val": "1"}.get(part, "2")
        with (folder / "metadata.csv").open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["split"] == split]
        photos = [Photo(folder / row["img_filename"], row["y"], row["place"]) for row in rows]
        if split != "2":
            return photos
        random.Random(0).shuffle(photos)  # they are sorted by species
        sizes = Counter(photo[1:] for photo in parts("train"))
        return [
            photo
            for cell, size in sorted(sizes.items())
            for photo in [p for p in photos if p[1:] == cell][
                : 500 if part == "test" else size // 10
            ]
        ]

    return PhotoSet(f"waterbirds-{backbone}", 224, parts, ["0", "1"], work, backbone)


def pasted(
    name: str,
    objects: Path,
    scenes: Path,
    work: Path,
    *,
    side: float,
    following: float,
    size: int,
    classes: int = 6,
) -> PhotoSet:
    """Small objects on scenes, from two folders of classes. No photo of either is used twice."""
    names = sorted(each.name for each in objects.iterdir())[:classes]
    kinds = sorted(each.name for each in scenes.iterdir())[:classes]
    tenths = {"train": (0, 5), "familiar": (5, 6), "val": (6, 8), "test": (8, 10)}

    def share(folder: Path, part: str, most: int | None = None) -> list[Path]:
        paths = sorted(folder.iterdir())
        random.Random(0).shuffle(paths)
        start, stop = (len(paths[:most]) * tenth // 10 for tenth in tenths[part])
        return paths[start:stop]

    @cache
    def parts(part: str) -> list[Photo]:
        photos = [Photo(path, each) for each in names for path in share(objects / each, part, 600)]
        places = {kind: share(scenes / kind, part) for kind in kinds}
        rate = None if part in ("val", "test") else following
        return paste(photos, places, side, rate, work / name / part)

    return PhotoSet(name, size, parts, names, work)


def _classes(photos: list[Photo]) -> list[str]:
    return sorted({photo.label for photo in photos})
