"""Thresholds whose loss is bounded on unseen images: on average, or with a given confidence.

Both line the sets of thresholds up from cautious to bold, and stop at the first that fails. A
search that may take any set which happens to pass loses far more on unseen images than on its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Binomial

from occamnets.inference.search.costs import Costs
from occamnets.inference.search.frontier import NEVER, Search

_SEARCH_SHARE = 1 / 3


class Limit(NamedTuple):
    loss: Tensor  # (N, E): what it costs if an image leaves at an exit, at most 1
    budget: float  # for the mean over the images
    standard_errors: float = 1.0  # of the count, to leave as a margin


def check_drop(drop: float | None) -> None:
    if drop is not None and not 0 <= drop < 1:
        raise ValueError(
            f"max_accuracy_drop is a fraction from 0 to below 1, not {drop}: 0.01 is one point."
        )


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
    for loss, budget, standard_errors in limits:
        total = Search(probability, loss, costs).tallies(sets).score
        allowed = budget * (len(loss) + 1)
        passed &= total + max(1.0, standard_errors * math.sqrt(allowed)) <= allowed + 1e-9
    return passed


def certified(
    probability: Tensor, limits: Sequence[Limit], costs: Costs, confidence: float
) -> Tensor:
    """`(K, E)` sets of thresholds. With probability `confidence`, all keep every limit.

    Losses must be 0 or 1, so that their count is binomial. A third of the images lines the sets up
    and the rest test them. Stopping at the first failure gives each test the whole error budget.
    """
    images = len(probability)
    _check_enough_images(images, min(limit.budget for limit in limits), confidence)
    order = torch.randperm(images, generator=torch.Generator().manual_seed(0), device="cpu")
    searched, tested = order.tensor_split([_search_count(images)])
    # Too small to outweigh one harm. It ranks the sets that harm nobody here by the gates' doubt.
    doubt = (1 - probability.nan_to_num(0)).double() / (images + 1)
    doubt[:, -1] = 0
    risk = sum((limit.loss for limit in limits), doubt)
    line = Search(probability[searched], -risk[searched], costs).frontier()

    counts = torch.arange(len(tested) + 1, dtype=torch.float64, device="cpu")
    passed = torch.ones(len(line), dtype=torch.bool, device="cpu")
    for loss, budget, _ in limits:
        lost = Search(probability[tested], loss[tested], costs).tallies(line).score
        p_values = Binomial(len(tested), counts.new_tensor(budget)).log_prob(counts).exp().cumsum(0)
        passed &= p_values[lost.long()] <= 1 - confidence
    return until_first_failure(line, passed)


def until_first_failure(line: Tensor, passed: Tensor) -> Tensor:
    """With, before them, the set that closes every early exit and so can lose nothing."""
    return torch.cat([torch.full_like(line[:1], NEVER), line[passed.cumprod(dim=0).bool()]])


def images_to_certify(budget: float, confidence: float) -> int:
    """The fewest with which a sample that has no loss at all passes."""
    return math.ceil(math.ceil(math.log(1 - confidence) / math.log(1 - budget)) * 3 / 2)


def _search_count(images: int) -> int:
    return math.ceil(images * _SEARCH_SHARE)


def _check_enough_images(images: int, budget: float, confidence: float) -> None:
    if images < (needed := images_to_certify(budget, confidence)):
        tested = images - _search_count(images)
        reachable = 1 - (1 - confidence) ** (1 / tested) if tested else 1.0
        raise ValueError(
            f"{images:,} images cannot bound the drop by {budget:g} with {confidence:g} "
            f"confidence: that takes at least {needed:,}. The least that they could show is "
            f"{math.ceil(reachable * 1e4) / 1e4:g}. Add images, or allow a larger drop."
        )
