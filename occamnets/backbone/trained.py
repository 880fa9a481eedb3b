"""Tell trained weights from fresh ones."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn


def is_trained(model: nn.Module) -> bool:
    """Whether half of the layers have moved from where an initialiser puts them.

    Norm layers tell best, since their scales start equal. Without any, the biases tell.
    """
    layers: list[Any] = [m for m in model.modules() if _has_values(m._parameters.get("weight"))]
    moved = [_varies(layer.weight) for layer in layers if layer.weight.ndim == 1] or [
        _varies(layer.bias) and bool(exceeds_torchs_start(layer.weight))
        for layer in layers
        if _has_values(layer._parameters.get("bias"))
    ]
    return 2 * sum(moved) >= max(len(moved), 1)


def _has_values(tensor: Tensor | None) -> bool:
    return tensor is not None and not tensor.is_meta and tensor.numel() > 1


def _varies(tensor: Tensor) -> bool:
    return bool(tensor.min() < tensor.max())


def exceeds_torchs_start(weight: Tensor) -> Tensor:
    """torch draws a layer's weights and its bias within 1 / sqrt(inputs)."""
    return weight.abs().max() > 1.01 * weight[0].numel() ** -0.5
