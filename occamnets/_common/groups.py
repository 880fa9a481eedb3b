"""Read the groups that a user gives, and number them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Column = Sequence[Any] | Tensor


class Groups(NamedTuple):
    """Each training image's group, and whether it is one of those that go against the bias."""

    numbers: Tensor  # (N,), from 0
    minority: Tensor  # (N,) bool

    @property
    def counts(self) -> Tensor:
        return torch.bincount(self.numbers)

    @classmethod
    def of_two(cls, minority: Tensor) -> Groups:
        return cls(minority.long(), minority)

    def describe(self) -> dict[str, int]:
        return {"count": len(self.counts), "minority_images": int(self.minority.sum())}


def group_names(groups: Column, name: str = "groups") -> list[str | None]:
    """`None` where a group is unknown, which pandas writes as NaN."""
    values = groups.tolist() if hasattr(groups, "tolist") else groups
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise TypeError(f"{name} is a list with each image's {name[:-1]}, not {groups!r:.40}.")
    values = [value.item() if isinstance(value, Tensor) else value for value in values]
    return [None if value is None or value != value else str(value) for value in values]


def check_one_each(column: Sequence[Any] | None, name: str, images: int) -> None:
    if column is not None and len(column) != images:
        raise ValueError(
            f"{name} has {len(column):,} entries. Give one for each of the {images:,} images, in "
            "their order."
        )


def numbered(keys: Sequence[Hashable | None]) -> tuple[Tensor, list[Any]]:
    """A number for each key, or -1 for `None`, and the key of each number, the commonest first."""
    known = [key for key, _ in Counter(keys).most_common() if key is not None]
    numbers = {key: number for number, key in enumerate(known)}
    return torch.tensor([numbers.get(key, -1) for key in keys], device="cpu"), known
