"""The images that pick crops and int8 ranges: the first in `observe`'s order."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.batches import cloned, images_and_labels
from occamnets.tune.controller import SAMPLE_SIZE
from occamnets.tune.observations import NO_IMAGES, checksums


class Sample(NamedTuple):
    images: Tensor  # on the CPU
    labels: list[tuple[Any, int]]  # of every batch that has them, with its number of rows
    distinct: int  # of all the images
    first_rows: int  # in the first batch


def draw_sample(batches: Iterable[Any]) -> Sample:
    """Reads every batch, since a loader that is not shuffled starts with one class."""
    kept: dict[int, Tensor] = {}
    all_labels, keys, first = [], set(), None
    for images, labels in map(images_and_labels, batches):
        if len(images) == 0:
            continue
        first = first or images.shape
        if images.shape[1:] != first[1:]:
            raise ValueError(
                f"The images must all have one shape, and there are both {tuple(first[1:])} and "
                f"{tuple(images.shape[1:])}. Resize them to the size that you serve."
            )
        if labels is not None:
            all_labels.append((cloned(labels), len(images)))
        keys.update(new := checksums(images))
        kept |= {k: i.detach().to("cpu", copy=True) for k, i in zip(new, images, strict=True)}
        kept = {key: kept[key] for key in sorted(kept)[:SAMPLE_SIZE]}
    if first is None:
        raise ValueError(NO_IMAGES)
    if len(keys) < 2:
        raise ValueError("speed_up needs different images, and a few hundred to gain anything.")
    return Sample(torch.stack(list(kept.values())), all_labels, len(keys), first[0])
