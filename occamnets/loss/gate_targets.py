"""The gate targets that need only the batch. Each is `(B, E)`, as is `right`."""

from __future__ import annotations

import torch
from torch import Tensor

from occamnets._common.labels import Labels
from occamnets.model.head import lead_of

_NEARLY_AS_ACCURATE = 0.02  # of the batch
_DOUBTFUL_LEAVE = 0.9


def quantile_targets(right: Tensor, label_scores: Tensor, labels: Labels, taus: Tensor) -> Tensor:
    """Leave where the exit is right, and among the batch's `tau` most confident."""
    ascending = labels.only_counted(label_scores, fill=torch.inf).sort(dim=0).values
    position = (1 - taus) * (labels.counted.sum() - 1).clamp(min=0)
    # A score reaches the interpolated quantile when it reaches the next score up. The slack
    # keeps 0.3 * 10 from rounding up to 4.
    rank = (position * (1 - 1e-5)).ceil().long()
    return right & (label_scores >= ascending.gather(0, rank[None]))


def harmless_targets(sure: Tensor, right: Tensor, logits: Tensor, labels: Labels) -> Tensor:
    """Leave unless the last exit does better, which on shifted images a doubt does not show.

    An exit that is nearly as accurate as the last takes every image. Any other takes as many of
    its most confident ones as it can without losing an answer in all.

    Args:
        sure: the quantile targets. Gate 0, which only weights exit 1's samples, keeps them. The
            others aim a little lower where these say no, so that they still rank the images.
    """
    leads = lead_of(logits.detach())
    ordered, order = leads.sort(dim=0, descending=True, stable=True)
    lost = labels.only_counted(right[:, -1:].float() - right.float()).gather(0, order).cumsum(dim=0)
    least_lead = ordered.where(lost <= 0, torch.inf).amin(dim=0)
    leave = (leads >= least_lead) | (lost[-1] <= _NEARLY_AS_ACCURATE * labels.counted.sum())
    targets = leave * torch.where(sure, 1.0, _DOUBTFUL_LEAVE)
    return torch.cat([sure[:, :1].to(targets), targets[:, 1:]], dim=1)
