"""The loss's three terms: each exit's sample weights, map suppression, and the gates' loss."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from occamnets._common.labels import Labels
from occamnets._common.precision import full_precision
from occamnets.model.output import OccamOutput, class_maps

# Larger class maps are built this many numbers at a time, and again in the backward pass.
_CHUNK_SIZE = 2**23


def exit_weights(
    label_scores: Tensor,
    doubts: Tensor,
    labels: Labels,
    *,
    gamma: float,
    offset: float,
    eps: float,
) -> Tensor:
    """`(B, E)`. Exit 0 favours what it finds easy; later exits, what the one before doubts."""
    weights = torch.cat([label_scores[:, :1] ** gamma, doubts[:, :-1]], dim=1)
    weights = labels.only_counted(weights.detach())
    largest = F.pad(weights, (0, 0, 0, 1)).amax(dim=0)  # also of an empty batch
    return weights / (largest + eps) + offset


def suppression(output: OccamOutput, exit: int, labels: Labels) -> Tensor:
    """`(B,)`: the mean over cells of KL(uniform || cell), where the label's logit is low.

    Cells that do not speak for the label should speak for no class.
    """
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
    maps = full_precision(maps).contiguous()
    label_map = Labels(target, counted).score(maps.detach())
    suppressed = label_map <= label_map.mean(dim=(1, 2), keepdim=True)
    divergence = maps.logsumexp(dim=1) - maps.mean(dim=1) - math.log(maps.shape[1])
    return (divergence * suppressed).mean(dim=(1, 2))


def quantile_targets(right: Tensor, label_scores: Tensor, labels: Labels, taus: Tensor) -> Tensor:
    """Leave where the exit is right, and among the batch's `tau` most confident."""
    ascending = labels.only_counted(label_scores, fill=torch.inf).sort(dim=0).values
    position = (1 - taus) * (labels.counted.sum() - 1).clamp(min=0)
    # A score reaches the interpolated quantile when it reaches the next score up. The slack
    # keeps 0.3 * 10 from rounding up to 4.
    rank = (position * (1 - 1e-5)).ceil().long()
    return right & (label_scores >= ascending.gather(0, rank[None]))


def balanced_gate_loss(gate_logits: Tensor, targets: Tensor, labels: Labels, beta: float) -> Tensor:
    """`(B, E)` binary cross-entropy, with the rarer of leaving and staying weighted up."""
    leave = targets > 0
    leaving = labels.only_counted(leave.to(gate_logits.dtype)).sum(dim=0)
    staying = labels.counted.sum() - leaving
    own_count = torch.where(leave, leaving, staying).clamp(min=1)
    balance = (torch.maximum(leaving, staying) / own_count) ** beta
    return balance * F.binary_cross_entropy_with_logits(
        gate_logits, targets.to(gate_logits.dtype), reduction="none"
    )
