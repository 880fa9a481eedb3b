"""Keep a model's thresholds right in a copy that averages its buffers, as an EMA does.

A shut exit has the threshold 2, so the plain average of an exit that is sometimes shut lets no
image leave. Each threshold therefore has a history of three numbers that do average well: whether
the exit is open, its threshold if so, and its threshold as it was written. The last tells an
average from a threshold that somebody has set since.
"""

from __future__ import annotations

import torch
from torch import Tensor

from occamnets.model.routing import NEVER


def history_of(thresholds: Tensor) -> Tensor:
    is_open = thresholds <= 1
    return torch.stack([is_open.float(), thresholds * is_open, thresholds])


def correct_average(thresholds: Tensor, history: Tensor) -> None:
    """Open each exit that was open most of the time, at its mean threshold while it was."""
    open_share, total, written = history.data
    is_averaged = (open_share > 0) & (open_share < 1) & ((thresholds - written).abs() < 1e-4)
    if is_averaged.any():
        corrected = (total / open_share).where(open_share > 0.5, NEVER)
        for each in (thresholds.data, written):
            each.copy_(corrected.where(is_averaged, each))
