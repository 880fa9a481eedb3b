"""Questions about any `nn.Module`."""

from __future__ import annotations

from torch import nn


def classifier_of(model: nn.Module) -> tuple[str, nn.Linear | nn.Conv2d]:
    """The layer that gives the logits, which is the last with weights, and its name."""
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no linear or convolutional layer.")
    return layers[-1]
