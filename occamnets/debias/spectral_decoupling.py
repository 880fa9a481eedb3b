"""Spectral Decoupling (Pezeshki et al., 2021)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from occamnets._common.labels import Labels
from occamnets.debias.method import Method
from occamnets.loss.occam_loss import OccamLoss


class SpectralDecoupling(Method):
    """Adds `decay / 2` times the squared norm of each sample's logits.

    Args:
        decay: one number, which needs no groups, or one for each group.
        loss: for the cross-entropy's options, and an OccamNet's other terms.
    """

    decay: Tensor

    def __init__(
        self, decay: float | Sequence[float] | Tensor = 0.1, *, loss: OccamLoss | None = None
    ) -> None:
        decays = torch.as_tensor(decay, dtype=torch.float32)
        if decays.ndim > 1 or decays.numel() == 0 or not (decays >= 0).all():
            raise ValueError(f"decay must be 0 or more: one number, or one for each group: {decay}")
        super().__init__(loss, torch.ones_like(decays, dtype=torch.bool) if decays.ndim else None)
        self.needs_groups = decays.ndim == 1
        self.register_buffer("decay", decays, persistent=False)

    def _adjust(self, losses: Tensor, logits: Tensor, labels: Labels, groups: Tensor) -> Tensor:
        decay = self.decay[groups, None] if self.needs_groups else self.decay
        return losses + decay / 2 * logits.square().sum(dim=2)
