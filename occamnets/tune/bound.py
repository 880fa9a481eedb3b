"""Whether a sample of images shows that a loss is within a limit."""

from __future__ import annotations

import math
from statistics import NormalDist

from torch import Tensor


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
