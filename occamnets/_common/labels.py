"""Read the labels that a user gives: class numbers, or probabilities for each class."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

IGNORED = -100  # as in nn.CrossEntropyLoss

_ROUNDING = 0.02  # of probabilities in bfloat16
_NOT_ONE_CLASS = (
    "occamnets gives each image one class, and does no multi-label classification or regression. "
    "Give class numbers, or rows of probabilities that sum to 1. To train with another loss all "
    "the same, pass OccamLoss(criterion=...)."
)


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


def read_labels(target: Any, logits: Tensor, ignore_index: int = IGNORED) -> Labels:
    """For a loss on these `(B, C)` logits. Nothing is read back from their device."""
    target = _as_tensor(target).to(logits.device)
    labels = _read(target, logits.shape[0], logits.shape[1], ignore_index)
    return Labels(labels.target.to(logits.dtype), labels.counted) if labels.soft else labels


def read_classes(target: Any, rows: int, num_classes: int | None) -> Tensor:
    """`(rows,)` on the host, with `IGNORED` for an image that has no label."""
    labels = _read(_as_tensor(target).cpu(), rows, num_classes, IGNORED)
    check_probabilities(labels)
    counted = labels.target.any(dim=1) if labels.soft else labels.counted
    # A new tensor: each one from a DataLoader's worker keeps a file open while it lives.
    return labels.classes.where(counted, IGNORED)


def check_probabilities(labels: Labels, wait: bool = True) -> None:
    """Refuse multi-hot and regression targets. Without `wait`, the device does so by itself."""
    if not labels.soft:
        return
    target = labels.target.detach()
    outside = ((target < -_ROUNDING) | (target > 1 + _ROUNDING)).any()
    multi_hot = ((target == 0) | (target == 1)).all() & (target.sum(dim=1) > 1).any()
    if (not wait or target.is_meta) and not target.is_mps:
        problem = "The labels are multi-hot, or lie outside 0 to 1."
        torch._assert_async(~(outside | multi_hot), f"{problem} {_NOT_ONE_CLASS}")
        return
    if outside:
        low, high = target.aminmax()
        raise ValueError(
            f"The labels run from {low:.3g} to {high:.3g}, so they are not probabilities. "
            f"{_NOT_ONE_CLASS}"
        )
    if multi_hot:
        raise ValueError(f"The labels are multi-hot: some mark several classes. {_NOT_ONE_CLASS}")
    sums = target.sum(dim=1)
    if len(odd := sums[((sums - 1).abs() > _ROUNDING) & (sums != 0)]):
        warnings.warn(f"A row of labels sums to {odd[0]:.3g}. {_NOT_ONE_CLASS}", stacklevel=2)


def _as_tensor(target: Any) -> Tensor:
    if isinstance(target, Tensor):
        return target
    try:
        return torch.as_tensor(target, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"Labels must be class numbers from 0, not names or other objects: {target!r:.40}."
        ) from error


def _read(target: Tensor, rows: int, num_classes: int | None, ignore_index: int) -> Labels:
    if target.shape == (rows, num_classes):
        target = target if target.is_floating_point() else target.float()
        return Labels(target, target.new_ones(rows, dtype=torch.bool))
    if target.shape != (rows,) or target.is_floating_point():
        or_soft = f", or probabilities of shape ({rows}, {num_classes})" if num_classes else ""
        raise ValueError(
            f"Expected {rows} class numbers, as integer classes of shape ({rows},){or_soft}. The "
            f"labels are {target.dtype} of shape {tuple(target.shape)}. occamnets classifies, and "
            "does no regression."
        )
    target = target.long()
    counted = target != ignore_index
    classes = target.where(counted, 0)
    _check_range(classes, num_classes)
    return Labels(classes, counted)


def _check_range(classes: Tensor, num_classes: int | None) -> None:
    outside = classes < 0 if num_classes is None else (classes < 0) | (classes >= num_classes)
    remedy = "Number the labels as the model's classes are: from 0, and below num_classes."
    if not classes.is_mps and (not classes.is_cpu or torch.compiler.is_compiling()):
        # Reading the answer here would stall the device at every step. MPS lacks this in 2.11.
        torch._assert_async(~outside.any(), f"A label is out of range. {remedy}")
    elif outside.any():
        problem = f"The label {int(classes[outside][0])} is out of range"
        if num_classes is not None:
            problem += f": the model has {num_classes} classes, from 0 to {num_classes - 1}"
        raise ValueError(f"{problem}. {remedy}")
