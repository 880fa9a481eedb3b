"""Choose the fastest thresholds whose risk is within a target, by Learn-then-Test.

The first few images fit a path of threshold sets, from the slowest to the fastest. The other images
test each set in turn, up to the first that fails. Such fixed-sequence testing needs no correction
for multiple tests (Angelopoulos et al. 2021). For a cascade, a third of the error level goes to a
second starting point: the fastest variant that changes few answers on its own (the fallback
procedure, Wiens 2003).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from occamnets._common.answers import first_met
from occamnets.risk.observations import (
    GroupLoss,
    Observations,
    Tally,
    effective_size,
    harmed_and_helped,
)
from occamnets.risk.thresholds import Costs, Search, alone, threshold_path

DEFAULT_DROP = 0.01
DEFAULT_CONFIDENCE = 0.9
FEWEST_TO_FIT = 16  # images

_FITTED_SHARE = 0.15
SAMPLE_SIZE = 64  # images that fit, where there are enough
# Without `max_group_drop`, a class may lose one right answer and this many times the budget.
_CLASS_ALLOWANCE = 5
# Small classes are tested together, and again without the larger of them, by steps of this factor.
_POOL_STEP = 4
_SINGLE_SHARE = 1 / 3  # of the error level, for the second start
_FEW_CHANGES = 0.03  # the share of the fitted answers that the step of that start may change
_NAMED = 4  # classes in a message


@dataclass(frozen=True)
class RiskTarget:
    """How much may be lost on unseen images: these arguments of `calibrate` and `speed_up`."""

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
        """The share of all the images that the stricter of the two limits allows to be lost."""
        return min(each for each in (self.max_accuracy_drop, self.max_changed) if each is not None)

    @property
    def images_to_test(self) -> float:
        """The fewest images on which any early answer can pass the test."""
        return images_needed(self.budget, self.confidence)

    def too_few(self, images: int) -> str | None:
        """What to tell the user, if so many independent images are too few."""
        if math.isinf(needed := self.images_to_test + FEWEST_TO_FIT):
            return "No number of images can verify a loss of zero, so none is answered early."
        if images >= needed:
            return None
        return (
            f"{images:,} different images are too few to verify this target, so no image is "
            f"answered early. Give at least {needed:,} (several times that for a useful speed-up), "
            "or allow a larger accuracy drop."
        )

    def too_few_sources(self, sources: Tensor) -> str | None:
        """What to tell the user, if images with these `(N,)` sources count as too few."""
        note = self.too_few(size := effective_size(sources))
        if note is None or size == len(sources) or self.budget == 0:
            return note
        return (
            f"{note} The {len(sources):,} given count as {size:,} independent ones, since near "
            "copies and images from one source count once. Take a few images from each of many "
            "sources. If distinct images only share a background, give each its own source."
        )


def sources_to_fit(target: RiskTarget, sources: Tensor) -> int:
    """How many of the first sources are used for fitting, and so are left out of the test."""
    count, size = len(sources.unique()), effective_size(sources)
    if target.too_few(size):
        return min(SAMPLE_SIZE, count // 2)
    fitted = min(max(SAMPLE_SIZE, int(_FITTED_SHARE * size)), size - int(target.images_to_test))
    return fitted * count // size


class _Limit(NamedTuple):
    right: Tensor  # (N, E)
    most: float
    whole: Tally  # of all the images
    tested: Tally
    by_part: bool  # then a part that is too small to test must lose nothing
    scale: float = 1.0  # of the counts

    def relaxed(self, more_loss: float, scale: float) -> _Limit:
        return self._replace(most=min(self.most + more_loss, 0.99), scale=scale)


class RiskController:
    """Orders sets of thresholds by speed, and tests which of them meet a target.

    Args:
        seen: in a random order, with the images of a source together.
        floors: `(E,)`: for each step, the threshold below which it may take a shortcut. They hold
            unless `seen` has groups that can show otherwise.
        used: the sources numbered below this were used for fitting, and are left out of the test.

    Attributes:
        path: `(K, E)` thresholds, from the slowest to the fastest. The first answers nothing early.
        target: as given, and for each group too if those lifted the floors.
        tested: the rows of `seen` that are held out for the test.
        too_few: what to tell the user, if the images are too few for any early answer.
    """

    def __init__(
        self,
        seen: Observations,
        costs: Costs,
        target: RiskTarget,
        floors: Tensor | None = None,
        used: int = 0,
    ) -> None:
        self.seen, self.target = seen, target
        sources = seen.source_numbers
        self.too_few = target.too_few_sources(sources)
        first_tested = max(int(sources.unique()[sources_to_fit(target, sources)]), used)
        fitted = int((sources < min(first_tested, int(sources.max()))).sum())
        self.tested = slice(fitted, None)
        self.floors = torch.zeros_like(seen.probability[0]) if floors is None else floors
        if self.floors.any() and (for_each_group := self._for_each_group()):
            self.target, self.floors = for_each_group, torch.zeros_like(self.floors)
        parts = None if self.target.max_group_drop is None else seen.parts
        self.path = threshold_path(seen, fitted, costs, self.floors, parts)
        self._sequence = self._in_order_of_testing(Search(seen.probability, seen.right, costs))

        self._limits = [
            self._limit(right, most)
            for right, most in (
                (seen.right, target.max_accuracy_drop),
                (seen.agrees, target.max_changed),
            )
            if most is not None
        ]
        if self.target.max_group_drop is not None:
            self._limits.append(self._limit(seen.right, self.target.max_group_drop, parts))
        self._classes = Tally(sources, seen.class_numbers)
        self._pools = self._pools_of_small_classes()

    def kept(self, more_loss: float = 0.0, times_the_images: float = 1.0) -> Tensor:
        """The sets that are shown to meet the target, slowest first. The last is the choice.

        The arguments ask what would be kept with wider limits, or if more images gave these rates.
        """
        limits = [limit.relaxed(more_loss, times_the_images) for limit in self._limits]
        kept = [self.path[0]]
        share = 1 - _SINGLE_SHARE * any(is_start for _, is_start in self._sequence)
        for thresholds, is_start in self._sequence if not self.too_few else ():
            if self._passes(thresholds, limits, _SINGLE_SHARE if is_start else share):
                share += _SINGLE_SHARE * is_start
                kept += [thresholds] * self._is_acceptable(thresholds, limits)
            elif not is_start:
                share = 0.0
        return torch.stack(kept)

    def kept_for_groups(self) -> Tensor:
        """The first sets of the path that meet `max_group_drop`, whatever they lose overall."""
        limits = [limit for limit in self._limits if limit.by_part]
        passing = takewhile(
            lambda each: self._shows(each, limits) and self._fits(each, limits), self.path[1:]
        )
        return self.path[: 1 + sum(1 for _ in passing)]

    def keeps(self, thresholds: Tensor) -> bool:
        """Whether these would be kept, if nothing else were tested."""
        passes = not self.too_few and self._passes(thresholds, self._limits, 1.0)
        return passes and self._is_acceptable(thresholds, self._limits)

    def floors_note(self) -> str | None:
        if not self.floors.any():
            return None
        return (
            "refit found a shortcut that early exits may use, so those that it shut stay shut. To "
            "open them, give groups that show each class with and without the shortcut, of about "
            f"{self._images_for_a_part:,.0f} images each."
        )

    def too_small_note(self, losses: Sequence[GroupLoss]) -> str | None:
        """What to tell the user, if some of these classes or groups are too small to test."""
        small = [
            f"class {each.label!r}" + f" in {each.group!r}" * bool(each.group)
            for each in losses
            if each.too_small
        ]
        if not small:
            return None
        kind = "groups" if losses[0].group else "classes"
        named = ", ".join(small[:_NAMED]) + ", ..." * (len(small) > _NAMED)
        remedy = "No number of images can verify a loss of zero."
        if math.isfinite(needed := self._images_for_a_part):
            needed = math.ceil(needed)
            remedy = f"Give each about {needed:,} images or more, or allow a larger group drop."
        return (
            f"{len(small):,} of {len(losses):,} {kind} are too small to verify the target: "
            f"{named}. They lose no accuracy on the calibration set, but may on unseen images. "
            f"{remedy}"
        )

    @property
    def _images_for_a_part(self) -> float:
        """About how many images a class or a group needs, to test `max_group_drop` on it."""
        return self._needed(self._group_drop) / (1 - _FITTED_SHARE)

    def too_small(self) -> Tensor:
        """For each of `seen.parts`: whether it has too few images to test `max_group_drop`."""
        return self._sizes() < self._needed(self.target.max_group_drop)

    @property
    def _group_drop(self) -> float:
        given = self.target.max_group_drop
        return self.target.budget if given is None else given

    def _needed(self, most: float | None) -> float:
        return 0 if most is None else images_needed(most, self.target.confidence)

    def _sizes(self) -> Tensor:
        return Tally(self.seen.source_numbers, self.seen.parts, self.tested).sizes

    def _limit(self, right: Tensor, most: float, parts: Tensor | None = None) -> _Limit:
        sources = self.seen.source_numbers
        tallies = Tally(sources, parts), Tally(sources, parts, self.tested)
        return _Limit(right, most, *tallies, by_part=parts is not None)

    def _in_order_of_testing(self, search: Search) -> list[tuple[Tensor, bool]]:
        """Sets from the slowest to the fastest, each with whether it is the second start."""
        times = search.tallies(self.path).seconds.tolist()
        sequence = [(t, each, False) for t, each in zip(times[1:], self.path[1:], strict=True)]

        singles = alone(len(self.floors))[:-1]
        changes = (~self.seen.agrees[: self.tested.start, :-1]).double().mean(dim=0)
        may_open = (self.floors[:-1] == 0) & ~self.seen.probability[:, :-1].isnan().any(dim=0)
        promising = singles[may_open & (changes <= _FEW_CHANGES)]
        if search.costs.restarts and len(promising) and self._has_images_for_two_starts:
            seconds, fastest = search.tallies(promising).seconds.min(dim=0)
            sequence += [(float(seconds), promising[fastest], True)] * (float(seconds) < times[0])
        # The start first, where it is on the path too.
        sequence.sort(key=lambda each: (-each[0], not each[2]))
        return [(thresholds, is_start) for _, thresholds, is_start in sequence]

    @property
    def _has_images_for_two_starts(self) -> bool:
        """Whether a step that changes nothing would pass at the second start's level."""
        confidence = 1 - _SINGLE_SHARE * (1 - self.target.confidence)
        size = effective_size(self.seen.source_numbers[self.tested])
        return size >= images_needed(self.target.budget, confidence)

    def _passes(self, thresholds: Tensor, limits: list[_Limit], share: float) -> bool:
        """The test, at this share of the error level."""
        pools = self._pools if self.target.max_group_drop is None else []
        return (
            share > 0 and self._shows(thresholds, limits, share) and self._shows(thresholds, pools)
        )

    def _is_acceptable(self, thresholds: Tensor, limits: list[_Limit]) -> bool:
        """Check the floors and the observed losses. A failure here does not end the sequence."""
        return (
            bool((thresholds >= self.floors).all())
            and self._fits(thresholds, limits)
            and (self.target.max_group_drop is not None or self._spares_classes(thresholds))
        )

    def _shows(self, thresholds: Tensor, limits: list[_Limit], share: float = 1.0) -> bool:
        exits = first_met(self.seen.probability, thresholds)
        confidence = 1 - share * (1 - self.target.confidence)
        for right, most, whole, tested, by_part, scale in limits:
            harmed, helped = harmed_and_helped(right, exits)
            counts = (scale * each for each in (tested(harmed), tested(helped), tested.sizes))
            passes = shows_within(most, confidence, *counts)
            if by_part:
                passes = (whole(harmed) == 0).where(tested.sizes < self._needed(most), passes)
            if not passes.all():
                return False
        return True

    def _fits(self, thresholds: Tensor, limits: list[_Limit]) -> bool:
        """Whether the loss on all of the images, the fitted ones too, is within the limits."""
        exits = first_met(self.seen.probability, thresholds)
        for limit in limits:
            harmed, helped = map(limit.whole.plain, harmed_and_helped(limit.right, exits))
            if (harmed - helped > limit.most * limit.whole.images).any():
                return False
        return True

    @property
    def _class_drop(self) -> float:
        return min(_CLASS_ALLOWANCE * self.target.budget, 0.99)

    def _pools_of_small_classes(self) -> list[_Limit]:
        """Limits on pools of small classes, since each class alone is allowed one error."""
        seen, pools = self.seen, []
        sizes = self._classes.sizes[seen.class_numbers]
        below = min(self._needed(self._class_drop), float(sizes.median()) / 2)
        while (small := sizes < below).any():
            tally = Tally(seen.source_numbers, small.long() - 1)
            pools.append(_Limit(seen.right, self._class_drop, tally, tally, by_part=True))
            below /= _POOL_STEP
        return pools

    def _spares_classes(self, thresholds: Tensor) -> bool:
        seen, count = self.seen, self._classes
        harmed, helped = harmed_and_helped(seen.right, first_met(seen.probability, thresholds))
        allowed = 1 + self._class_drop * count(seen.right[:, -1])
        each_spared = bool((count(harmed.long() - helped.long()) <= allowed).all())
        return each_spared and self._fits(thresholds, self._pools)

    def _for_each_group(self) -> RiskTarget | None:
        """Extend the target to each group, if every class has enough images in two or more."""
        seen, most = self.seen, self._group_drop
        if seen.groups is None or (self._sizes() < self._needed(most)).any():
            return None
        pairs = torch.stack([seen.classes, seen.groups])[:, seen.groups >= 0].unique(dim=1)
        groups_of_class = pairs[0].bincount(minlength=int(seen.classes.max()) + 1)
        if (groups_of_class[seen.classes] < 2).any():
            return None
        return replace(self.target, max_group_drop=most)


def shows_within(
    limit: float, confidence: float, harmed: Tensor, helped: Tensor, images: Tensor
) -> Tensor:
    """Test that the share of harmed less helped images is at most `limit`.

    It is Tango's (1998) score test for paired proportions. Where the true share is above the limit,
    it passes with a probability of at most `1 - confidence`.
    """
    harmed, helped, images = harmed.double(), helped.double(), images.double()
    # The likeliest number of helped images, if the loss were just the limit, is a quadratic's root.
    slope = harmed + helped - limit * (2 * images - harmed + helped)
    spread = images * limit * (1 - limit)
    likeliest = (slope + (slope.square() + 8 * helped * spread).sqrt()) / 4
    z, correction = _margin(limit, confidence)
    return harmed - helped + correction + z * (2 * likeliest + spread).sqrt() <= limit * images


def images_needed(limit: float, confidence: float) -> float:
    """The fewest images that pass `shows_within`, if none is harmed or helped.

    >>> images_needed(0.01, 0.9)
    253
    """
    if limit == 0:
        return math.inf
    z, correction = _margin(limit, confidence)
    half = z * math.sqrt(1 - limit) / 2
    return math.ceil((half + math.sqrt(half**2 + correction)) ** 2 / limit)


def _margin(limit: float, confidence: float) -> tuple[float, float]:
    """The normal quantile, and a correction in images for continuity and for skew."""
    z = NormalDist().inv_cdf(confidence)
    return z, 0.5 + max(0, (1 - z**2) * (1 - 2 * limit) / 4)
