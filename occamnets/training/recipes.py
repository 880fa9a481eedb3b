"""Named training settings: our own, and the paper's (its Table A14 and appendix A.10)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from occamnets.data.preprocessing import Augmentation, Preprocessing
from occamnets.training.loop import Schedule
from occamnets.training.objective import MethodChoice, MethodName

# These, the committee's, and "linear", which fits the last layers with no loop.
RecipeName = Literal[
    "default",
    "linear",
    "pretrained",
    "finetune",
    "biased_mnist",
    "coco_on_places",
    "bar",
    "imagenet100",
    "celeba",
    "nico",
    "imagenet9",
]

_DEFAULT_STRENGTHS = {"erm": 0.0, "sd": 0.1, "upweight": 1.0, "gdro": 0.01, "pgi": 0.5}


@dataclass(frozen=True)
class TrainingRecipe:
    schedule: Schedule
    batch_size: int
    tau: float | None
    augmentation: Augmentation
    size: int | None = None
    # Synthetic images are used whole, from 0 to 1; photos, as the model's library says.
    whole_images: bool = False
    record_gate_targets: bool = True
    freeze_backbone: bool = False
    # One linear layer needs a far higher rate than the exits' convolutions do.
    plain_lr: float | None = None
    # By method: for a plain model, and for an OccamNet.
    strengths: Mapping[str, Sequence[float | Sequence[float]]] = field(default_factory=dict)
    group_adjustments: Sequence[float] = (0.0, 0.0)

    def method(self, name: MethodName, plain: bool, strength: float | None = None) -> MethodChoice:
        column = 0 if plain else 1
        own = self.strengths[name][column] if name in self.strengths else _DEFAULT_STRENGTHS[name]
        adjustment = self.group_adjustments[column] * (name == "gdro")
        return MethodChoice(name, own if strength is None else strength, adjustment)

    def adapt(self, preprocessing: Preprocessing, pretrained: bool) -> Preprocessing:
        """Published weights need the normalisation that they were trained with."""
        if not self.whole_images:
            return preprocessing
        whole = replace(preprocessing, crop_share=1.0)
        return whole if pretrained else replace(whole, mean=(0, 0, 0), std=(1, 1, 1))


_FROM_SCRATCH = TrainingRecipe(
    Schedule(10, 1e-3, 0.01),
    batch_size=64,
    tau=None,
    augmentation="crop",
    record_gate_targets=False,
)

# The authors' PGI divides the KL by the number of classes, so here their weights are divided by it.
RECIPES: dict[str, TrainingRecipe] = {
    "default": _FROM_SCRATCH,
    "pretrained": TrainingRecipe(
        Schedule(6, 3e-3, 0.01),
        batch_size=32,
        tau=None,
        augmentation="none",
        size=320,
        record_gate_targets=False,
        freeze_backbone=True,
        plain_lr=0.1,
    ),
    "finetune": _FROM_SCRATCH,
    "biased_mnist": TrainingRecipe(
        Schedule(90, 1e-3, 5e-4, "adam", (50 / 90, 70 / 90)),
        batch_size=128,
        tau=0.5,
        augmentation="none",
        size=160,
        whole_images=True,
        strengths={
            "sd": (0.1, 1e-3),
            "upweight": (2, 2),
            "gdro": (1e-3, 1e-3),
            "pgi": (100 / 10, 50 / 10),
        },
        group_adjustments=(0.5, 0.5),
    ),
    "coco_on_places": TrainingRecipe(
        Schedule(150, 0.1, 5e-4, "sgd", (100 / 150, 120 / 150, 140 / 150)),
        batch_size=64,
        tau=0.5,
        augmentation="shift",
        size=64,
        whole_images=True,
        strengths={
            "sd": ((0.1, 1e-3), (0.1, 1e-3)),
            "upweight": (1, 1),
            "gdro": (1e-3, 1e-4),
            "pgi": (50 / 9, 1 / 9),
        },
        group_adjustments=(1, 0.5),
    ),
    "bar": TrainingRecipe(
        Schedule(150, 5e-4, 5e-4, "adam", ()),
        batch_size=128,
        tau=0.1,
        augmentation="wide_crop",
        size=224,
        strengths={
            "sd": (0.1, 1e-3),
            "upweight": (1, 1),
            "gdro": (0.01, 0.01),
            "pgi": (10 / 6, 50 / 6),
        },
        group_adjustments=(0.01, 0.5),
    ),
    # The paper gives only tau. The rest is the usual recipe for a ResNet.
    "imagenet100": TrainingRecipe(
        Schedule(90, 0.1, 1e-4, "sgd", (1 / 3, 2 / 3)),
        batch_size=256,
        tau=0.1,
        augmentation="imagenet_crop",
        size=224,
    ),
}
