"""What a cascade may lose, and the fastest thresholds that keep to it on unseen images."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from occamnets.inference.search import bound
from occamnets.inference.search.bound import Limit
from occamnets.inference.search.costs import Costs
from occamnets.inference.search.frontier import Search
from occamnets.inference.search.observations import Observations
from occamnets.model.routing import NEVER

DEFAULT_DROP = 0.01
# Each step holds a copy of the weights and has a threshold to fit, so it must save this share of
# the original's time to be worth having.
_WORTH_A_STEP = 0.005
_LEAST_PRICE = 0.05  # so that a set which changes more answers counts as bolder
_NEWTON_STEPS = 12
_FEWEST_TO_FIT = 20


class Choice(NamedTuple):
    """Sets of thresholds, each with an entry for every pass. The last pass is the original."""

    thresholds: Tensor
    best_single: int
    line: Tensor  # (K, E), from cautious to bold


@dataclass(frozen=True)
class Promise:
    """`speed_up`'s arguments of these names."""

    max_accuracy_drop: float | None = None
    min_agreement: float | None = None
    confidence: float | None = None
    max_group_drop: float | None = None

    def __post_init__(self) -> None:
        bound.check_drop("max_accuracy_drop", self.max_accuracy_drop)
        bound.check_drop("max_group_drop", self.max_group_drop)
        if self.min_agreement is None and self.max_accuracy_drop is None:
            drop = DEFAULT_DROP if self.max_group_drop is None else self.max_group_drop
            object.__setattr__(self, "max_accuracy_drop", drop)
        if self.min_agreement is not None and not 0 < self.min_agreement <= 1:
            raise ValueError(
                f"min_agreement is a fraction above 0 and up to 1, not {self.min_agreement}: 0.99 "
                "lets one answer in 100 change."
            )
        if self.confidence is not None and not (0 < self.confidence < 1 and self.budget):
            raise ValueError(
                "confidence is a probability such as 0.95, and needs a target that allows a loss."
            )

    @property
    def budget(self) -> float:
        """The share of the images that the stricter target lets go."""
        drop = 1.0 if self.max_accuracy_drop is None else self.max_accuracy_drop
        return min(drop, round(1 - (self.min_agreement or 0), 12))

    @property
    def images_needed(self) -> float:
        """The fewest in the search with which anything but the original can keep the promise."""
        return bound.images_needed(self.budget, self.confidence)

    @property
    def images_for_a_group(self) -> float:
        drop = self.max_group_drop
        return 0 if drop is None else bound.images_needed(drop, self.confidence)

    def choose(self, seen: Observations, costs: Costs) -> Choice:
        ranking = replace(costs, heads=costs.heads + _step_prices(costs))
        search = Search(seen.probability, -self._risk(seen), ranking)
        limits = self._limits(seen)
        line, singles = search.frontier(), single_passes(seen.probability.shape[1])

        def passing(sets: Tensor) -> Tensor:
            return bound.within_on_average(sets, seen.probability, limits, costs)

        def fastest(sets: Tensor) -> Tensor:
            return sets[search.tallies(sets).seconds.argmin()]

        single = fastest(torch.cat([singles[-1:], singles[passing(singles)]]))
        if self.confidence is None:
            allowed = torch.cat([single[None], bound.until_first_failure(line, passing(line))])
        elif len(seen.probability) < self.images_needed:
            allowed = singles[-1:]
        else:
            allowed = bound.certified(seen.probability, limits, ranking, self.confidence)
        return Choice(fastest(allowed), int((singles == single).all(dim=1).nonzero()), line)

    def _limits(self, seen: Observations) -> list[Limit]:
        limits = []
        if self.min_agreement is not None:
            limits.append(Limit(bound.harm(seen.agrees), 1 - self.min_agreement))
        if self.max_accuracy_drop is not None:
            limits += self._drop_limits(seen, self.max_accuracy_drop, None)
        if self.max_group_drop is not None:
            limits += self._drop_limits(seen, self.max_group_drop, seen.groups)
        return limits

    def _drop_limits(self, seen: Observations, drop: float, groups: Tensor | None) -> list[Limit]:
        if self.confidence is not None:
            return [Limit(bound.harm(seen.right), drop, groups=groups)]
        # The few changes that pass a gate can cancel by luck, so they must also be affordable at
        # the price of such changes in general.
        priced = bound.harm(seen.agrees) * _price_of_a_change(seen)
        return [
            Limit(bound.net_loss(seen.right), drop, groups=groups),
            Limit(priced, drop, standard_errors=0.0, groups=groups),
        ]

    def _risk(self, seen: Observations) -> Tensor:
        """`(N, E)`: the loss to expect, which is smooth where the observed one is 0 or 1."""
        chance = _chance_of_change(seen)
        if self.max_group_drop is not None and seen.groups is not None:
            chance += _chance_within_groups(seen, seen.groups) * bound.balancing_weights(
                seen.groups
            )
        if self.min_agreement is not None:
            return chance
        return chance * _price_of_a_change(seen).clamp(min=_LEAST_PRICE)


def single_passes(count: int) -> Tensor:
    """`(E, E)`: for each pass, the thresholds with which it answers every image."""
    sets = torch.full((count, count), NEVER, device="cpu").fill_diagonal_(0)
    sets[:, -1] = NEVER
    return sets


def _step_prices(costs: Costs) -> Tensor:
    prices = torch.full_like(costs.heads, _WORTH_A_STEP * costs.plain)
    prices[-1, 0] = 0  # the original is there for free if nobody reaches it
    return prices


def _price_of_a_change(seen: Observations) -> Tensor:
    """`(N, E)`: the accuracy to expect to lose if a pass changes an answer. Without labels, 1.

    Where the pass is sure and the original is not, a change is as likely to correct a mistake as to
    make one. So who is right is fitted to both confidences, over the changes of all passes.
    """
    changed = ~seen.agrees
    if seen.labels is None:
        return torch.ones_like(changed, dtype=torch.float64)
    roughness = changed.double().mean(dim=0).expand_as(changed)
    features = torch.cat([_gap_features(seen), roughness[..., None]], dim=2)
    right = torch.stack([seen.right[:, -1:].expand_as(changed)[changed], seen.right[changed]])
    weights = _logistic_fit(features[changed].expand(2, -1, -1), right)
    original_right, pass_right = (features @ weights.T).sigmoid().unbind(dim=2)
    return original_right - pass_right


def _chance_of_change(seen: Observations) -> Tensor:
    """`(N, E)`: fitted for each pass to its own confidence and the original's.

    The second tells the images that are hard for any pass, which are those that later steps get.
    """
    features = _gap_features(seen)
    weights = _logistic_fit(features.transpose(0, 1), ~seen.agrees.T)
    chance = (features * weights).sum(dim=2).sigmoid()
    chance[:, -1] = 0
    return chance


def _chance_within_groups(seen: Observations, groups: Tensor) -> Tensor:
    """Fitted anew to each large group, since a pass that takes a shortcut is sure, and wrong."""
    chance = _chance_of_change(seen)
    numbers, sizes = groups.unique(return_counts=True)
    for group in numbers[sizes >= _FEWEST_TO_FIT]:
        chance[groups == group] = _chance_of_change(seen.take(groups == group))
    return chance


def _gap_features(seen: Observations) -> Tensor:
    """`(N, E, 3)`: a constant, the pass's gap and the original's, each over its mean."""
    confidence = seen.probability.nan_to_num(0).double().clamp(max=1 - 1e-6)
    gaps = confidence / (1 - confidence)
    gaps = gaps / gaps.mean(dim=0).clamp(min=1e-12)
    return torch.stack([torch.ones_like(gaps), gaps, gaps[:, -1:].expand_as(gaps)], dim=2)


def _logistic_fit(features: Tensor, outcomes: Tensor) -> Tensor:
    """`(K, F)` weights of K separate fits, from `(K, N, F)` features and `(K, N)` outcomes."""
    count = features.shape[2]
    ridge = torch.diag(features.new_tensor([0.01] + [0.1] * (count - 1)))
    weights = features.new_zeros(len(features), count, 1)
    for _ in range(_NEWTON_STEPS):
        chance = (features @ weights).sigmoid()
        slope = features.mT @ (chance - outcomes[..., None].double()) + ridge @ weights
        curvature = features.mT @ (features * chance * (1 - chance)) + ridge
        weights -= torch.linalg.solve(curvature, slope)
    return weights[..., 0]
