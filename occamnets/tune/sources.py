"""Which images share a source, such as a video or a patient, and so are not independent."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from occamnets._common.inputs import (
    Column,
    check_in_order,
    check_one_each,
    group_names,
    images_and_labels,
    repeatable,
)
from occamnets.risk.duplicates import MANY, Links, Thumbnails, first_of_family, near_copies
from occamnets.risk.observations import Observations
from occamnets.tune.observations import NO_IMAGES, checksums


class Sources:
    """Joins the images that are near copies, and those that the user gave one name in `names`.

    An image is known by its checksum. The attributes are set once `reading` has ended.

    Attributes:
        numbers: each different image's source. They are numbered from 0 in a random order, which
            is the same however the batches are shuffled, and the images are listed in that order.
        thumbnails: of those images, by checksum.
        images: the number that were read, with any exact copies.
    """

    numbers: dict[int, int]
    thumbnails: Thumbnails
    images: int

    def __init__(self, names: Column | None, batches: Iterable[Any]) -> None:
        self._names = None if names is None else group_names(names, "sources")
        if names is not None:
            check_in_order(batches, "sources")

    def reading(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields the batches, and notes their images on the way."""
        keys, small = [], []
        for batch in batches:
            images, labels = images_and_labels(batch)
            if len(images):
                keys += checksums(images)
                small.append(Thumbnails.of(images, labels))
            yield batch
        if not keys:
            raise ValueError(NO_IMAGES)
        self.images = len(keys)
        check_one_each(self._names, "sources", len(keys))
        positions = dict(sorted({key: position for position, key in enumerate(keys)}.items()))
        rows = list(positions.values())
        self.thumbnails = Thumbnails._make(each[rows] for each in Thumbnails.joined(small))
        originals = near_copies(self.thumbnails).first
        if self._names is not None:
            row_of = {key: row for row, key in enumerate(positions)}
            originals = _with_names(originals, [row_of[key] for key in keys], self._names)
        families = defaultdict(list)
        for key, original in zip(positions, originals.tolist(), strict=True):
            families[original].append(key)
        # By a sum, since the least checksum would put large families first.
        ordered = sorted(families.values(), key=lambda family: sum(family) % 2**32)
        self.numbers = {key: number for number, family in enumerate(ordered) for key in family}

    @property
    def of_images(self) -> Tensor:
        """`(N,)`, ascending: the values of `numbers`."""
        return torch.tensor(list(self.numbers.values()), device="cpu")

    def assign(self, seen: Observations, without: Collection[int] = ()) -> Observations:
        """What `observe` saw, by source, less the sources of the checksums in `without`."""
        left_out = {self.numbers.get(key) for key in without} | {None}
        found = map(self.numbers.get, seen.source_numbers.tolist())
        numbers = torch.tensor([-1 if each in left_out else each for each in found], device="cpu")
        return seen.by_source(numbers)


def drawn_once(batches: Iterable[Any]) -> Iterable[Any]:
    """With no sample drawn twice, which random transforms would make into two images."""
    if type(batches) is not DataLoader:  # a subclass may do more than a new loader would
        return batches
    return repeatable(batches)


def _with_names(originals: Tensor, rows: list[int], names: list[str | None]) -> Tensor:
    """Also joins the `rows` that share a name."""
    named = [(row, name) for row, name in zip(rows, names, strict=True) if name is not None]
    # Images that look alike and come from many named sources only share a backdrop.
    names_in = Counter(family for family, _ in {(int(originals[r]), name) for r, name in named})
    backdrops = originals.new_tensor([family for family in names_in if names_in[family] > MANY])
    own = torch.arange(len(originals), device="cpu")
    links = own.where(torch.isin(originals, backdrops), originals).tolist()
    first_named: dict[str, int] = {}
    pairs = [*enumerate(links), *((r, first_named.setdefault(name, r)) for r, name in named)]
    row, other = own.new_tensor(pairs).T
    return first_of_family(Links(row, other, torch.zeros_like(row)), lambda *_: True)
