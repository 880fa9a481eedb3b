"""Read a module's output as a `(B, C, H, W)` feature map, however the module lays it out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets.backbone.dataflow import tensors_in
from occamnets.backbone.probe import Shape

_MAX_PREFIX_TOKENS = 16


@dataclass(frozen=True)
class Layout:
    axes: Literal["BCHW", "BHWC", "BNC", "logits"]
    prefix_tokens: int = 0

    def to_map(self, tensor: Tensor, image_size: Sequence[int]) -> Tensor:
        if self.axes == "BCHW":
            return tensor
        if self.axes == "logits":  # a classifier's `squeeze()` takes the batch axis of one image
            return tensor.reshape(-1, tensor.shape[-1])
        if self.axes == "BNC":
            patches = tensor[:, self.prefix_tokens :]
            tensor = patches.unflatten(1, token_grid(patches.shape[1], image_size))
        return tensor.permute(0, 3, 1, 2)

    def map_shape(self, shape: Shape, image_size: Sequence[int]) -> Shape:
        """Channels, height and width."""
        return tuple(self.to_map(torch.empty(shape, device="meta"), image_size).shape[1:])


# One entry for each tensor that a module returns; None for one that is no feature map.
Layouts = tuple[Layout | None, ...]


def feature_map(output: Any, layouts: Layouts, image_size: Sequence[int]) -> Tensor:
    """Several branches are pooled to the coarsest grid and joined, so that all get gradients."""
    tensors = [output] if isinstance(output, Tensor) else tensors_in(output)
    maps = [
        layout.to_map(tensor, image_size)
        for tensor, layout in zip(tensors, layouts, strict=True)
        if layout is not None
    ]
    if len(maps) == 1:
        return maps[0]
    grid = (min([branch.shape[2] for branch in maps]), min([branch.shape[3] for branch in maps]))
    return torch.cat([F.adaptive_avg_pool2d(branch, grid) for branch in maps], dim=1)


def token_grid(patches: int, image_size: Sequence[int]) -> tuple[int, int]:
    """The grid of exactly this many patches whose proportions are nearest to the image's."""
    height, width = image_size
    best = 1
    for rows in range(2, patches + 1):
        if patches % rows == 0 and best * rows * width < patches * height:
            best = rows
    return best, patches // best


def infer_layout(
    shape: Shape, image_size: Sequence[int], larger: Shape | None, previous: Layout | None
) -> Layout | None:
    """The layout of a tensor, or None if it is not a feature map.

    `larger` is its shape on a larger image, which tells the spatial axes from the channels
    even where C = H = W. A model that takes one size only has none; the image's proportions
    then decide, and `previous` breaks a tie.
    """
    if larger is not None:
        grew = tuple(large > small for small, large in zip(shape[1:], larger[1:], strict=False))
        if grew == (True, False):
            return _token_layout(shape[1], image_size)
        if grew == (True, True, False):
            return Layout("BHWC")
        return Layout("BCHW") if grew == (False, True, True) else None
    if len(shape) == 3:
        return _token_layout(shape[1], image_size)
    if len(shape) != 4:
        return None
    grids = {Layout("BCHW"): shape[2:], Layout("BHWC"): shape[1:3]}
    fitting = [layout for layout, grid in grids.items() if _misfit(grid, image_size) < 1]
    return previous if previous in fitting else next(iter(fitting), None)


def _token_layout(tokens: int, image_size: Sequence[int]) -> Layout | None:
    """With the prefix that leaves the best-fitting grid."""
    prefixes = range(min(_MAX_PREFIX_TOKENS + 1, tokens))
    misfits = [_misfit(token_grid(tokens - prefix, image_size), image_size) for prefix in prefixes]
    best = min(misfits, default=math.inf)
    return Layout("BNC", misfits.index(best)) if best < 1 else None


def _misfit(grid: Sequence[int], image_size: Sequence[int]) -> float:
    """By how many cells a grid misses the image's proportions. Rounding explains less than 1."""
    (rows, columns), (height, width) = grid, image_size
    if rows * columns == 1:
        return math.inf
    return abs(rows * width - columns * height) / max(height, width)
