"""The images that set something, and so test nothing: those that fit, and those that teach."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.batches import cloned, images_and_labels
from occamnets.tune.controller import SAMPLE_SIZE
from occamnets.tune.observations import NO_IMAGES, checksums
from occamnets.tune.promise import Promise

_KEPT_SHARE = 0.7  # of the batches, where the others teach
_FEWEST_TO_TEACH = 32
_TEACHING_BYTES = 2**30


class Sample(NamedTuple):
    images: Tensor  # on the CPU
    labels: list[tuple[Any, int]]  # of every batch that has them, with its number of rows
    keys: list[int]  # the checksums of all the different images, ascending
    first_rows: int  # in the first batch


def draw_sample(
    batches: Iterable[Any], size: int = SAMPLE_SIZE, without: Container[int] = ()
) -> Sample:
    """The first images in `observe`'s order, but for those whose checksums are in `without`.

    It reads every batch, since a loader that is not shuffled starts with one class.
    """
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
        for key, image in zip(new, images.detach(), strict=True):
            if key not in without:
                kept[key] = image.to("cpu", copy=True)
        kept = {key: kept[key] for key in sorted(kept)[:size]}
    if first is None:
        raise ValueError(NO_IMAGES)
    if len(keys) < 2:
        raise ValueError("speed_up needs different images, and a few hundred to gain anything.")
    drawn = torch.stack(list(kept.values())) if kept else torch.empty(0, *first[1:])
    return Sample(drawn, all_labels, sorted(keys), first[0])


def teaching_images(
    sample: Sample, batches: Iterable[Any], teach_on: Iterable[Any] | None, promise: Promise
) -> Tensor:
    """Those of `teach_on` that are not in `batches` or, without it, the last of `batches`."""
    kept = len(sample.keys)
    if teach_on is None:
        kept = math.ceil(min(kept, max(_KEPT_SHARE * kept, SAMPLE_SIZE + promise.images_to_test)))
    most = max(_FEWEST_TO_TEACH, _TEACHING_BYTES // sample.images[0].nbytes)
    # The sample comes first, so that `draw_sample` holds the others to its shape.
    source = chain([sample.images], batches if teach_on is None else teach_on)
    images = draw_sample(source, most, without=set(sample.keys[:kept])).images
    if len(images) < _FEWEST_TO_TEACH:
        raise ValueError(
            f"Teaching needs at least {_FEWEST_TO_TEACH} images beside those that test the "
            f"promise, and has {len(images)}. Give others to teach on, such as those that the "
            "model was trained on."
        )
    if not all(image.isfinite().all() for image in images):
        raise ValueError("An image to teach on has a NaN or infinite pixel. Leave it out.")
    return images
