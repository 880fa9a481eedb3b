"""Find the sets of thresholds with the best trade-offs of time and accuracy, and order them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets._common.answers import NEVER
from occamnets.risk.observations import Observations

SHARES = torch.linspace(0, 1, 257, dtype=torch.float64, device="cpu")

_CUTS = 64  # thresholds tried at each exit
_BEAM = 128  # sets carried from one exit to the next
_CELLS = 2**22  # of sets by images, worked on at once

_NEWTON_STEPS = 12
# Of the logit of the chance that a step changes an answer: at its least sure image, and its slope.
_PRIOR = (0.0, -8.0)
_RIDGE = (0.5, 0.05)


@dataclass(frozen=True)
class Costs:
    """Mean seconds for a batch. A table has a row for each exit and a column for each of SHARES."""

    stages: Tensor  # from the exit before: paid if this exit is open, or one that follows from it
    heads: Tensor  # paid only at an open exit, with the routing that follows
    plain: float
    restarts: tuple[int, ...] = ()  # the exits whose stage starts again from the image

    @classmethod
    def by_depth(cls, exits: int) -> Costs:
        """Not measured: every stage takes an image one second, and heads are free."""
        stages = SHARES.expand(exits, -1)
        return cls(stages, torch.zeros_like(stages), plain=exits)

    def seconds(self, reaching: Tensor, is_open: Tensor) -> Tensor:
        """`(K,)`, from `(K, E)` shares that reach each exit, and whether its head runs."""

        def read(table: Tensor) -> Tensor:
            columns = [np.interp(reaching[:, j], SHARES, row) for j, row in enumerate(table)]
            return torch.from_numpy(np.stack(columns, axis=1))

        runs = is_open.clone()
        for j in reversed(range(1, runs.shape[1])):
            runs[:, j - 1] |= runs[:, j] & (j not in self.restarts)
        return (runs * read(self.stages) + is_open * read(self.heads)).sum(dim=1)


class Tallies(NamedTuple):
    """What each of K sets of thresholds gives."""

    score: Tensor  # (K,), summed over the images
    leaving: Tensor  # (K, E), counts
    seconds: Tensor  # (K,)


class Search:
    """A beam search for the thresholds that trade a score against time best.

    `probability` and `score` are `(N, E)`: each gate's output, and what leaving there earns. The
    last exit takes whoever is left. An exit whose probabilities are NaN is never opened.
    """

    def __init__(self, probability: Tensor, score: Tensor, costs: Costs) -> None:
        self._probability = probability.nan_to_num(-1.0)  # NaN goes on
        self._score = score.double()
        self.costs = costs
        self._rows, self._num_exits = probability.shape

    def frontier(self) -> Tensor:
        """The Pareto-optimal `(K, E)` thresholds, from the best score to the least time."""
        closed = torch.full((1, self._num_exits), NEVER, dtype=torch.float32, device="cpu")
        thresholds, tallies = closed, self.tallies(closed)
        for exit in range(self._num_exits - 1):
            kept = _best_layers(tallies, _BEAM)
            thresholds, tallies = self._open(exit, thresholds[kept])
        thresholds = self._without_waste(thresholds[_best_layers(tallies, _BEAM)])
        return self.best_of(torch.cat([closed, thresholds]))

    def best_of(self, thresholds: Tensor) -> Tensor:
        """Keep the Pareto-optimal sets among these, from the best score to the least time."""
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
        for sets in thresholds.split(max(1, _CELLS // self._rows)):
            # Backwards and only through the open exits, which among many are few.
            exits = torch.full(
                (len(sets), self._rows), self._num_exits - 1, dtype=torch.int16, device="cpu"
            )
            for j in (sets[:, :-1] < NEVER).any(dim=0).nonzero()[:, 0].flip(0).tolist():
                exits.masked_fill_(self._probability[:, j] >= sets[:, j, None], j)
            yield exits.long()

    def _seconds(self, thresholds: Tensor, leaving: Tensor) -> Tensor:
        reaching = leaving.flip(1).cumsum(dim=1).flip(1).double() / self._rows
        is_open = thresholds < NEVER
        is_open[:, -1] = True
        return self.costs.seconds(reaching, is_open)

    def _open(self, exit: int, thresholds: Tensor) -> tuple[Tensor, Tallies]:
        """Extend each set with each candidate threshold for `exit`, and tally the new sets."""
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
        """Shut each exit that costs more time than it saves.

        That only sends more rows to later exits, but may make an earlier one save less.
        """
        while True:
            start = thresholds.clone()
            for exit in range(self._num_exits - 2, -1, -1):
                if len(rows := (thresholds[:, exit] < NEVER).nonzero()[:, 0]):
                    closed = thresholds[rows].index_fill(1, torch.tensor(exit), NEVER)
                    wasteful = (
                        self.tallies(closed).seconds <= self.tallies(thresholds[rows]).seconds
                    )
                    thresholds[rows[wasteful]] = closed[wasteful]
            if thresholds.equal(start):
                return thresholds


def alone(num_exits: int) -> Tensor:
    """`(E, E)`: for each exit, the thresholds at which it answers every image."""
    thresholds = torch.full((num_exits, num_exits), NEVER, device="cpu").fill_diagonal_(0)
    thresholds[:, -1] = NEVER
    return thresholds


def _cuts(ranked: Tensor) -> tuple[Tensor, Tensor]:
    """Thresholds for descending probabilities, and how many of those meet each.

    Each lies midway between two that were seen, so that rounding moves no image across it.
    """
    values = ranked[ranked >= 0]
    taken = (values[:-1] > values[1:]).nonzero()[:, 0] + 1
    if len(taken) > _CUTS:
        # Not the last, since no later step is worth keeping for one image.
        taken = taken[torch.linspace(0, len(taken) - 1, _CUTS + 1)[:-1].round().long()]
    middles = (values[taken - 1] + values[taken]) / 2
    middles = torch.where(middles > values[taken], middles, values[taken - 1])
    return (
        torch.cat([middles.new_tensor([NEVER]), middles, middles.new_zeros(1)]),
        torch.cat([taken.new_zeros(1), taken, taken.new_tensor([len(values)])]),
    )


def _prefix_sums(values: Tensor) -> Tensor:
    return F.pad(values.cumsum(dim=1), (1, 0))


def _undominated(tallies: Tallies) -> Tensor:
    """The positions of the Pareto-optimal sets, from the slowest to the fastest."""
    order = tallies.score.argsort(descending=True, stable=True)
    order = order[tallies.seconds[order].argsort(stable=True)]
    scores = tallies.score[order]
    best_so_far = torch.cat([scores.new_tensor([-torch.inf]), scores.cummax(dim=0).values[:-1]])
    return order[scores > best_so_far].flip(0)


def _best_layers(tallies: Tallies, count: int) -> Tensor:
    """The undominated sets, then those that only they dominate, and so on up to `count`."""
    remaining = torch.arange(len(tallies.score), device="cpu")
    kept: list[Tensor] = []
    while len(remaining) and sum(map(len, kept)) < count:
        kept.append(remaining[_undominated(Tallies(*(field[remaining] for field in tallies)))])
        remaining = remaining[~torch.isin(remaining, kept[-1])]
    spread = torch.linspace(0, len(kept[-1]) - 1, count - sum(map(len, kept[:-1])), device="cpu")
    return torch.cat([*kept[:-1], kept[-1][spread.round().long().unique()]])


def threshold_path(
    seen: Observations, fitted: int, costs: Costs, floors: Tensor, parts: Tensor | None
) -> Tensor:
    """`(K, E)`: for each amount of time, the set that is expected to change the fewest answers.

    Only the first `fitted` images' answers are read. With `parts`, a change in a small part of
    the images counts for more.
    """
    changed = ~seen.agrees[:fitted]
    risk = _chance_of_change(seen.probability, changed)
    if parts is not None:
        sizes = (parts[:fitted] + 1).bincount()[parts[:fitted] + 1]
        risk[:fitted] += changed * (len(parts) / sizes).where(parts[:fitted] >= 0, 0)[:, None]
    allowed = seen.probability.where(seen.probability >= floors, torch.nan)
    return Search(allowed, -risk, costs).frontier().maximum(floors)


def _chance_of_change(probability: Tensor, changed: Tensor) -> Tensor:
    """`(N, E)`: for each step, a logistic fit on an image's rank by that step's gate."""
    gates = probability.nan_to_num(-1).T.contiguous()
    ranks = torch.searchsorted(gates.sort().values, gates).double() / len(probability)
    features = torch.stack([torch.ones_like(ranks), ranks], dim=2)
    known, outcomes = features[:, : len(changed)], changed.T[..., None].double()
    prior, ridge = features.new_tensor(_PRIOR)[:, None], features.new_tensor(_RIDGE).diag()
    weights = features.new_zeros(len(features), 2, 1)
    for _ in range(_NEWTON_STEPS):
        chance = (known @ weights).sigmoid()
        slope = known.mT @ (chance - outcomes) + ridge @ (weights - prior)
        weights -= torch.linalg.solve(known.mT @ (known * chance * (1 - chance)) + ridge, slope)
    chance = (features @ weights)[..., 0].sigmoid().T
    chance[:, -1] = 0
    return chance
