"""What early answers may lose on unseen images."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from occamnets.tune import bound
from occamnets.tune.tally import effective_size

DEFAULT_DROP = 0.01
DEFAULT_CONFIDENCE = 0.9
FEWEST_TO_FIT = 16  # images


@dataclass(frozen=True)
class Promise:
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
