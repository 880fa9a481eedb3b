"""The images that `speed_up` fits and teaches on, which are left out of the test."""

from __future__ import annotations

import math
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.display import with_progress
from occamnets._common.inputs import cloned, images_and_labels
from occamnets.risk.bounds import effective_size
from occamnets.risk.control import SAMPLE_SIZE, RiskTarget
from occamnets.risk.duplicates import Thumbnails, near_copies
from occamnets.tune.observations import NO_IMAGES, checksums
from occamnets.tune.sources import Sources

_KEPT_SHARE = 0.7  # of the sources, where the others teach
_FEWEST_TO_TEACH = 32
_BYTES_IN_MEMORY = 2**30
# If many images to teach on are copies at this distance or more, others are too far to be found.
# Many is this share of the smaller set, beyond the share of strangers that look so by chance.
_FAINT, _MOST_FAINT, _BY_CHANCE = 0.28, 0.02, 0.005


class Sample(NamedTuple):
    images: Tensor  # on the CPU
    labels: list[tuple[Any, int]]  # of every batch that has them, with its number of rows
    keys: set[int]  # the checksums of all the images that were read
    first_rows: int  # in the first batch


class _Recording:
    """One pass over some batches, to loop over again. A long one goes to a temporary file."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._file, self._length = SpooledTemporaryFile(_BYTES_IN_MEMORY), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for batch in batches:
            pickle.dump(cloned(images_and_labels(batch)), self._file)
            self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._length))


def read_sample(
    batches: Iterable[Any], sources: Sources, progress: bool
) -> tuple[Iterable[Any], Sample]:
    """Batches that give the same images at every pass, and an image of each of the first sources.

    An iterator is recorded. So is a loader whose second pass differs from its first, as with
    random transforms: its images could not be recognised from one pass to the next.
    """
    if isinstance(batches, Iterator):
        batches = _Recording(batches)
    draw_sample(sources.reading(with_progress(batches, "Reading", show=progress)), size=0)
    key_of_source = {number: key for key, number in sources.numbers.items()}
    one_each = {key: number for number, key in key_of_source.items()}
    sample = draw_sample(with_progress(batches, "Sampling", show=progress), place=one_each.get)
    if sample.keys != sources.numbers.keys():
        return read_sample(iter(batches), sources, progress)
    if len(sample.keys) < 2:
        raise ValueError("speed_up needs different images, and a few hundred to gain anything.")
    return batches, sample


def draw_sample(
    batches: Iterable[Any], size: int = SAMPLE_SIZE, place: Callable[[int], int | None] = int
) -> Sample:
    """The first different images, by the `place` of their checksums. None leaves an image out.

    It reads every batch, since a loader that is not shuffled starts with one class.
    """
    kept: dict[tuple[int, int], Tensor] = {}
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
            if (position := place(key)) is not None:
                kept[position, key] = image.to("cpu", copy=True)
        kept = {key: kept[key] for key in sorted(kept)[:size]}
    if first is None:
        raise ValueError(NO_IMAGES)
    drawn = torch.stack(list(kept.values())) if kept else torch.empty(0, *first[1:])
    return Sample(drawn, all_labels, keys, first[0])


def teaching_images(
    sample: Sample,
    batches: Iterable[Any],
    teach_on: Iterable[Any] | None,
    sources: Sources,
    promise: RiskTarget,
) -> Tensor:
    """Those of `teach_on` that have no copy in `batches` or, without it, the last sources'."""
    most = max(_FEWEST_TO_TEACH, _BYTES_IN_MEMORY // sample.images[0].nbytes)
    if teach_on is None:
        count, size = len(sources.of_images.unique()), effective_size(sources.of_images)
        kept = math.ceil(
            max(_KEPT_SHARE * size, SAMPLE_SIZE + promise.images_to_test) * count / size
        )
        spare = {key: number for key, number in sources.numbers.items() if number >= kept}
        images = draw_sample(batches, most, spare.get).images
    else:
        # The sample comes first, so that `draw_sample` holds the others to its shape.
        given = chain([sample.images], teach_on)
        images = draw_sample(given, most, lambda key: None if key in sample.keys else key).images
        images = images[~_are_copies(images, sources.thumbnails)] if len(images) else images
    if len(images) < _FEWEST_TO_TEACH:
        raise ValueError(
            f"Teaching needs at least {_FEWEST_TO_TEACH} images beside those that test the "
            f"promise and their near copies, and has {len(images)}. Give others to teach on, such "
            "as those that the model was trained on."
        )
    if not all(image.isfinite().all() for image in images):
        raise ValueError("An image to teach on has a NaN or infinite pixel. Leave it out.")
    return images


def _are_copies(images: Tensor, others: Thumbnails) -> Tensor:
    """For each image, whether it is a near copy of one of the others."""
    copies = near_copies(Thumbnails.joined([others, *map(Thumbnails.of, images.split(64))]))
    tested = len(others.detail)
    is_copy = copies.first[tested:] < tested
    faint = int((is_copy & (copies.distance[tested:] > _FAINT)).sum())
    if faint > 1 + _MOST_FAINT * min(len(images), tested) + _BY_CHANCE * len(images):
        raise ValueError(
            "teach_on holds altered views of the images that test the promise, and not all such "
            "views can be recognised. Teach on other photos, or leave out teach_on."
        )
    return is_copy
