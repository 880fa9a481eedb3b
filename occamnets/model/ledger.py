"""What leaving at each exit would have cost during training, and the thresholds that follow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from occamnets.model.routing import NEVER

_BINS = 256
_BUDGET = 0.008  # of accuracy, in equal parts for the early exits
_RECENT_ROWS = 512
_FADING = 4  # a visit weighs as the exit's mistakes up to then, to this power
_LEAST_ERROR = 0.025  # an exit that errs less may know its images by heart, so they count less
_LEAST_STEPS = 20  # before which a head's BatchNorm answers otherwise in eval mode
_LEAST_SHARE = 0.1  # below which a head costs more time than it saves
_OUTLIERS = 0.002


class Ledger(nn.Module):
    """For each exit, the answers that it lost against the last exit, by how sure it was.

    Training cannot tell a memorised image from an understood one, so two things keep this honest.
    Its clock is the exit's own mistakes: once those stop, nothing fades and no budget accrues.
    And it goes by a visit's rank among recent ones: memorising raises the threshold of a rank,
    so fewer unseen images meet it.
    """

    recent: Tensor  # (3, E, bins): visits, mistakes and rows that left, by gate probability
    lost: Tensor  # (E, bins), by rank
    visits: Tensor  # (E,) that count as evidence
    mistakes: Tensor  # (E,) in all of training
    steps: Tensor

    def __init__(self, num_exits: int) -> None:
        super().__init__()
        shapes = {"recent": (3, num_exits, _BINS), "lost": (num_exits, _BINS), "steps": ()}
        for name, shape in (shapes | dict.fromkeys(("visits", "mistakes"), (num_exits,))).items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))

    def record(self, probability: Tensor, amounts: Tensor, ranks: Any = None) -> None:
        """Enter a batch, and those of the process group `ranks`. Nothing is read from the device.

        Args:
            probability: `(B, E)`, of each gate.
            amounts: `(4, B, E)`: whether a row counts, is a mistake, left here, and is lost.
        """
        bins = (probability.T * _BINS).nan_to_num().long().clamp(0, _BINS - 1)
        values = amounts.float().transpose(1, 2)
        tally = values.new_zeros(4, *self.lost.shape).scatter_add(2, bins.expand_as(values), values)
        if ranks is not None:
            dist.all_reduce(tally, group=ranks)
        rows, mistakes = tally[:2].sum(dim=2)
        self.recent.mul_((-rows[:, None] / _RECENT_ROWS).exp()).add_(tally[:3])
        recent_rows, recent_mistakes = self.recent[:2].sum(dim=2)
        error = recent_mistakes / recent_rows.clamp(min=1)
        kept = ((self.mistakes + 1) / (self.mistakes + 1 + mistakes)) ** _FADING
        self.lost.copy_((self.lost * kept[:, None]).scatter_add(1, self._ranks(), tally[3]))
        self.visits.mul_(kept).add_(rows * (error / _LEAST_ERROR).clamp(max=1))
        self.mistakes.add_(mistakes)
        self.steps.add_(1)

    def thresholds(self) -> Tensor:
        """The lowest that keep each exit within its budget, with one more lost answer assumed."""
        budget = _BUDGET / max(len(self.lost) - 2, 1) * self.visits[:, None]
        over = self._lost_from_rank() + 1 > budget
        first_rank = (over * torch.arange(1, _BINS + 1, device=over.device)).amax(dim=1)
        stays = (self._ranks() < first_rank[:, None]) | (self._shares().cumsum(dim=1) < _OUTLIERS)
        is_open = (first_rank <= (1 - _LEAST_SHARE) * _BINS) & (self.steps >= _LEAST_STEPS)
        return (stays.sum(dim=1) / _BINS).where(is_open, NEVER).float()

    def exit_rates(self) -> Tensor:
        """Of recent training images."""
        left = self.recent[2].sum(dim=1)
        return left / left.sum().clamp(min=1)

    def costs(self) -> Tensor:
        """The accuracy that each exit is estimated to lose at its threshold."""
        first_bin = (self.thresholds() * _BINS).long()[:, None]
        first_rank = self._ranks().gather(1, first_bin.clamp(max=_BINS - 1))
        lost = self._lost_from_rank().gather(1, first_rank).where(first_bin < _BINS, 0)
        return lost[:, 0] / self.visits.clamp(min=1)

    def _lost_from_rank(self) -> Tensor:
        return self.lost.flip(1).cumsum(dim=1).flip(1)

    def _shares(self) -> Tensor:
        return self.recent[0] / self.recent[0].sum(dim=1, keepdim=True).clamp(min=1e-6)

    def _ranks(self) -> Tensor:
        """Of each bin of gate probability, among recent visits."""
        shares = self._shares()
        return ((shares.cumsum(dim=1) - shares / 2) * _BINS).long().clamp(0, _BINS - 1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Counts stay in float32, whatever the model is cast to."""
        return super()._apply(
            lambda old: new if (new := fn(old)).dtype == old.dtype else old.to(new.device), recurse
        )
