"""Ways to decide which rows go on from an exit."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from occamnets.model.routing import goes_on

# Given an exit and its gate's probabilities on the host, the ascending positions that go on.
Rule = Callable[[int, Tensor], Tensor]


def by_thresholds(thresholds: Sequence[float]) -> Rule:
    return lambda exit, probability: goes_on(probability, thresholds[exit]).nonzero()[:, 0]


def imposing(counts: Sequence[int]) -> Rule:
    """Rows leave at each exit in these proportions: those that its gate is surest of."""

    def rule(exit: int, probability: Tensor) -> Tensor:
        leaving = round(len(probability) * counts[exit] / max(sum(counts[exit:]), 1))
        return probability.argsort(descending=True)[leaving:].sort().values

    return rule


def open_exits(thresholds: Sequence[float]) -> list[int]:
    """Those at which a row can leave."""
    last = len(thresholds) - 1
    return [*(j for j in range(1, last) if thresholds[j] <= 1), last]
