"""Questions about any `nn.Module`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from torch import nn


def classifier_of(model: nn.Module) -> tuple[str, nn.Linear | nn.Conv2d]:
    """The layer that gives the logits, and its name.

    That is the last linear layer, unless the model ends in a 1x1 convolution with a bias, as
    SqueezeNet does.
    """
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    for name, layer in reversed(layers):
        if isinstance(layer, nn.Linear) or (
            layer is layers[-1][1] and layer.kernel_size == (1, 1) and layer.bias is not None
        ):
            return name, layer
    raise ValueError(f"{type(model).__name__} has no linear layer or final 1x1 convolution.")


def logits_of(output: Any) -> Any:
    """From what a model returns: the part named `logits`, as in Hugging Face, or else the first."""
    if isinstance(output, Mapping):
        return output.get("logits")
    if isinstance(output, tuple | list):
        return getattr(output, "logits", output[0])
    return getattr(output, "logits", None) if is_dataclass(output) else output
