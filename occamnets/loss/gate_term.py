"""The gate term, and the gate targets that need no sample ids."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets._common.labels import Labels


def balanced_gate_loss(gate_logits: Tensor, leave: Tensor, labels: Labels, beta: float) -> Tensor:
    """`(B, E)` binary cross-entropy, with the rarer of each gate's two targets weighted up."""
    leaving = labels.only_counted(leave.to(gate_logits.dtype)).sum(dim=0)
    staying = labels.counted.sum() - leaving
    own_count = torch.where(leave, leaving, staying).clamp(min=1)
    balance = (torch.maximum(leaving, staying) / own_count) ** beta
    return balance * F.binary_cross_entropy_with_logits(
        gate_logits, leave.to(gate_logits.dtype), reduction="none"
    )


def quantile_targets(right: Tensor, label_scores: Tensor, labels: Labels, taus: Tensor) -> Tensor:
    """Leave where the exit is right, and among the batch's `tau` most confident."""
    ascending = labels.only_counted(label_scores, fill=torch.inf).sort(dim=0).values
    position = (1 - taus) * (labels.counted.sum() - 1).clamp(min=0)
    # A score reaches the interpolated quantile when it reaches the next score up. The slack
    # keeps 0.3 * 10 from rounding up to 4.
    rank = (position * (1 - 1e-5)).ceil().long()
    return right & (label_scores >= ascending.gather(0, rank[None]))
