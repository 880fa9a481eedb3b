"""The loss's three terms: each exit's sample weights, map suppression, and the gates' loss."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from occamnets._common.labels import Labels
from occamnets.model.output import OccamOutput, class_maps

# Larger class maps are built this many numbers at a time, and again in the backward pass.
_CHUNK_SIZE = 2**23


def exit_weights(
    label_scores: Tensor,
    gate_logits: Tensor,
    labels: Labels,
    *,
    gamma: float,
    offset: float,
    eps: float,
) -> Tensor:
    """`(B, E)`. Exit 0 favours what it finds easy; later exits, what the gate before held back."""
    weights = torch.cat([label_scores[:, :1] ** gamma, (-gate_logits[:, :-1]).sigmoid()], dim=1)
    weights = labels.only_counted(weights.detach())
    return weights / (weights.amax(dim=0) + eps) + offset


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
    maps = maps.to(torch.promote_types(maps.dtype, torch.float32)).contiguous()
    label_map = Labels(target, counted).score(maps.detach())
    suppressed = label_map <= label_map.mean(dim=(1, 2), keepdim=True)
    divergence = maps.logsumexp(dim=1) - maps.mean(dim=1) - math.log(maps.shape[1])
    return (divergence * suppressed).mean(dim=(1, 2))


def balanced_gate_loss(
    gate_logits: Tensor, targets: Tensor, labels: Labels, beta: Tensor
) -> Tensor:
    """`(B, E)` binary cross-entropy, with the rarer of leaving and staying weighted up."""
    leave = targets > 0
    leaving = labels.only_counted(leave.to(gate_logits.dtype)).sum(dim=0)
    staying = labels.counted.sum() - leaving
    own_count = torch.where(leave, leaving, staying).clamp(min=1)
    balance = (torch.maximum(leaving, staying) / own_count) ** beta
    return balance * F.binary_cross_entropy_with_logits(
        gate_logits, targets.to(gate_logits.dtype), reduction="none"
    )
