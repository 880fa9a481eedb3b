"""95% confidence intervals for shares of images."""

from __future__ import annotations

import math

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
