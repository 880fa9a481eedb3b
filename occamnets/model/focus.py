"""Pool a map by how active its cells are, so that a large background cannot outvote an object."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.precision import full_precision


class Focusing(nn.Module):
    """A head that can weight each cell by its activity, to the power `focus`. At 0 it does not."""

    focus: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("focus", torch.zeros(()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "focus" not in self._buffers:  # an older pickle
            self.register_buffer("focus", next(self.parameters()).new_zeros(()))


def cell_weights(feature_map: Tensor, focus: Tensor | float) -> Tensor:
    """`(B, 1, H, W)` with a mean of 1. In a pretrained network the object's are the largest."""
    activity = full_precision(feature_map).abs().mean(dim=1, keepdim=True) + 1e-6
    weights = (activity / activity.mean(dim=(2, 3), keepdim=True)) ** focus
    return weights / weights.mean(dim=(2, 3), keepdim=True)


def mean_and_deviation(feature_map: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Of each channel over the cells, as `(B, channels, 1, 1)` in at least float32."""

    def pooled(values: Tensor) -> Tensor:
        return (values if weights is None else values * weights).mean(dim=(2, 3), keepdim=True)

    mean = pooled(values := full_precision(feature_map))
    # Several times faster than `std_mean`. The floor keeps a dead channel's gradient finite.
    return mean, pooled((values - mean).square_()).clamp(min=1e-12).sqrt()
