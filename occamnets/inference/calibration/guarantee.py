"""Thresholds whose drop in accuracy is bounded on unseen data, by fixed-sequence testing.

An image is harmed if the last exit is right on it and the exit that it takes is not. The share of
harmed images is at least the drop, and their count in a sample is binomial.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.distributions import Binomial

from occamnets.inference.calibration.costs import Costs
from occamnets.inference.calibration.search import NEVER, Search

_SEARCH_SHARE = 1 / 3


def certified(
    probability: Tensor, right: Tensor, costs: Costs, max_drop: float, confidence: float
) -> Tensor:
    """`(K, E)` sets of thresholds. With probability `confidence`, none drops more than `max_drop`.

    A third of the images lines the sets up from cautious to bold, and the rest test them in that
    order. Stopping at the first failure is what lets every test have the whole error budget.
    """
    _check_enough_images(len(right), max_drop, confidence)
    order = torch.randperm(len(right), generator=torch.Generator().manual_seed(0), device="cpu")
    searched, tested = order.tensor_split([_search_count(len(right))])
    harmed = (right[:, -1:] & ~right).double()
    # Too small to outweigh one harm. It ranks the sets that harm nobody here by the gates' doubt.
    doubt = (1 - probability.nan_to_num(0)).double() / (len(right) + 1)
    doubt[:, -1] = 0
    line = Search(probability[searched], -(harmed + doubt)[searched], costs).frontier()
    harms = Search(probability[tested], harmed[tested], costs).outcomes(line).score

    counts = torch.arange(len(tested) + 1, dtype=torch.float64, device="cpu")
    p_values = Binomial(len(tested), counts.new_tensor(max_drop)).log_prob(counts).exp().cumsum(0)
    passed = (p_values[harms.long()] <= 1 - confidence).cumprod(dim=0).bool()
    return torch.cat([torch.full_like(line[:1], NEVER), line[passed]])


def _search_count(images: int) -> int:
    return math.ceil(images * _SEARCH_SHARE)


def _check_enough_images(images: int, max_drop: float, confidence: float) -> None:
    """Enough for a sample with no harm at all to pass."""
    tested = images - _search_count(images)
    needed = math.ceil(math.log(1 - confidence) / math.log(1 - max_drop))
    if tested < needed:
        reachable = 1 - (1 - confidence) ** (1 / tested) if tested else 1.0
        raise ValueError(
            f"{images:,} images cannot bound the drop by {max_drop:g} with {confidence:g} "
            f"confidence: that takes at least {math.ceil(needed * 3 / 2):,}. The least that they "
            f"could show is {math.ceil(reachable * 1e4) / 1e4:g}. Add images, or allow a larger "
            "drop."
        )
