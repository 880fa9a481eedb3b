"""Confidence intervals and tests for shares of images, which need not be independent."""

from __future__ import annotations

import math
from statistics import NormalDist

import torch
from torch import Tensor

Z = 1.96

Interval = tuple[float, float]


def share_interval(count: float, total: float) -> Interval:
    """Wilson's, which stays right when the count is near 0 or near the total."""
    centre = (count + Z**2 / 2) / (total + Z**2)
    half = Z * math.sqrt(count * (total - count) / max(total, 1) + Z**2 / 4) / (total + Z**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def difference_interval(first: float, second: float, total: float) -> Interval:
    """Of the share of one kind of image less that of another, from each share's own interval."""
    (a_low, a_high), (b_low, b_high) = share_interval(first, total), share_interval(second, total)
    a, b = first / total, second / total
    return a - b - math.hypot(a - a_low, b_high - b), a - b + math.hypot(a_high - a, b - b_low)


def shows_within(
    limit: float, confidence: float, harmed: Tensor, helped: Tensor, images: Tensor
) -> Tensor:
    """Where the true share of harmed less helped images is above `limit`, this is rarely true.

    It is Tango's (1998) score test for paired proportions. The tests sum its chance of error
    exactly, and hold that to `1 - confidence`.
    """
    harmed, helped, images = harmed.double(), helped.double(), images.double()
    # The likeliest number of helped images, if the loss were just the limit, is a quadratic's root.
    slope = harmed + helped - limit * (2 * images - harmed + helped)
    spread = images * limit * (1 - limit)
    likeliest = (slope + (slope.square() + 8 * helped * spread).sqrt()) / 4
    z, correction = _margin(limit, confidence)
    return harmed - helped + correction + z * (2 * likeliest + spread).sqrt() <= limit * images


def images_needed(limit: float, confidence: float) -> float:
    """The fewest that show it, if none is harmed or helped.

    >>> images_needed(0.01, 0.9)
    253
    """
    if limit == 0:
        return math.inf
    z, correction = _margin(limit, confidence)
    half = z * math.sqrt(1 - limit) / 2
    return math.ceil((half + math.sqrt(half**2 + correction)) ** 2 / limit)


def _margin(limit: float, confidence: float) -> tuple[float, float]:
    """In deviations; and in images, for a count's being whole and, where that hurts, skewed."""
    z = NormalDist().inv_cdf(confidence)
    return z, 0.5 + max(0, (1 - z**2) * (1 - 2 * limit) / 4)


class Tally:
    """Counts within each part of the images, scaled to the part's effective sample size.

    Every image weighs the same, so shares are those of the images that will be served. But the
    images of a source may all go wrong together, so a part is worth only Kish's effective size:
    the number of its sources if they are equally large, and fewer if they are not.

    >>> Tally(torch.tensor([5, 5, 8, 8])).sizes.tolist(), Tally(torch.arange(4) // 3).sizes.tolist()
    ([2.0], [1.6])

    Args:
        sources: `(N,)`: a number for each image's source.
        parts: `(N,)`, from 0, or -1 for an image that is in none. By default all are in one.
        rows: those to count.

    Attributes:
        images, sizes: `(P,)`: each part's number of images, and its effective size.
    """

    def __init__(
        self, sources: Tensor, parts: Tensor | None = None, rows: slice = slice(None)
    ) -> None:
        parts = torch.zeros_like(sources) if parts is None else parts
        self._bins, self._length, self._rows = parts[rows] + 1, int(parts.max()) + 2, rows
        cells = sources * self._length + parts + 1
        _, cell, counts = cells.unique(return_inverse=True, return_counts=True)
        self.images = self.plain(torch.ones_like(sources))
        self._squares = self.plain(counts[cell]).clamp(min=1)
        self.sizes = self(torch.ones_like(sources))

    def __call__(self, amounts: Tensor) -> Tensor:
        """`(P,)`: each part's sum of these `(N,)` amounts, scaled to its effective size."""
        return self.plain(amounts) * self.images / self._squares

    def plain(self, amounts: Tensor) -> Tensor:
        """The same, unscaled."""
        return self._bins.bincount(amounts[self._rows].double(), self._length)[1:].double()


def effective_size(sources: Tensor) -> int:
    """The number of independent images that those of these `(N,)` sources are worth."""
    return int(Tally(sources).sizes)
