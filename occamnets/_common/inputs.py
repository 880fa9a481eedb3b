"""Read and check what users pass in: batches of images, labels, groups and arrays."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from occamnets._common.answers import class_count, full_precision

Column = Sequence[Any] | Tensor

IGNORED = -100  # as in nn.CrossEntropyLoss

_ROUNDING = 0.02  # of probabilities in bfloat16
ONE_CLASS = (
    "occamnets gives each image one class, and does no multi-label classification or regression."
)
_REMEDY = f"{ONE_CLASS} Give class numbers, or rows of probabilities that sum to 1."


def check_images(images: Tensor, uint8: bool = False) -> None:
    """Raise unless this is a batch of floating-point images or, if allowed, `uint8` ones."""
    if not isinstance(images, Tensor):
        raise TypeError(f"Expected a tensor of images, not {type(images).__name__}.")
    if images.ndim != 4:
        raise ValueError(
            f"Expected a batch of shape (B, C, H, W), not {tuple(images.shape)}. "
            "For one image, pass image[None]."
        )
    if not (images.is_floating_point() or (uint8 and images.dtype == torch.uint8)):
        raise TypeError(
            f"Expected floating-point images, not {images.dtype}. "
            "Scale and normalise them as in training."
        )


def given_images(images: Tensor | None, pixel_values: Tensor | None) -> Tensor:
    """Return the images of a call, which may use Hugging Face's name for them."""
    if images is not None and pixel_values is None:
        return images
    if pixel_values is not None and images is None:
        return pixel_values
    raise TypeError("Give the images once: as the first argument, or as pixel_values=.")


def check_batches(batches: object) -> None:
    if not isinstance(batches, Iterable) or (isinstance(batches, Tensor) and batches.ndim != 5):
        raise TypeError(
            f"Expected batches to loop over, such as a DataLoader, not one "
            f"{type(batches).__name__}. For a tensor of images, pass images.split(64)."
        )
    if isinstance(batches, tuple | list) and [getattr(x, "ndim", 0) for x in batches] == [4, 1]:
        raise TypeError("Expected batches to loop over, not one batch. Pass [(images, labels)].")


def is_in_order(batches: object) -> bool:
    """Whether the batches hold every sample in order, as far as can be told."""
    sampler = getattr(getattr(batches, "batch_sampler", None), "sampler", None)
    is_stream = isinstance(getattr(batches, "dataset", None), IterableDataset)
    return (
        (is_stream or isinstance(sampler, SequentialSampler | None))
        and not getattr(batches, "drop_last", False)
        and getattr(batches, "in_order", True)
    )


def repeatable(batches: Iterable[Any]) -> Iterable[Any]:
    """Fix a shuffling DataLoader's order, so that it always gives the same distinct samples."""
    if not isinstance(batches, DataLoader) or batches.batch_sampler is None:
        return batches
    if is_in_order(batches) or isinstance(batches.dataset, IterableDataset):
        return batches
    drawn = [list(each) for each in batches.batch_sampler]
    distinct, size = list(dict.fromkeys(chain(*drawn))), max(map(len, drawn), default=1)
    shared = ("num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
    options = {name: getattr(batches, name) for name in shared}
    return DataLoader(batches.dataset, size, sampler=distinct, **options)


def check_in_order(batches: object, name: str = "groups") -> None:
    if not is_in_order(batches):
        raise ValueError(
            f"{name.capitalize()} go by the order of the batches, so those must hold every sample "
            "in order. Use a DataLoader with no shuffle, sampler or drop_last."
        )


def images_and_labels(batch: Any, uint8: bool = False) -> tuple[Tensor, Any]:
    """Split a batch into its images and its labels, which are None if it has none."""
    if isinstance(batch, Mapping) and "pixel_values" in batch:  # Hugging Face's collators
        batch = batch["pixel_values"], batch.get("labels", batch.get("label"))
    parts = batch if isinstance(batch, tuple | list) and batch else [batch]
    check_images(parts[0], uint8)
    return parts[0], parts[1] if len(parts) > 1 else None


def cloned(batch: Any) -> Any:
    """Copy a batch to keep: a loader may reuse its buffer, and a worker's tensor holds a file."""
    return tree_map_only(Tensor, Tensor.clone, batch)


class Groups(NamedTuple):
    """Each training image's group, and whether it is one of those that go against the bias."""

    numbers: Tensor  # (N,), from 0
    minority: Tensor  # (N,) bool

    @property
    def counts(self) -> Tensor:
        return torch.bincount(self.numbers)

    @classmethod
    def of_two(cls, minority: Tensor) -> "Groups":
        return cls(minority.long(), minority)

    def describe(self) -> dict[str, int]:
        return {"count": len(self.counts), "minority_images": int(self.minority.sum())}


def group_names(groups: Column, name: str = "groups") -> list[str | None]:
    """Read a column as strings, with None for a missing value or a NaN."""
    values = groups.tolist() if hasattr(groups, "tolist") else groups
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise TypeError(f"{name} is a list with each image's {name[:-1]}, not {groups!r:.40}.")
    values = [value.item() if isinstance(value, Tensor) else value for value in values]
    return [None if value is None or value != value else str(value) for value in values]


def check_one_each(column: Column | None, name: str, images: int) -> None:
    if column is not None and len(column) != images:
        raise ValueError(
            f"{name} has {len(column):,} entries. Give one for each of the {images:,} images, in "
            "their order."
        )


def numbered(keys: Sequence[Hashable | None]) -> tuple[Tensor, list[Any]]:
    """Number the keys, the commonest first and None as -1. Also return each number's key."""
    known = [key for key, _ in Counter(keys).most_common() if key is not None]
    numbers = {key: number for number, key in enumerate(known)}
    return torch.tensor([numbers.get(key, -1) for key in keys], device="cpu"), known


def read_rows(array: Any, name: str, width: int | None = None) -> Tensor:
    """Read a tensor, an array, a data frame or lists as `(N, width)` float32 on the CPU."""
    try:
        rows = array if isinstance(array, Tensor) else torch.from_numpy(np.array(array, np.float32))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers, in a row for each image: {error}") from None
    if rows.ndim != 2 or rows.numel() == 0:
        raise ValueError(f"{name} must have the shape (images, width), not {tuple(rows.shape)}.")
    if width not in (None, rows.shape[1]):
        raise ValueError(f"{name} must be {width} wide, as in training, not {rows.shape[1]}.")
    return rows.detach().to("cpu", torch.float32)


def read_shallow(shallow: Any, width: int | None = None) -> Tensor:
    """Read a shallow model's features or probabilities as rows, or its classes as one-hot rows."""
    if np.ndim(shallow) != 1:
        return read_rows(shallow, "shallow", width)
    classes = read_rows([shallow.tolist() if hasattr(shallow, "tolist") else shallow], "shallow")[0]
    if not classes.equal(classes.long().clamp(0, (width or len(classes)) - 1).float()):
        raise ValueError(
            "shallow must hold a class number for each image, or else a row of features for each."
        )
    return F.one_hot(classes.long(), width or -1).float()


class Labels(NamedTuple):
    """The checked labels of a batch, hard or soft."""

    target: Tensor  # `(B,)` classes, with 0 for ignored rows, or `(B, C)` probabilities
    counted: Tensor  # `(B,)`, False for ignored rows

    @property
    def soft(self) -> bool:
        return self.target.ndim == 2

    @property
    def classes(self) -> Tensor:
        return self.target.argmax(dim=1) if self.soft else self.target

    def score(self, per_class: Tensor) -> Tensor:
        """Pick the label's entry of `(B, C, ...)`, or for soft targets the weighted mean."""
        trailing = (None,) * (per_class.ndim - 2)
        if self.soft:
            weights = self.target / self.target.sum(dim=1, keepdim=True).clamp(min=1e-12)
            return (per_class * weights[(..., *trailing)]).sum(dim=1)
        return per_class.take_along_dim(self.target[(..., None, *trailing)], dim=1)[:, 0]

    def only_counted(self, per_row: Tensor, fill: float = 0.0) -> Tensor:
        return per_row.where(self.counted[(..., *(None,) * (per_row.ndim - 1))], fill)

    def mean(self, per_row: Tensor) -> Tensor:
        """Average over the counted rows, and sum over any other axis. No rows give 0."""
        return self.only_counted(per_row).sum() / self.counted.sum().clamp(min=1)


def read_labels(target: Any, logits: Tensor, ignore_index: int = IGNORED) -> Labels:
    """Check the labels for a loss on these `(B, C)` logits, without waiting for their device."""
    labels = _read(target, logits.device, logits.shape[0], logits.shape[1], ignore_index)
    return Labels(labels.target.to(logits.dtype), labels.counted) if labels.soft else labels


def read_classes(target: Any, rows: int, num_logits: int | None) -> Tensor:
    """Read labels as `(rows,)` classes on the CPU, with `IGNORED` for an image that has none."""
    labels = _read(target, "cpu", rows, num_logits, IGNORED)
    check_probabilities(labels)
    if num_logits == 1 and labels.target.frac().any():
        raise ValueError(f"With one logit, each label must be 0 or 1. {ONE_CLASS}")
    counted = labels.counted & labels.target.any(dim=1) if labels.soft else labels.counted
    # A new tensor: each one from a DataLoader's worker keeps a file open while it lives.
    return labels.classes.where(counted, IGNORED)


def check_probabilities(labels: Labels, wait: bool = True) -> None:
    """Refuse multi-hot and regression targets. Without `wait`, by an assertion on the device."""
    if not labels.soft:
        return
    target = labels.target.detach()
    outside = (target < -_ROUNDING) | (target > 1 + _ROUNDING)
    multi_hot = ((target == 0) | (target == 1)).all() & (target.sum(dim=1) > 1).any()
    if (not wait or target.is_meta) and not target.is_mps:
        problem = "The labels are multi-hot, or lie outside 0 to 1."
        torch._assert_async(~(outside.any() | multi_hot), f"{problem} {_REMEDY}")
        return
    if len(odd := target[outside]):
        raise ValueError(f"Labels such as {odd[-1]:.3g} are not probabilities. {_REMEDY}")
    if multi_hot:
        raise ValueError(f"The labels are multi-hot: some mark several classes. {_REMEDY}")
    sums = target.sum(dim=1)
    if len(odd := sums[((sums - 1).abs() > _ROUNDING) & (sums != 0)]):
        warnings.warn(f"A row of labels sums to {odd[0]:.3g}. {_REMEDY}", stacklevel=2)


def _read(target: Any, device: Any, rows: int, num_logits: int | None, ignored: int) -> Labels:
    try:
        target = target if isinstance(target, Tensor) else torch.as_tensor(target, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"Labels must be class numbers from 0, not names or other objects: {target!r:.40}."
        ) from error
    target = target.to(device)
    if num_logits == 1 and target.numel() == rows:  # each label is the probability of yes
        yes = full_precision(target).reshape(rows)
        yes = yes.where(counted := yes != ignored, 0)
        return Labels(torch.stack([1 - yes, yes], dim=1), counted)
    num_classes = num_logits and class_count(num_logits)
    if target.shape == (rows, num_classes):
        target = target if target.is_floating_point() else target.float()
        return Labels(target, target.new_ones(rows, dtype=torch.bool))
    if target.shape != (rows,) or target.is_floating_point():
        or_soft = f", or probabilities of shape ({rows}, {num_logits})" if num_logits else ""
        raise ValueError(
            f"Expected {rows} class numbers, as integer classes of shape ({rows},){or_soft}. The "
            f"labels are {target.dtype} of shape {tuple(target.shape)}. {ONE_CLASS}"
        )
    target = target.long()
    counted = target != ignored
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
