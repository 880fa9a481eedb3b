"""The output term: how much each sample matters to each exit's classifier."""

from __future__ import annotations

import torch
from torch import Tensor

from occamnets.loss.labels import Labels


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
