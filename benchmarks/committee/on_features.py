"""LWBC, its ablations and its baselines, on frozen features."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from recorded import Figures
from torch import Tensor, nn
from torch.utils.data import DataLoader

from committee import digits
from occamnets import debias
from occamnets.data.dataset import labelled_images, read_splits
from occamnets.data.samples import class_names
from occamnets.debias.committee import Head, Settings, settings_for
from occamnets.sources.names import open_backbone

ERM, ORACLE, FULL = "ERM", "Weights from the bias labels", "Full LWBC"
ABLATIONS: dict[str, dict[str, Any]] = {
    "One biased classifier": {"members": 1, "bootstrap": False, "distillation": 0},
    "No bootstrap": {"bootstrap": False, "distillation": 0},
    "No distillation": {"distillation": 0},
    FULL: {},
}
DIGITS = {"batch_size": 256, "epochs": 15}
_BAR = {"recipe": "bar", "epochs": 30}


def on_digits(
    mnist: Path, work: Path, backbone: str, variant: str, lr: float, seed: int
) -> Figures:
    """Validation accuracy chooses the epoch."""
    splits, features = digits.splits(mnist), digits.features(backbone, mnist, work)
    conflicting = digits.conflicting(splits["train"])

    def accuracy(classifier: nn.Module, split: str = "val") -> float:
        return _accuracy(classifier, features[split], splits[split].labels)

    training, figures = (features["train"], splits["train"].labels), {}
    if variant in ABLATIONS:
        lwbc = debias.LWBC(*training, seed=seed, lr=lr, **DIGITS, **ABLATIONS[variant])
        classifier = lwbc.fit(accuracy).classifier
        figures["enrichment"] = lwbc.consensus.enrichment(conflicting)
    else:
        settings = Settings(lr=lr, **DIGITS)
        weights = 1 / ((~conflicting).float() + settings.alpha) if variant == ORACLE else None
        classifier = _train_head(*training, settings, seed, weights, accuracy)
    return figures | {split: accuracy(classifier, split) for split in ("val", "test")}


def on_bar(bar: Path, variant: str, seed: int) -> Figures:
    """The last epoch is scored."""
    splits = _bar_features(bar)
    if variant == ERM:
        classifier = _train_head(*splits["train"], settings_for(**_BAR), seed)
    else:
        classifier = debias.LWBC(*splits["train"], seed=seed, **_BAR).fit().classifier
    return {"test": _accuracy(classifier, *splits["test"])}


def _train_head(
    features: Tensor,
    labels: Tensor,
    settings: Settings,
    seed: int,
    weights: Tensor | None = None,
    score: Callable[[nn.Module], float] | None = None,
) -> nn.Module:
    torch.manual_seed(seed)
    head, epochs = Head(features.shape[1], int(labels.max()) + 1, settings.scale), []
    optimizer = torch.optim.Adam(head.parameters(), settings.lr, fused=True)
    for _ in range(settings.epochs):
        for rows in torch.randperm(len(labels)).split(settings.batch_size):
            losses = F.cross_entropy(head(features[rows]), labels[rows], reduction="none")
            (losses if weights is None else losses * weights[rows]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        epochs.append(deepcopy(head))
    return max(epochs, key=score) if score else head


@torch.no_grad()
def _accuracy(classifier: nn.Module, features: Tensor, labels: Tensor) -> float:
    return float((classifier(features).argmax(dim=1) == labels).float().mean())


@cache
def _bar_features(bar: Path) -> dict[str, tuple[Tensor, Tensor]]:
    model, preprocessing, _ = open_backbone("resnet18.a1_in1k", pretrained=True, size=None)
    model.to(memory_format=torch.channels_last)
    splits = read_splits(bar)
    classes = class_names(splits)
    return {
        name: (
            debias.extract_features(
                model, DataLoader(labelled_images(samples, classes, preprocessing), 16)
            ),
            torch.tensor([classes.index(sample.label) for sample in samples]),
        )
        for name, samples in splits.items()
    }
