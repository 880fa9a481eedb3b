"""The trained models to speed up, their photos, and the calls of `speed_up` for each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from cascades import models, photos


@dataclass(frozen=True)
class Case:
    """One call of `speed_up`."""

    least: float  # its speed over plain int8, below which the script fails
    options: dict[str, Any] = field(default_factory=dict)
    photos: int | None = None  # that choose, if not all
    baseline: str = "int8"


@dataclass(frozen=True)
class Job:
    title: str
    weights: str
    train: Callable[[str, photos.Splits, Path], nn.Module]
    data: Callable[[Path], photos.Splits]
    cases: dict[str, Case]


def _two_lines(depth: int, data: Any, name: str, distilled: float, **more: Case) -> Job:
    minutes = 3 if depth == 18 else 10
    cases = {
        "exits alone": Case(1.15, {"sizes": []}),
        "default": Case(1.15),
        f"{minutes} min of distillation": Case(distilled, {"teach_minutes": minutes}),
    }
    weights = f"resnet{depth}.a1_in1k"
    return Job(f"ResNet-{depth}, {name}", weights, models.fine_tuned, data, cases | more)


_OPENVINO = {"runtimes": ["openvino"]}
_DISTILLED_IN_OPENVINO = {
    "3 min of distillation, OpenVINO": Case(
        2, {"teach_minutes": 3} | _OPENVINO, baseline="OpenVINO int8"
    )
}
_TRANSFORMER = models.with_fitted_layer, photos.trashnet, {"OpenVINO": Case(3, _OPENVINO)}
JOBS = {
    "resnet18_trashnet": _two_lines(18, photos.trashnet, "TrashNet", 2.2, **_DISTILLED_IN_OPENVINO),
    "resnet18_waterbirds": _two_lines(18, photos.waterbirds, "Waterbirds", 2.2),
    "resnet18_intel": _two_lines(18, photos.intel, "Intel scenes", 1.3),
    "resnet50_trashnet": _two_lines(50, photos.trashnet, "TrashNet", 2.2),
    "fitted_waterbirds": Job(
        "ResNet-50 with a new last layer, Waterbirds",
        "resnet50.a1_in1k",
        models.with_fitted_layer,
        partial(photos.waterbirds, calibration=2400),
        {"800 photos": Case(1.3, photos=800), "2,400 photos": Case(1.9)},
    ),
    "dinov2_trashnet": Job("DINOv2-small, TrashNet", "facebook/dinov2-small", *_TRANSFORMER),
    "vit_trashnet": Job("ViT-B/16, TrashNet", "google/vit-base-patch16-224", *_TRANSFORMER),
}
