"""Progress bars, on standard error."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def with_progress(
    items: Iterable[T], title: str, show: bool = True, total: int | None = None
) -> Iterable[T]:
    seconds_between = 0.1 if sys.stderr.isatty() else 10  # a log file keeps every update
    return tqdm(items, title, total, disable=not show, leave=False, mininterval=seconds_between)
