"""Progress bars, on standard error."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from tqdm import tqdm

T = TypeVar("T")

_SLOW = 2.0  # seconds


def with_progress(
    items: Iterable[T],
    title: str,
    show: bool = True,
    total: int | None = None,
    if_slow: bool = False,
) -> Iterable[T]:
    seconds_between = 0.1 if sys.stderr.isatty() else 10  # a log file keeps every update
    return tqdm(
        items,
        title,
        total,
        disable=not show,
        leave=False,
        mininterval=seconds_between,
        delay=_SLOW * if_slow,
    )


@dataclass(frozen=True)
class WithProgress(Generic[T]):
    """For items that are read several times: each pass has a bar of its own."""

    items: Iterable[T]
    title: str

    def __iter__(self) -> Iterator[T]:
        return iter(with_progress(self.items, self.title))
