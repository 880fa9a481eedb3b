"""Divide the images by their content, so that neither order nor shuffling changes anything.

The images with the lowest checksums are the sample, which picks crops and int8 ranges. Those with
the highest are held out. Copies of an image are never on both sides.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.batches import cloned, images_and_labels
from occamnets.inference.search.observations import NO_IMAGES

HELD_OUT_SHARE = 0.2
_SAMPLE_SIZE = 64


class Sample(NamedTuple):
    images: Tensor  # on the CPU
    labels: list[tuple[Any, int]]  # of every batch that has them, with its number of rows
    total: int  # of all the images
    first_rows: int  # in the first batch


def draw_sample(batches: Iterable[Any]) -> Sample:
    """Reads every batch, since a loader that is not shuffled starts with one class."""
    kept: dict[int, Tensor] = {}
    all_labels, keys, first = [], [], None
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
        keys += (new := checksums(images))
        kept |= {k: i.detach().to("cpu", copy=True) for k, i in zip(new, images, strict=True)}
        kept = {key: kept[key] for key in sorted(kept)[:_SAMPLE_SIZE]}
    if first is None:
        raise ValueError(NO_IMAGES)
    held_out = {key for key, held in zip(keys, is_held_out(keys), strict=True) if held}
    images = torch.stack([image for key, image in kept.items() if key not in held_out])
    return Sample(images, all_labels, len(keys), first[0])


def noting_checksums(batches: Iterable[Any], keys: list[int]) -> Iterator[Any]:
    """The batches, while each image's checksum is added to `keys`."""
    for batch in batches:
        keys += checksums(images_and_labels(batch)[0])
        yield batch


def checksums(images: Tensor) -> list[int]:
    pixels = images.detach().cpu().contiguous().view(torch.uint8).numpy()
    return [zlib.crc32(image.data) for image in pixels]


def is_held_out(keys: list[int]) -> Tensor:
    distinct = sorted(set(keys))
    if len(distinct) < 2:
        raise ValueError("speed_up needs different images, and a few hundred to gain anything.")
    first = distinct[-max(1, int(HELD_OUT_SHARE * len(distinct)))]
    return torch.tensor(keys, device="cpu") >= first
