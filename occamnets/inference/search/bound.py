"""Thresholds whose loss is bounded on unseen images: on average, or with a given confidence.

Both line the sets of thresholds up from cautious to bold, and stop at the first that fails. A
search that may take any set which happens to pass loses far more on unseen images than on its own.

A limit may hold for each group. A set passes only if every group does, so the groups need not share
the error budget. A group that is too small to pass any test must instead lose nothing at all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Binomial

from occamnets.inference.search.costs import Costs
from occamnets.inference.search.frontier import Search
from occamnets.model.routing import NEVER

_SEARCH_SHARE = 1 / 3


class Limit(NamedTuple):
    loss: Tensor  # (N, E): what it costs if an image leaves at an exit, at most 1
    budget: float  # for the mean over the images
    standard_errors: float = 1.0  # of the count, to leave as a margin
    groups: Tensor | None = None  # (N,), as in `Observations`: then the budget is each group's

    def lost(
        self, sets: Tensor, probability: Tensor, costs: Costs, rows: Tensor | slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Among `rows`: the `(K, G)` loss of each set in each group, and the `(G,)` group sizes."""
        groups = torch.zeros_like(self.loss[:, 0]).long() if self.groups is None else self.groups
        count, search = int(groups.max()) + 1, Search(probability[rows], self.loss[rows], costs)
        sizes = (groups[rows] + 1).bincount(minlength=count + 1)[1:]
        return search.score_by_group(sets, groups[rows], count), sizes


def check_drop(name: str, drop: float | None) -> None:
    if drop is not None and not 0 <= drop < 1:
        raise ValueError(f"{name} is a fraction from 0 to below 1, not {drop}: 0.01 is one point.")


def net_loss(right: Tensor) -> Tensor:
    """1 where leaving at an exit loses a right answer, and -1 where it gains one."""
    return right[:, -1:].double() - right.double()


def harm(right: Tensor) -> Tensor:
    """1 where the last exit is right and an earlier one is not. Its mean is at least the drop."""
    return (right[:, -1:] & ~right).double()


def within_on_average(
    sets: Tensor, probability: Tensor, limits: Sequence[Limit], costs: Costs
) -> Tensor:
    """`(K,)`: whether each set keeps every limit, with a margin.

    Leaving room for one more lost image makes the mean loss hold on unseen ones, for a line that
    was fixed beforehand (conformal risk control). Ours is fitted to the same images, so a limit
    may ask for more.
    """
    passed = torch.ones(len(sets), dtype=torch.bool, device="cpu")
    for limit in limits:
        lost, sizes = limit.lost(sets, probability, costs)
        allowed = limit.budget * (sizes.double() + 1)
        room = allowed - (limit.standard_errors * allowed.sqrt()).clamp(min=1)
        passed &= (lost <= (room if limit.groups is None else room.clamp(min=0)) + 1e-9).all(dim=1)
    return passed


def certified(
    probability: Tensor, limits: Sequence[Limit], costs: Costs, confidence: float
) -> Tensor:
    """`(K, E)` sets of thresholds. With probability `confidence`, all keep every limit.

    Losses must be 0 or 1, so that their count is binomial. A third of the images lines the sets up
    and the rest test them. Stopping at the first failure gives each test the whole error budget.
    """
    budget = min(limit.budget for limit in limits if limit.groups is None)
    _check_enough_images(len(probability), budget, confidence)
    strata = torch.full((len(probability),), -1, device="cpu")
    for limit in limits:
        if limit.groups is not None:
            enough = _group_sizes(limit.groups) >= images_needed(limit.budget, confidence)
            strata = limit.groups.where(enough, -1)
    searched, tested = _split(strata)
    line = line_up(probability, limits, costs, searched)

    passed = torch.ones(len(line), dtype=torch.bool, device="cpu")
    for limit in limits:
        lost, sizes = limit.lost(line, probability, costs, tested)
        room = sizes.new_tensor([_most_lost(n, limit.budget, confidence) for n in sizes.tolist()])
        kept = lost <= room
        if limit.groups is not None:
            lost, sizes = limit.lost(line, probability, costs)
            kept = kept.where(sizes >= images_needed(limit.budget, confidence), lost == 0)
        passed &= kept.all(dim=1)
    return until_first_failure(line, passed)


def line_up(
    probability: Tensor, limits: Sequence[Limit], costs: Costs, rows: Tensor | slice = slice(None)
) -> Tensor:
    """`(K, E)` sets of thresholds, from cautious to bold, by what they lose among `rows`."""
    # Too small to outweigh one harm. It ranks the sets that harm nobody here by the gates' doubt.
    risk = (1 - probability.nan_to_num(0)).double() / (len(probability) + 1)
    risk[:, -1] = 0
    for limit in limits:
        harmed = limit.loss.clamp(min=0)
        risk += harmed if limit.groups is None else harmed * balancing_weights(limit.groups)
    return Search(probability[rows], -risk[rows], costs).frontier()


def balancing_weights(groups: Tensor) -> Tensor:
    """`(N, 1)`: each group weighs as much as all the images, since it has a budget of its own."""
    return (len(groups) / _group_sizes(groups).double()).where(groups >= 0, 0)[:, None]


def until_first_failure(line: Tensor, passed: Tensor) -> Tensor:
    """With, before them, the set that closes every early exit and so can lose nothing."""
    return torch.cat([torch.full_like(line[:1], NEVER), line[passed.cumprod(dim=0).bool()]])


def images_needed(budget: float, confidence: float | None) -> float:
    """The fewest with which a sample that has no loss at all passes."""
    if budget == 0:
        return math.inf
    if confidence is None:
        return math.ceil(1 / budget - 1 - 1e-9)
    return math.ceil(math.ceil(math.log(1 - confidence) / math.log(1 - budget)) * 3 / 2)


def _group_sizes(groups: Tensor) -> Tensor:
    """`(N,)`: of each image's own."""
    return (groups + 1).bincount()[groups + 1]


def _split(strata: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to search and those to test, with the same share of each stratum."""
    order = torch.randperm(len(strata), generator=torch.Generator().manual_seed(0), device="cpu")
    parts = [order[strata[order] == stratum] for stratum in strata.unique()]
    searched, tested = zip(*(p.tensor_split([_search_count(len(p))]) for p in parts), strict=True)
    return torch.cat(searched), torch.cat(tested)


def _most_lost(images: int, budget: float, confidence: float) -> int:
    """The largest count that passes an exact binomial test, or -1 if none does."""
    counts = torch.arange(images + 1, dtype=torch.float64, device="cpu")
    p_values = Binomial(images, counts.new_tensor(budget)).log_prob(counts).exp().cumsum(0)
    return int((p_values <= 1 - confidence).sum()) - 1


def _search_count(images: int) -> int:
    return math.ceil(images * _SEARCH_SHARE)


def _check_enough_images(images: int, budget: float, confidence: float) -> None:
    if images < (needed := images_needed(budget, confidence)):
        tested = images - _search_count(images)
        reachable = 1 - (1 - confidence) ** (1 / tested) if tested else 1.0
        raise ValueError(
            f"{images:,} images cannot bound the drop by {budget:g} with {confidence:g} "
            f"confidence: that takes at least {needed:,}. The least that they could show is "
            f"{math.ceil(reachable * 1e4) / 1e4:g}. Add images, or allow a larger drop."
        )
