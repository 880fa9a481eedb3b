"""BAR, by the recipe for pretrained backbones. That has no augmentation, so maps can be cached."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from ledger import Figures
from torch import Tensor, nn

from occamnets import OccamLoss
from occamnets.data.dataset import labelled_images, read_splits
from occamnets.data.samples import class_names
from occamnets.evaluation import evaluate
from occamnets.training.batches import TrainingBatch
from occamnets.training.devices import make_accelerator
from occamnets.training.loop import Trainer
from occamnets.training.models import build_occamnet
from occamnets.training.objective import Objective
from occamnets.training.recipes import RECIPES
from shifted.figures import figures_of
from shifted.frozen_maps import cached_maps, reading, stand_ins

RECIPE = RECIPES["pretrained"]
_MODEL, _CLASSES = "resnet18.a1_in1k", 6


def measure_occamnet(bar: Path, work: Path, lr: float, seed: int) -> Figures:
    maps, labels, parts = _prepare(bar, work)
    torch.manual_seed(seed)
    model = build_occamnet(_MODEL, _CLASSES, size=RECIPE.size)[0].freeze_backbone()
    with reading(model, maps):
        task = _Task(stand_ins, labels, parts)
        return task.train_and_score(model, OccamLoss(tau_0=RECIPE.tau), lr, seed)


def measure_plain(bar: Path, work: Path, lr: float, seed: int) -> Figures:
    maps, labels, parts = _prepare(bar, work)
    torch.manual_seed(seed)
    classifier = nn.Linear(maps[-1].shape[1], _CLASSES)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), classifier)
    task = _Task(lambda rows: maps[-1][rows].float(), labels, parts)
    return task.train_and_score(model, nn.CrossEntropyLoss(), lr, seed)


@dataclass(frozen=True)
class _Task:
    """The trainer's `Batches`."""

    inputs: Callable[[Tensor], Tensor]
    labels: Tensor
    parts: dict[str, Tensor]

    def __len__(self) -> int:
        return len(self.parts["train"]) // RECIPE.batch_size

    def of_epoch(self, epoch: int) -> Iterator[TrainingBatch]:
        shuffled = self.parts["train"][torch.randperm(len(self.parts["train"]))]
        for rows in shuffled.split(RECIPE.batch_size)[: len(self)]:
            yield TrainingBatch(self.inputs(rows), self.labels[rows], rows)

    def train_and_score(self, model: nn.Module, loss: nn.Module, lr: float, seed: int) -> Figures:
        """The last epoch, at thresholds of 0.5."""
        schedule, figures = replace(RECIPE.schedule, lr=lr), {}
        trainer = Trainer(model, Objective(loss), self, schedule, make_accelerator(), seed=seed)
        for _ in range(schedule.epochs):
            trainer.train_epoch()
        for part in ("val", "test", "whole test", "familiar"):
            batches = (
                (self.inputs(rows), self.labels[rows]) for rows in self.parts[part].split(16)
            )
            figures |= figures_of(part, evaluate(model, batches))
        return figures


@cache
def _prepare(bar: Path, work: Path) -> tuple[list[Tensor], Tensor, dict[str, Tensor]]:
    """Every image's maps and label, and the rows of each part.

    Every tenth training photo is held out as familiar, and every third test photo compares ideas.
    """
    splits = read_splits(bar)
    training, test = (sorted(splits[name]) for name in ("train", "test"))
    classes = class_names(splits)
    model, preprocessing = build_occamnet(_MODEL, _CLASSES, pretrained=True, size=RECIPE.size)
    images = labelled_images(training + test, classes, preprocessing)
    labels = torch.tensor([classes.index(sample.label) for sample in training + test])
    first, second = torch.arange(len(labels)).split([len(training), len(test)])
    tenth, third = torch.arange(len(first)) % 10 == 0, torch.arange(len(second)) % 3 == 0
    parts = {"train": first[~tenth], "familiar": first[tenth], "val": second[third]}
    parts |= {"test": second[~third], "whole test": second}
    return cached_maps(model, images, work / f"bar_{RECIPE.size}.pt"), labels, parts
