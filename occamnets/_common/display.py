"""Show things to the user: tables, progress bars and figures."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from tqdm import tqdm

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# Control characters but the newline, marks that reorder text, and what XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)

T = TypeVar("T")

_SLOW = 2.0  # seconds


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    name_columns: int = 1

    def __str__(self) -> str:
        rows = [
            [printable(c).replace("\n", r"\n") for c in row] for row in (self.header, *self.rows)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(
                cell.ljust(width) if i < self.name_columns else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        )


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def printable(text: str) -> str:
    r"""Escape each character that a terminal would obey.

    >>> print(printable("café\x1b[2J"))
    café\x1b[2J
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def note(text: str) -> None:
    """Print a message on standard error, which leaves standard output to the result."""
    tqdm.write(printable(text), file=sys.stderr)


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
    """Wraps items that are read several times, to show a progress bar each time."""

    items: Iterable[T]
    title: str

    def __iter__(self) -> Iterator[T]:
        return iter(with_progress(self.items, self.title))


def new_figure(width: float, height: float) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise ImportError("plot needs matplotlib: pip install matplotlib") from error
    return Figure(figsize=(width, height), layout="constrained")


def saved(figure: Figure, file: str | os.PathLike[str] | None) -> Figure:
    if file is not None:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, dpi=120)
    return figure
