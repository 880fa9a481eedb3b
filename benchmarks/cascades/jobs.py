"""The trained models to speed up, their photos, and the targets for each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.datasets import ImageFolder

from occamnets._common.modules import classifier_of

ONE_POINT = {"max_accuracy_drop": 0.01}


class Case(NamedTuple):
    all_classes: bool
    arguments: dict[str, Any]
    targets: dict[str, float]  # the least speed-up over each of these baselines


@dataclass
class Job:
    """`model` and the labels have all of the classes; `columns` are those in the photos."""

    model: nn.Module
    calibration: Dataset[Any]
    test: Dataset[Any]
    columns: list[int]
    cases: dict[str, Case]
    plain: nn.Module  # what the peers export: images to logits
    other_sizes: list[int] = field(default_factory=list)
    transformer: bool = False


class Logits(nn.Module):
    def __init__(self, model: nn.Module, read: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.read = model, read

    def forward(self, images: Tensor) -> Tensor:
        return self.read(self.model, images)


def resnet50(photos: Path) -> Job:
    return _timm_job(
        "resnet50.a1_in1k",
        photos,
        {
            "20 classes, 1 point": Case(False, ONE_POINT, {"int8": 2.2, "best single": 1.4}),
            "1,000 classes, 1 point": Case(True, ONE_POINT, {"int8": 1.3}),
        },
    )


def resnet18(photos: Path) -> Job:
    cases = {"20 classes, 1 point": Case(False, ONE_POINT, {"int8": 1.5})}
    return _timm_job("resnet18.a1_in1k", photos, cases)


def vit(photos: Path) -> Job:
    """With fewer passes, since it takes five times as long as ResNet-50."""
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    transform = timm.data.create_transform(224, mean=[0.5] * 3, std=[0.5] * 3, crop_pct=1.0)
    val, test, columns = _imagenet_20(photos, transform)
    passes = {"sizes": [96, 128], "precisions": ["int8"]}
    cases = {"20 classes, 1 point": Case(False, ONE_POINT | passes, {"int8": 1.3})}
    plain = Logits(model, lambda model, images: model(images).logits)
    return Job(model, val, test, columns, cases, plain, transformer=True)


def _timm_job(name: str, photos: Path, cases: dict[str, Case]) -> Job:
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    val, test, columns = _imagenet_20(photos, transform)
    return Job(model, val, test, columns, cases, model, other_sizes=[128, 160, 192])


def _imagenet_20(photos: Path, transform: Any) -> tuple[Any, Any, list[int]]:
    """Not its train split, which the weights have seen."""
    names = timm.data.ImageNetInfo().label_names()
    columns = [names.index(name) for name in ImageFolder(photos / "val").classes]
    splits = ("val", "test")
    return (*(ImageFolder(photos / s, transform, columns.__getitem__) for s in splits), columns)


@torch.no_grad()
def keep_rows(model: nn.Module, rows: list[int]) -> nn.Module:
    """Of its classifier, in place."""
    _, last = classifier_of(model)
    last.weight, last.bias = nn.Parameter(last.weight[rows]), nn.Parameter(last.bias[rows])
    last.out_features = len(rows)
    return model
