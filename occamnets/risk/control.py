"""Choose the fastest thresholds whose risk is within a target, by Learn-then-Test.

The first few images fit a path of thresholds, from cautious to bold. The others test each set on
it in turn, up to the first that fails. That costs no confidence, however long the path is (Learn
then Test, Angelopoulos et al. 2021), and nor does any further reason to stop.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from occamnets._common.answers import first_met
from occamnets.risk import bounds as bound
from occamnets.risk.bounds import Tally, effective_size
from occamnets.risk.observations import Observations, harmed_and_helped
from occamnets.risk.thresholds import Costs, cautious_to_bold

DEFAULT_DROP = 0.01
DEFAULT_CONFIDENCE = 0.9
FEWEST_TO_FIT = 16  # images

_FITTED_SHARE = 0.15
SAMPLE_SIZE = 64  # images that fit, where there are enough
# Without `max_group_drop`, a class may lose one right answer and this many times the budget.
_CLASS_ALLOWANCE = 5
# Small classes are tested together, and again without the larger of them, by steps of this factor.
_POOL_STEP = 4


@dataclass(frozen=True)
class RiskTarget:
    """The arguments of these names, of `calibrate` and `speed_up`."""

    max_accuracy_drop: float | None = None
    min_agreement: float | None = None
    max_group_drop: float | None = None
    confidence: float = DEFAULT_CONFIDENCE

    def __post_init__(self) -> None:
        for name in ("max_accuracy_drop", "max_group_drop"):
            if (drop := getattr(self, name)) is not None and not 0 <= drop < 1:
                raise ValueError(
                    f"{name} is a fraction from 0 to below 1, not {drop}: 0.01 is one point."
                )
        if self.min_agreement is not None and not 0 < self.min_agreement <= 1:
            raise ValueError(
                f"min_agreement is a fraction above 0 and up to 1, not {self.min_agreement}: 0.99 "
                "lets one answer in 100 change."
            )
        if not 0.5 <= (self.confidence or 0) < 1:
            raise ValueError(
                f"confidence is a probability from 0.5 to below 1, not {self.confidence}."
            )
        if self.min_agreement is None and self.max_accuracy_drop is None:
            drop = DEFAULT_DROP if self.max_group_drop is None else self.max_group_drop
            object.__setattr__(self, "max_accuracy_drop", drop)

    @property
    def max_changed(self) -> float | None:
        return None if self.min_agreement is None else round(1 - self.min_agreement, 12)

    @property
    def budget(self) -> float:
        """The share of all the images that the stricter target lets go."""
        return min(each for each in (self.max_accuracy_drop, self.max_changed) if each is not None)

    @property
    def images_to_test(self) -> float:
        """The fewest on which any early answer can pass."""
        return bound.images_needed(self.budget, self.confidence)

    def too_few(self, images: int) -> str | None:
        """What to tell the user, if so many independent images are too few."""
        if math.isinf(needed := self.images_to_test + FEWEST_TO_FIT):
            return "No number of images can show that nothing is lost, so none is answered early."
        if images >= needed:
            return None
        return (
            f"{images:,} different images are too few to keep this promise, so nothing is answered "
            f"early. Give at least {needed:,}, and several times that to gain much, or allow a "
            "larger loss."
        )

    def too_few_sources(self, sources: Tensor) -> str | None:
        """The same for images with these `(N,)` sources."""
        note = self.too_few(size := effective_size(sources))
        if note is None or size == len(sources) or self.budget == 0:
            return note
        return (
            f"{note} The {len(sources):,} given count as {size:,}, since near copies and images of "
            "one source count once, and a few large sources outweigh the rest. Take a few images "
            "from each of many. If they only share a backdrop, name each one's own source."
        )


def sources_to_fit(promise: RiskTarget, sources: Tensor) -> int:
    """How many of the first sources test nothing. They may set anything else, too."""
    count, size = len(sources.unique()), effective_size(sources)
    if promise.too_few(size):
        return min(SAMPLE_SIZE, count // 2)
    fitted = min(max(SAMPLE_SIZE, int(_FITTED_SHARE * size)), size - int(promise.images_to_test))
    return fitted * count // size


class _Limit(NamedTuple):
    right: Tensor  # (N, E)
    most: float
    whole: Tally  # of all the images
    tested: Tally
    by_part: bool  # then a part that is too small to test must lose nothing


class RiskController:
    """For `seen`, which must be in a random order, with the images of a source together.

    Args:
        floors: `(E,)`: for each step, the threshold below which it may take a shortcut. They hold
            unless `seen` has groups that can show otherwise.
        used: the sources numbered below this have set something else, and so test nothing.

    Attributes:
        path: `(K, E)` thresholds, from the slowest to the fastest. The first answers nothing early.
        promise: as given, and for each group too if those lifted the floors.
        tested: the rows of `seen` that fitted nothing.
        too_few: what to tell the user, if the images are too few for any early answer.
    """

    def __init__(
        self,
        seen: Observations,
        costs: Costs,
        promise: RiskTarget,
        floors: Tensor | None = None,
        used: int = 0,
    ) -> None:
        self._seen, self.promise = seen, promise
        sources = seen.source_numbers
        self.too_few = promise.too_few_sources(sources)
        first_tested = max(int(sources.unique()[sources_to_fit(promise, sources)]), used)
        fitted = int((sources < min(first_tested, int(sources.max()))).sum())
        self.tested = slice(fitted, None)
        self.floors = torch.zeros_like(seen.probability[0]) if floors is None else floors
        if self.floors.any() and (for_each_group := self._for_each_group()):
            self.promise, self.floors = for_each_group, torch.zeros_like(self.floors)
        parts = None if self.promise.max_group_drop is None else seen.parts
        self.path = cautious_to_bold(seen, fitted, costs, self.floors, parts)

        self._limits = [
            self._limit(right, most)
            for right, most in (
                (seen.right, promise.max_accuracy_drop),
                (seen.agrees, promise.max_changed),
            )
            if most is not None
        ]
        if self.promise.max_group_drop is not None:
            self._limits.append(self._limit(seen.right, self.promise.max_group_drop, parts))
        self._classes = Tally(sources, seen.class_numbers)
        self._pools = self._pools_of_small_classes()

    def kept(self) -> Tensor:
        """The start of the path that keeps the promise. Its last set is the choice."""
        return self.path[: 1 + sum(1 for _ in takewhile(self.keeps, self.path[1:]))]

    def kept_for_groups(self) -> Tensor:
        """The same for `max_group_drop` alone, whatever is lost in all."""
        limits = [limit for limit in self._limits if limit.by_part]
        passing = takewhile(lambda each: self._within(each, limits), self.path[1:])
        return self.path[: 1 + sum(1 for _ in passing)]

    def keeps(self, thresholds: Tensor) -> bool:
        return (
            not self.too_few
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
        return Tally(self._seen.source_numbers, self._seen.parts, self.tested).sizes

    def _limit(self, right: Tensor, most: float, parts: Tensor | None = None) -> _Limit:
        sources = self._seen.source_numbers
        tallies = Tally(sources, parts), Tally(sources, parts, self.tested)
        return _Limit(right, most, *tallies, by_part=parts is not None)

    def _within(self, thresholds: Tensor, limits: list[_Limit]) -> bool:
        exits = first_met(self._seen.probability, thresholds)
        for right, most, whole, tested, by_part in limits:
            harmed, helped = harmed_and_helped(right, exits)
            counts = tested(harmed), tested(helped), tested.sizes
            passes = bound.shows_within(most, self.promise.confidence, *counts)
            # Nor may the fitted images contradict it.
            passes &= whole.plain(harmed) - whole.plain(helped) <= most * whole.images
            if by_part:
                passes = (whole(harmed) == 0).where(tested.sizes < self._needed(most), passes)
            if not passes.all():
                return False
        return True

    @property
    def _class_drop(self) -> float:
        return min(_CLASS_ALLOWANCE * self.promise.budget, 0.99)

    def _pools_of_small_classes(self) -> list[_Limit]:
        """One answer is much of a small class, and so is one answer in each of many."""
        seen, pools = self._seen, []
        sizes = self._classes.sizes[seen.class_numbers]
        below = min(self._needed(self._class_drop), float(sizes.median()) / 2)
        while (small := sizes < below).any():
            tally = Tally(seen.source_numbers, small.long() - 1)
            pools.append(_Limit(seen.right, self._class_drop, tally, tally, by_part=True))
            below /= _POOL_STEP
        return pools

    def _spares_classes(self, thresholds: Tensor) -> bool:
        seen, count = self._seen, self._classes
        harmed, helped = harmed_and_helped(seen.right, first_met(seen.probability, thresholds))
        allowed = 1 + self._class_drop * count(seen.right[:, -1])
        each_spared = bool((count(harmed.long() - helped.long()) <= allowed).all())
        return each_spared and self._within(thresholds, self._pools)

    def _for_each_group(self) -> RiskTarget | None:
        """If every class is in two groups or more, and has enough images in each to test."""
        seen, most = self._seen, self._group_drop
        if seen.groups is None or (self._sizes() < self._needed(most)).any():
            return None
        pairs = torch.stack([seen.classes, seen.groups])[:, seen.groups >= 0].unique(dim=1)
        groups_of_class = pairs[0].bincount(minlength=int(seen.classes.max()) + 1)
        if (groups_of_class[seen.classes] < 2).any():
            return None
        return replace(self.promise, max_group_drop=most)
