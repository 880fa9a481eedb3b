"""Text for the terminal: tables, and users' names made safe to print."""

from __future__ import annotations

import re
from typing import NamedTuple

# Control characters but the newline, marks that reorder text, and what XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    r"""With an escape in place of each character that a terminal would obey.

    >>> print(printable("café\x1b[2J"))
    café\x1b[2J
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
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
