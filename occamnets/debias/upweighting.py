"""Group upweighting."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from occamnets._common.labels import Labels
from occamnets.debias.groups import read_counts
from occamnets.debias.method import Method, check_not_negative
from occamnets.loss.occam_loss import OccamLoss


class Upweighting(Method):
    """Weights a sample by its group's size to the power `-gamma`, scaled to a mean of 1.

    >>> Upweighting([30, 10]).weights
    tensor([0.6667, 2.0000])

    Args:
        group_counts: the training samples in each group, as from `torch.bincount(groups)`.
        gamma: at 1, every group counts the same in all.
        loss: for the cross-entropy's options, and an OccamNet's other terms.
    """

    weights: Tensor

    def __init__(
        self,
        group_counts: Tensor | Sequence[int],
        *,
        gamma: float = 1.0,
        loss: OccamLoss | None = None,
    ) -> None:
        check_not_negative(gamma=gamma)
        counts = read_counts(group_counts)
        super().__init__(loss, known_groups=counts > 0)
        weights = torch.where(counts > 0, counts**-gamma, 0)
        weights *= counts.sum() / (counts * weights).sum()
        self.register_buffer("weights", weights.float(), persistent=False)

    def _adjust(self, losses: Tensor, logits: Tensor, labels: Labels, groups: Tensor) -> Tensor:
        return losses * self.weights[groups, None]
