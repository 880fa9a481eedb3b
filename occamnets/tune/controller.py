"""Choose the boldest thresholds that keep a promise. It takes arrays, and knows nothing of models.

The first few images fit a path of thresholds, from cautious to bold. The others test each set on
it in turn, up to the first that fails. That costs no confidence, however long the path is (Learn
then Test, Angelopoulos et al. 2021), and nor does any further reason to stop.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from occamnets.model.routing import first_met
from occamnets.tune import bound
from occamnets.tune.costs import Costs
from occamnets.tune.observations import Observations, harmed_and_helped
from occamnets.tune.path import cautious_to_bold
from occamnets.tune.promise import Promise

_FITTED_SHARE = 0.15
SAMPLE_SIZE = 64  # images that fit, where there are enough
# Without `max_group_drop`, a class may lose one right answer and this many times the budget.
_CLASS_ALLOWANCE = 5


def images_to_fit(promise: Promise, images: int) -> int:
    """How many of the first images test nothing. They may set anything else, too."""
    if promise.too_few(images):
        return min(SAMPLE_SIZE, images // 2)
    return min(max(SAMPLE_SIZE, int(_FITTED_SHARE * images)), images - int(promise.images_to_test))


class _Limit(NamedTuple):
    right: Tensor  # (N, E)
    most: float
    parts: Tensor | None = None  # (N,), from 0: then it holds for each part, but not for -1


class Controller:
    """For `seen`, which must be in a random order.

    Args:
        floors: `(E,)`: for each step, the threshold below which it may take a shortcut. They hold
            unless `seen` has groups that can show otherwise.
        used: how many of the first images have set something else already, and so test nothing.

    Attributes:
        path: `(K, E)` thresholds, from the slowest to the fastest. The first answers nothing early.
        promise: as given, and for each group too if those lifted the floors.
        tested: the rows of `seen` that fitted nothing.
    """

    def __init__(
        self,
        seen: Observations,
        costs: Costs,
        promise: Promise,
        floors: Tensor | None = None,
        used: int = 0,
    ) -> None:
        self._seen, self.promise = seen, promise
        fitted = max(images_to_fit(promise, len(seen.answers)), min(used, len(seen.answers) - 1))
        self.tested = slice(fitted, None)
        self.floors = torch.zeros_like(seen.probability[0]) if floors is None else floors
        if self.floors.any() and (for_each_group := self._for_each_group()):
            self.promise, self.floors = for_each_group, torch.zeros_like(self.floors)
        parts = None if self.promise.max_group_drop is None else seen.parts
        self.path = cautious_to_bold(seen, fitted, costs, self.floors, parts)

        self._limits = [
            _Limit(right, most)
            for right, most in (
                (seen.right, promise.max_accuracy_drop),
                (seen.agrees, promise.max_changed),
            )
            if most is not None
        ]
        if self.promise.max_group_drop is not None:
            self._limits.append(_Limit(seen.right, self.promise.max_group_drop, parts))

    def kept(self) -> Tensor:
        """The start of the path that keeps the promise. Its last set is the choice."""
        return self.path[: 1 + sum(1 for _ in takewhile(self.keeps, self.path[1:]))]

    def kept_for_groups(self) -> Tensor:
        """The same for `max_group_drop` alone, whatever is lost in all."""
        limits = [limit for limit in self._limits if limit.parts is not None]
        passing = takewhile(lambda each: self._within(each, limits), self.path[1:])
        return self.path[: 1 + sum(1 for _ in passing)]

    def keeps(self, thresholds: Tensor) -> bool:
        return (
            not self.promise.too_few(len(self._seen.answers))
            and bool((thresholds >= self.floors).all())
            and self._within(thresholds, self._limits)
            and (self.promise.max_group_drop is not None or self._spares_classes(thresholds))
        )

    def floors_note(self) -> str | None:
        if not self.floors.any():
            return None
        return (
            "refit found a shortcut that early exits may take, so those that it shut stay shut. To "
            "open them, give groups that show each class with the shortcut and without, in about "
            f"{self.images_for_a_part:,.0f} images each."
        )

    @property
    def images_for_a_part(self) -> float:
        """About, to test `max_group_drop` on it."""
        return self._needed(self._group_drop) / (1 - _FITTED_SHARE)

    def too_small(self) -> Tensor:
        """For each of `seen.parts`: whether it has too few images to test `max_group_drop`."""
        return self._sizes() < self._needed(self.promise.max_group_drop)

    @property
    def _group_drop(self) -> float:
        given = self.promise.max_group_drop
        return self.promise.budget if given is None else given

    def _needed(self, most: float | None) -> float:
        return 0 if most is None else bound.images_needed(most, self.promise.confidence)

    def _sizes(self) -> Tensor:
        return _count(torch.ones_like(self._seen.parts), self._seen.parts, self.tested)

    def _within(self, thresholds: Tensor, limits: list[_Limit]) -> bool:
        exits = first_met(self._seen.probability, thresholds)
        for right, most, given in limits:
            parts = torch.zeros_like(exits) if given is None else given
            kinds = (*harmed_and_helped(right, exits), torch.ones_like(exits))
            harmed, helped, images = (_count(each, parts) for each in kinds)
            tested = (_count(each, parts, self.tested) for each in kinds)
            passes = bound.shows_within(most, self.promise.confidence, *tested)
            passes &= harmed - helped <= most * images  # nor may the fitted images contradict it
            if given is not None:
                passes = (harmed == 0).where(self.too_small(), passes)
            if not passes.all():
                return False
        return True

    def _spares_classes(self, thresholds: Tensor) -> bool:
        seen = self._seen
        harmed, helped = harmed_and_helped(seen.right, first_met(seen.probability, thresholds))
        lost, right = (
            _count(each, seen.classes)
            for each in (harmed.long() - helped.long(), seen.right[:, -1])
        )
        return bool((lost <= 1 + _CLASS_ALLOWANCE * self.promise.budget * right).all())

    def _for_each_group(self) -> Promise | None:
        """If every class is in two groups or more, and has enough images in each to test."""
        seen, most = self._seen, self._group_drop
        if seen.groups is None or (self._sizes() < self._needed(most)).any():
            return None
        pairs = torch.stack([seen.classes, seen.groups])[:, seen.groups >= 0].unique(dim=1)
        groups_of_class = pairs[0].bincount(minlength=int(seen.classes.max()) + 1)
        if (groups_of_class[seen.classes] < 2).any():
            return None
        return replace(self.promise, max_group_drop=most)


def _count(amounts: Tensor, parts: Tensor, rows: slice = slice(None)) -> Tensor:
    return (parts[rows] + 1).bincount(amounts[rows].double(), int(parts.max()) + 2)[1:]
