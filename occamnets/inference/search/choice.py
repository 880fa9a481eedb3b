"""Pick the thresholds of an OccamNet that meet a target."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets.inference.search import bound
from occamnets.inference.search.bound import Limit
from occamnets.inference.search.costs import Costs
from occamnets.inference.search.frontier import Search
from occamnets.inference.search.observations import Observations
from occamnets.inference.search.operating_point import CurvePoint


@dataclass(frozen=True)
class Target:
    """`calibrate`'s arguments of these names."""

    max_accuracy_drop: float | None = None
    speedup: float | None = None
    confidence: float | None = None
    shallowest: bool = False
    max_group_drop: float | None = None

    def __post_init__(self) -> None:
        bound.check_drop("max_accuracy_drop", self.max_accuracy_drop)
        bound.check_drop("max_group_drop", self.max_group_drop)
        if self.max_accuracy_drop is None and self.speedup is None:
            object.__setattr__(self, "max_accuracy_drop", self.max_group_drop)
        drop = self.max_accuracy_drop
        if drop is not None and self.speedup is not None:
            raise ValueError("Give max_accuracy_drop or speedup, not both: each decides the other.")
        if self.shallowest and self.speedup is not None:
            raise ValueError("shallowest goes with max_accuracy_drop. Leave out speedup.")
        if self.speedup is not None and not self.speedup > 0:
            raise ValueError(f"speedup is a ratio such as 1.5, not {self.speedup}.")
        if self.confidence is not None and not (0 < self.confidence < 1 and drop):
            raise ValueError(
                "confidence is a probability such as 0.95, and needs a max_accuracy_drop above 0."
            )

    @property
    def images_for_a_group(self) -> float:
        drop = self.max_group_drop
        return 0 if drop is None else bound.images_needed(drop, self.confidence)


def with_exit_0(seen: Observations) -> tuple[Tensor, Tensor]:
    """The gates' probabilities and who is right, with a column for the exit that nobody takes."""
    return F.pad(seen.probability, (1, 0), value=torch.nan), F.pad(seen.right, (1, 0))


def choose(
    probability: Tensor, right: Tensor, costs: Costs, target: Target, groups: Tensor | None = None
) -> tuple[CurvePoint, list[CurvePoint]]:
    """The point that meets the target, and the whole curve."""
    search, drop = Search(probability, right, costs), target.max_accuracy_drop or 0.0
    frontier = search.frontier()
    ranking = search
    if target.shallowest:
        ranking = Search(probability, right, Costs.by_depth(right.shape[1]))
    loss = bound.net_loss(right) if target.confidence is None else bound.harm(right)
    limits = [Limit(loss, drop)]
    if target.max_group_drop is not None:
        limits.append(Limit(loss, target.max_group_drop, groups=groups))

    if target.confidence is not None:
        allowed = bound.certified(probability, limits, ranking.costs, target.confidence)
    elif target.max_group_drop is not None:
        # A group has few images, so some set would pass by luck if any might be taken.
        line = bound.line_up(probability, limits, ranking.costs)
        passed = bound.within_on_average(line, probability, limits[1:], costs)
        allowed = bound.until_first_failure(line, passed)
    else:
        allowed = ranking.frontier() if target.shallowest else frontier

    curve = points(search, frontier)
    if target.speedup is not None:
        return _most_accurate(points(search, allowed), target), curve
    if target.confidence is None:
        least = float(right[:, -1].sum()) - (drop + 1e-9) * len(right)
        allowed = allowed[search.tallies(allowed).score >= least]
    cheapest = ranking.tallies(allowed).seconds.argmin()
    return points(search, allowed[cheapest][None])[0], curve


def points(search: Search, thresholds: Tensor) -> list[CurvePoint]:
    columns = (column.tolist() for column in (thresholds, *search.tallies(thresholds)))
    return [
        CurvePoint(
            thresholds=tuple(each),
            accuracy=right / sum(leaving),
            exit_rates=tuple(count / sum(leaving) for count in leaving),
            speedup=search.costs.plain / seconds,
        )
        for each, right, leaving, seconds in zip(*columns, strict=True)
    ]


def _most_accurate(allowed: list[CurvePoint], target: Target) -> CurvePoint:
    if fast_enough := [point for point in allowed if point.speedup >= (target.speedup or 0)]:
        return max(fast_enough, key=lambda point: (point.accuracy, point.speedup))
    fastest = max(allowed, key=lambda point: point.speedup)
    within = " within max_group_drop" * (target.max_group_drop is not None)
    raise ValueError(
        f"A speed-up of {target.speedup:g}x is out of reach{within}. The best on this device is "
        f"{math.floor(100 * fastest.speedup) / 100:.2f}x, at an accuracy of "
        f"{fastest.accuracy:.1%}. Ask for less, or train with earlier exits or cheaper heads."
    )
