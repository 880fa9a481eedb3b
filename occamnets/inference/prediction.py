"""What routed inference returns."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Prediction(NamedTuple):
    """One answer for each image, in input order."""

    logits: Tensor
    """`(B, C)`."""
    exit: Tensor
    """`(B,)`, the exit that each row took, from 1 to E - 1. Of a cascade, the step, from 0."""
    gate_probability: Tensor
    """`(B,)` float32, from that exit's gate. Of a cascade, that step's confidence."""
