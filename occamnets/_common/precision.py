"""Compute in float32 what 16 bits would round away or overflow."""

from __future__ import annotations

import torch
from torch import Tensor


def full_precision(tensor: Tensor) -> Tensor:
    """In at least float32. One in float64 stays so."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
