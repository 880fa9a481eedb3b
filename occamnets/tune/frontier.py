"""Find the sets of thresholds that no other set beats in both time and score."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets.model.routing import NEVER, first_met
from occamnets.tune.costs import Costs

_CUTS = 64  # thresholds tried at each exit
_BEAM = 128  # sets carried from one exit to the next; up to four exits, that is all of them
_CELLS = 2**22  # of sets by images, worked on at once


class Tallies(NamedTuple):
    """For each of K sets of thresholds."""

    score: Tensor  # (K,), summed over the images
    leaving: Tensor  # (K, E), counts
    seconds: Tensor  # (K,)


class Search:
    """`probability` and `score` are `(N, E)`: what an image's gate says, and what leaving earns.

    The last exit takes whoever is left. An exit whose probabilities are NaN is never opened.
    """

    def __init__(self, probability: Tensor, score: Tensor, costs: Costs) -> None:
        self._probability = probability.nan_to_num(-1.0)  # NaN goes on
        self._score = score.double()
        self.costs = costs
        self._rows, self._num_exits = probability.shape

    def frontier(self) -> Tensor:
        """`(K, E)` thresholds, from the best score to the least time. Every open exit pays."""
        closed = torch.full((1, self._num_exits), NEVER, dtype=torch.float32, device="cpu")
        thresholds, tallies = closed, self.tallies(closed)
        for exit in range(self._num_exits - 1):
            kept = _best_layers(tallies, _BEAM)
            thresholds, tallies = self._open(exit, thresholds[kept])
        thresholds = self._without_waste(thresholds[_best_layers(tallies, _BEAM)])
        return self.best_of(torch.cat([closed, thresholds]))

    def best_of(self, thresholds: Tensor) -> Tensor:
        """Those of the sets that no other beats in both, from the best score to the least time."""
        return thresholds[_undominated(self.tallies(thresholds))]

    def tallies(self, thresholds: Tensor) -> Tallies:
        scores, counts = [], []
        for exits in self._exits(thresholds):
            scores.append(self._score.T.gather(0, exits).sum(dim=1))
            blank = exits.new_zeros(len(exits), self._num_exits)
            counts.append(blank.scatter_add_(1, exits, torch.ones_like(exits)))
        score, leaving = torch.cat(scores), torch.cat(counts)
        return Tallies(score, leaving, self._seconds(thresholds, leaving))

    def _exits(self, thresholds: Tensor) -> Iterator[Tensor]:
        """`(k, N)`: where each image leaves, for a few of the sets at a time."""
        for sets in thresholds.split(max(1, _CELLS // self._probability.numel())):
            yield first_met(self._probability, sets[:, None])

    def _seconds(self, thresholds: Tensor, leaving: Tensor) -> Tensor:
        reaching = leaving.flip(1).cumsum(dim=1).flip(1).double() / self._rows
        is_open = thresholds < NEVER
        is_open[:, -1] = True
        return self.costs.seconds(reaching, is_open)

    def _open(self, exit: int, thresholds: Tensor) -> tuple[Tensor, Tallies]:
        """Each set with every threshold for `exit`, which takes its rows from the last exit."""
        ranked, order = self._probability[:, exit].sort(descending=True)
        cuts, taken = _cuts(ranked)
        gains = (self._score[:, exit] - self._score[:, -1])[order]
        before = self.tallies(thresholds)
        gained, moved = [], []
        for exits in self._exits(thresholds):
            waiting = exits[:, order] == self._num_exits - 1
            gained.append(_prefix_sums(gains * waiting)[:, taken].flatten())
            moved.append(_prefix_sums(waiting.long())[:, taken].flatten())

        opened = thresholds.repeat_interleave(len(cuts), dim=0)
        opened[:, exit] = cuts.repeat(len(thresholds))
        score = before.score.repeat_interleave(len(cuts)) + torch.cat(gained)
        leaving = before.leaving.repeat_interleave(len(cuts), dim=0)
        leaving[:, exit] += torch.cat(moved)
        leaving[:, -1] -= torch.cat(moved)
        useful = (leaving[:, exit] > 0) | (opened[:, exit] == NEVER)
        opened, score, leaving = opened[useful], score[useful], leaving[useful]
        return opened, Tallies(score, leaving, self._seconds(opened, leaving))

    def _without_waste(self, thresholds: Tensor) -> Tensor:
        """Close each exit that costs more time than it saves.

        That only sends more rows to later exits, but may make an earlier one save less.
        """
        while True:
            start = thresholds
            for exit in range(self._num_exits - 2, -1, -1):
                closed = thresholds.index_fill(1, torch.tensor(exit), NEVER)
                wasteful = self.tallies(closed).seconds <= self.tallies(thresholds).seconds
                thresholds = torch.where(wasteful[:, None], closed, thresholds)
            if thresholds.equal(start):
                return thresholds


def _cuts(ranked: Tensor) -> tuple[Tensor, Tensor]:
    """Thresholds for descending probabilities, and how many of those meet each.

    Each lies midway between two that were seen, so that rounding moves no image across it.
    """
    values = ranked[ranked >= 0]
    taken = (values[:-1] > values[1:]).nonzero()[:, 0] + 1
    if len(taken) > _CUTS:
        taken = taken[torch.linspace(0, len(taken) - 1, _CUTS).round().long()]
    middles = (values[taken - 1] + values[taken]) / 2
    middles = torch.where(middles > values[taken], middles, values[taken - 1])
    return (
        torch.cat([middles.new_tensor([NEVER]), middles, middles.new_zeros(1)]),
        torch.cat([taken.new_zeros(1), taken, taken.new_tensor([len(values)])]),
    )


def _prefix_sums(values: Tensor) -> Tensor:
    return F.pad(values.cumsum(dim=1), (1, 0))


def _undominated(tallies: Tallies) -> Tensor:
    """Positions, from the slowest to the fastest."""
    order = tallies.score.argsort(descending=True, stable=True)
    order = order[tallies.seconds[order].argsort(stable=True)]
    scores = tallies.score[order]
    best_so_far = torch.cat([scores.new_tensor([-torch.inf]), scores.cummax(dim=0).values[:-1]])
    return order[scores > best_so_far].flip(0)


def _best_layers(tallies: Tallies, count: int) -> Tensor:
    """The undominated sets, then those that only they dominate, and so on up to about `count`."""
    remaining = torch.arange(len(tallies.score), device="cpu")
    kept: list[Tensor] = []
    while len(remaining) and sum(map(len, kept)) < count:
        kept.append(remaining[_undominated(Tallies(*(field[remaining] for field in tallies)))])
        remaining = remaining[~torch.isin(remaining, kept[-1])]
    return torch.cat(kept)
