"""Tables for the terminal."""

from __future__ import annotations

from typing import NamedTuple


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    name_columns: int = 1

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        return "\n".join(
            "  ".join(
                cell.ljust(width) if i < self.name_columns else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in (self.header, *self.rows)
        )
