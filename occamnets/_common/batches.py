"""Read the batches that a user gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler


def check_images(images: Tensor, uint8: bool = False) -> None:
    """They must be in floating point or, where the caller can prepare those, `uint8`."""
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
    """The images of a call, which may name them as Hugging Face's models do."""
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
    """Whether they hold every sample in order, as far as can be told."""
    sampler = getattr(getattr(batches, "batch_sampler", None), "sampler", None)
    is_stream = isinstance(getattr(batches, "dataset", None), IterableDataset)
    return (
        (is_stream or isinstance(sampler, SequentialSampler | None))
        and not getattr(batches, "drop_last", False)
        and getattr(batches, "in_order", True)
    )


def repeatable(batches: Iterable[Any]) -> Iterable[Any]:
    """With a DataLoader's sampler drawn once for all passes, and no sample drawn twice."""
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
    """From images alone, or from a sequence that starts with them, as a DataLoader gives."""
    if isinstance(batch, Mapping) and "pixel_values" in batch:  # Hugging Face's collators
        batch = batch["pixel_values"], batch.get("labels", batch.get("label"))
    parts = batch if isinstance(batch, tuple | list) and batch else [batch]
    check_images(parts[0], uint8)
    return parts[0], parts[1] if len(parts) > 1 else None


def cloned(batch: Any) -> Any:
    """To keep: a source may reuse its buffer, and a worker's tensor holds a file open."""
    return tree_map_only(Tensor, Tensor.clone, batch)
