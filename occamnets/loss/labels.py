"""Hard and soft targets behind one interface."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Labels(NamedTuple):
    target: Tensor  # `(B,)` classes, with 0 for ignored rows, or `(B, C)` probabilities
    counted: Tensor  # `(B,)`, False for ignored rows

    @property
    def soft(self) -> bool:
        return self.target.ndim == 2

    @property
    def classes(self) -> Tensor:
        return self.target.argmax(dim=1) if self.soft else self.target

    def score(self, per_class: Tensor) -> Tensor:
        """The label's entry of `(B, C, ...)`; for soft targets, the target-weighted mean."""
        trailing = (None,) * (per_class.ndim - 2)
        if self.soft:
            weights = self.target / self.target.sum(dim=1, keepdim=True).clamp(min=1e-12)
            return (per_class * weights[(..., *trailing)]).sum(dim=1)
        return per_class.take_along_dim(self.target[(..., None, *trailing)], dim=1)[:, 0]

    def only_counted(self, per_row: Tensor, fill: float = 0.0) -> Tensor:
        return per_row.where(self.counted[(..., *(None,) * (per_row.ndim - 1))], fill)

    def mean(self, per_row: Tensor) -> Tensor:
        """Over counted rows, and summed over any other axis; 0 if there are none."""
        return self.only_counted(per_row).sum() / self.counted.sum().clamp(min=1)


def read_labels(target: Tensor, logits: Tensor, ignore_index: int) -> Labels:
    rows, num_classes = logits.shape
    if not isinstance(target, Tensor):
        raise TypeError(f"The target must be a tensor, not {type(target).__name__}.")
    soft = target.is_floating_point()
    if target.shape != ((rows, num_classes) if soft else (rows,)):
        raise ValueError(
            f"The target must be integer classes of shape ({rows},) or probabilities of shape "
            f"({rows}, {num_classes}), not {target.dtype} of shape {tuple(target.shape)}."
        )
    if soft:
        return Labels(target.to(logits.dtype), target.new_ones(rows, dtype=torch.bool))
    target = target.long()
    counted = target != ignore_index
    classes = target.where(counted, 0)
    _check_range(classes, num_classes)
    return Labels(classes, counted)


def _check_range(classes: Tensor, num_classes: int) -> None:
    outside = (classes < 0) | (classes >= num_classes)
    remedy = "Number the classes from 0, or pass the right num_classes= to wrap."
    if classes.device.type != "cpu" or torch.compiler.is_compiling():
        # Reading the answer here would stall the device at every step.
        torch._assert_async(~outside.any(), f"A label is out of range. {remedy}")
    elif outside.any():
        raise ValueError(
            f"The label {int(classes[outside][0])} is out of range: the model has {num_classes} "
            f"classes, 0 to {num_classes - 1}. {remedy}"
        )
