"""Read a table of numbers that a user has computed."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor


def read_rows(array: Any, name: str) -> Tensor:
    """`(N, width)` in float32 on the CPU, from a tensor, an array, a data frame or lists."""
    try:
        rows = array if isinstance(array, Tensor) else torch.from_numpy(np.array(array, np.float32))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers, in a row for each image: {error}") from None
    if rows.ndim != 2 or rows.numel() == 0:
        raise ValueError(f"{name} must have the shape (images, width), not {tuple(rows.shape)}.")
    return rows.detach().to("cpu", torch.float32)
