"""Read a table of numbers that a user has computed."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def read_rows(array: Any, name: str, width: int | None = None) -> Tensor:
    """`(N, width)` in float32 on the CPU, from a tensor, an array, a data frame or lists."""
    try:
        rows = array if isinstance(array, Tensor) else torch.from_numpy(np.array(array, np.float32))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers, in a row for each image: {error}") from None
    if rows.ndim != 2 or rows.numel() == 0:
        raise ValueError(f"{name} must have the shape (images, width), not {tuple(rows.shape)}.")
    if width not in (None, rows.shape[1]):
        raise ValueError(f"{name} must be {width} wide, as in training, not {rows.shape[1]}.")
    return rows.detach().to("cpu", torch.float32)


def read_evidence(shallow: Any, width: int | None = None) -> Tensor:
    """As rows: features or probabilities, or `(N,)` predicted classes."""
    if np.ndim(shallow) != 1:
        return read_rows(shallow, "shallow", width)
    classes = read_rows([shallow.tolist() if hasattr(shallow, "tolist") else shallow], "shallow")[0]
    if not classes.equal(classes.long().clamp(0, (width or len(classes)) - 1).float()):
        raise ValueError(
            "shallow must hold a class number for each image, or else a row of features for each."
        )
    return F.one_hot(classes.long(), width or -1).float()
