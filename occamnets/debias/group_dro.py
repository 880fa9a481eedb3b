"""Group DRO (Sagawa et al., 2020)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from occamnets._common.labels import Labels
from occamnets.debias.groups import read_counts
from occamnets.debias.method import Method, check_not_negative
from occamnets.loss.occam_loss import OccamLoss


class GroupDRO(Method):
    """A weighted mean of the groups' losses, in which a group's weight grows with its loss.

    Each step multiplies the weight of every group in the batch by
    `exp(step_size * (its mean loss + adjustment / sqrt(its size)))`. The mean is over those groups
    alone, so the loss keeps its scale when most groups are absent. Each exit has its own weights.

    Args:
        group_counts: the training samples in each group, as from `torch.bincount(groups)`.
        step_size: of the weights' exponentiated-gradient step.
        adjustment: favours small groups, whose training loss understates their test loss.
        loss: for the cross-entropy's options, and an OccamNet's other terms.
    """

    log_weights: Tensor  # (G, E), with no columns before the first batch
    margins: Tensor

    def __init__(
        self,
        group_counts: Tensor | Sequence[int],
        *,
        step_size: float = 0.01,
        adjustment: float = 0.0,
        loss: OccamLoss | None = None,
    ) -> None:
        check_not_negative(step_size=step_size, adjustment=adjustment)
        counts = read_counts(group_counts)
        super().__init__(loss, known_groups=counts > 0)
        self.step_size = step_size
        margins = adjustment / counts.clamp(min=1).sqrt()
        self.register_buffer("margins", margins.float()[:, None], persistent=False)
        self.register_buffer("log_weights", torch.zeros(len(counts), 0))

    def _adjust(self, losses: Tensor, logits: Tensor, labels: Labels, groups: Tensor) -> Tensor:
        counts, means = self._group_means(losses.detach(), labels, groups)
        present = counts > 0
        self._watch(present.sum() > 1, "two groups")
        log_weights = self._log_weights_for(num_exits=losses.shape[1])
        if self._learning:
            # A step that overflows, as float16 ones do, must not spoil the weights for good.
            gain = (self.step_size * (means + self.margins)).nan_to_num(0, 0, 0)
            log_weights = log_weights + gain * present
            self.log_weights = log_weights - log_weights.amax(dim=0)
        shares = log_weights.masked_fill(~present, -torch.inf).softmax(dim=0).nan_to_num(0)
        # The loss takes a mean over this rank's rows, and DDP then a mean over the ranks.
        ranks = dist.get_world_size() if self._shared else 1
        return losses * (shares / counts.clamp(min=1))[groups] * labels.counted.sum() * ranks

    def _group_means(self, losses: Tensor, labels: Labels, groups: Tensor) -> tuple[Tensor, Tensor]:
        """`(G, 1)` counts and `(G, E)` mean losses, over the batches of all ranks."""
        rows = labels.only_counted(torch.column_stack([labels.counted, losses]).float())
        totals = rows.new_zeros(len(self.margins), rows.shape[1]).index_add(0, groups, rows)
        if self._shared:
            dist.all_reduce(totals)
        return totals[:, :1], totals[:, 1:] / totals[:, :1].clamp(min=1)

    @property
    def _shared(self) -> bool:
        return self._learning and dist.is_available() and dist.is_initialized()

    def _log_weights_for(self, num_exits: int) -> Tensor:
        num_groups, columns = self.log_weights.shape
        if columns not in (0, num_exits):
            raise ValueError(
                f"This GroupDRO has weights for {columns} exit(s), and was given {num_exits}. Give "
                "each model its own, and call model.train() before a training step."
            )
        return self.log_weights if columns else self.margins.new_zeros(num_groups, num_exits)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if (saved := state_dict.get(f"{prefix}log_weights")) is not None:
            self.log_weights = self.margins.new_zeros(len(self.margins), saved.shape[1])
        super()._load_from_state_dict(state_dict, prefix, *args)
