"""The suppression term: cells that do not speak for the label should speak for no class."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from occamnets.loss.labels import Labels
from occamnets.model.output import OccamOutput, class_maps

# Larger class maps are built this many numbers at a time, and again in the backward pass.
_CHUNK_SIZE = 2**23


def suppression(output: OccamOutput, exit: int, labels: Labels) -> Tensor:
    """`(B,)`: the mean over cells of KL(uniform || cell), where the label's logit is low."""
    features = output.features[exit]
    weight, bias = output.class_weights[exit][0], output.class_biases[exit][0]
    rows, _, height, width = features.shape
    if weight.shape[0] == 0:  # a kept classifier that has no class maps
        return torch.zeros_like(labels.counted, dtype=torch.float32)
    chunk_rows = max(1, _CHUNK_SIZE // (weight.shape[0] * height * width))
    if rows <= chunk_rows:
        return _suppression(features, weight, bias, *labels)
    chunks = zip(*(tensor.split(chunk_rows) for tensor in (features, *labels)), strict=True)
    return torch.cat(
        [
            checkpoint(_suppression, chunk, weight, bias, target, counted, use_reentrant=False)
            for chunk, target, counted in chunks
        ]
    )


def _suppression(
    features: Tensor, weight: Tensor, bias: Tensor, target: Tensor, counted: Tensor
) -> Tensor:
    maps = class_maps(features, weight, bias)
    # Classes outermost: reducing over a short innermost axis is slow.
    maps = maps.to(torch.promote_types(maps.dtype, torch.float32)).contiguous()
    label_map = Labels(target, counted).score(maps.detach())
    suppressed = label_map <= label_map.mean(dim=(1, 2), keepdim=True)
    divergence = maps.logsumexp(dim=1) - maps.mean(dim=1) - math.log(maps.shape[1])
    return (divergence * suppressed).mean(dim=(1, 2))
