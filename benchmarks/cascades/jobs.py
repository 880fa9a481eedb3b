"""The trained models to speed up, their photos, and the targets for each."""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, StackDataset, Subset
from torchvision.datasets import ImageFolder

from occamnets._common.probe import classifier_of
from occamnets.data.dataset import ImageFiles

NEVER_SLOWER = {"best single": 0.97}


@dataclass
class Job:
    model: nn.Module
    calibration: Dataset[Any]
    test: Dataset[Any]
    train: Dataset[Any] | None
    targets: dict[str, float]  # the least speed-up over each of these baselines
    teach_minutes: float = 0  # for a second cascade
    other_sizes: list[int] = field(default_factory=list)
    tokens: bool = False  # whether they pass through its linear layers


def resnet50(photos: Path) -> Job:
    return Job(*_timm("resnet50.a1_in1k", photos), {"int8": 3}, 3, other_sizes=[128, 160, 192])


def resnet50_1000(acuity: Path, nips: Path) -> Job:
    """On the two sets shuffled together."""
    model, transform = _pretrained("resnet50.a1_in1k")
    with (acuity / "dataset.txt").open() as first, (nips / "dev_dataset.csv").open() as second:
        photos = [(acuity / name, int(label)) for name, label in filter(None, csv.reader(first))]
        photos += [
            (nips / "images" / f"{row['ImageId']}.png", int(row["TrueLabel"]) - 1)
            for row in csv.DictReader(second)
        ]
    random.Random(0).shuffle(photos)
    paths, labels = zip(*photos, strict=True)
    pool = StackDataset(ImageFiles(paths, lambda image: transform(image.convert("RGB"))), labels)
    splits = Subset(pool, range(1000)), Subset(pool, range(1000, len(pool)))
    return Job(model, *splits, None, {"int8": 1.6}, other_sizes=[128, 160, 192])


def resnet18(photos: Path) -> Job:
    return Job(*_timm("resnet18.a1_in1k", photos), {"int8": 1.6})


def convnext(photos: Path) -> Job:
    return Job(*_timm("convnext_tiny.fb_in1k", photos), NEVER_SLOWER, tokens=True)


def mobilenet(photos: Path) -> Job:
    return Job(*_timm("mobilenetv3_large_100.ra_in1k", photos), NEVER_SLOWER)


def vit(photos: Path) -> Job:
    return Job(*_fitted("google/vit-base-patch16-224", photos), {"int8": 2}, tokens=True)


def dinov2(photos: Path) -> Job:
    return Job(*_fitted("facebook/dinov2-small", photos), {"int8": 2}, 4, tokens=True)


def _pretrained(name: str) -> tuple[nn.Module, Callable[[Any], Tensor]]:
    model = timm.create_model(name, pretrained=True).eval()
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def _imagenet_20(photos: Path, transform: Callable[[Any], Tensor]) -> list[ImageFolder]:
    """ImageNet's weights have seen its train split."""
    return [ImageFolder(photos / split, transform) for split in ("val", "test", "train")]


def _timm(name: str, photos: Path) -> tuple[Any, ...]:
    model, transform = _pretrained(name)
    splits, names = _imagenet_20(photos, transform), timm.data.ImageNetInfo().label_names()
    return keep_rows(model, [*map(names.index, splits[0].classes)]), *splits


@torch.no_grad()
def keep_rows(model: nn.Module, rows: list[int]) -> nn.Module:
    """Of its classifier, in place."""
    _, last = classifier_of(model)
    last.weight, last.bias = nn.Parameter(last.weight[rows]), nn.Parameter(last.bias[rows])
    last.out_features = len(rows)
    return model


def _fitted(name: str, photos: Path) -> tuple[Any, ...]:
    """With a last layer from a logistic regression on every third training photo."""
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(name).eval()
    processor = AutoImageProcessor.from_pretrained(name)
    splits = _imagenet_20(photos, lambda x: processor(x, return_tensors="pt").pixel_values[0])
    model.classifier = nn.Identity()
    with torch.no_grad():
        loader = DataLoader(Subset(splits[2], range(0, len(splits[2]), 3)), 16)
        features, labels = map(
            torch.cat, zip(*((model(x).logits, y) for x, y in loader), strict=True)
        )
    torch.manual_seed(0)
    model.classifier = last = nn.Linear(features.shape[1], len(splits[0].classes))
    optimizer = torch.optim.LBFGS(last.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = 0.01 * features.var() * last.weight.square().sum()
        (total := F.cross_entropy(last(features), labels) + penalty).backward()
        return total.detach()

    optimizer.step(loss)
    return model, *splits
