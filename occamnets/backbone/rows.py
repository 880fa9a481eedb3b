"""Take and join rows of the values that cross a cut.

Not all of them are batches: a forward may also keep the batch size, a grid size or a table of
positions for later. A `Kind` says which is which, in the nesting of the value it describes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

Kind: TypeAlias = 'Literal["rows", "count", "shared"] | tuple[Kind, ...]'


def infer_kind(for_one: Any, for_two: Any) -> Kind:
    """Compare a value from a batch of one with the same value from a batch of two."""
    if isinstance(for_two, tuple | list):
        return tuple(infer_kind(a, b) for a, b in zip(for_one, for_two, strict=True))
    if isinstance(for_two, Tensor):
        if for_one.shape == for_two.shape:
            return "shared"
        if (len(for_one), len(for_two)) == (1, 2) and for_one.shape[1:] == for_two.shape[1:]:
            return "rows"
    elif not isinstance(for_two, dict):
        if for_one == for_two:
            return "shared"
        if (for_one, for_two) == (1, 2):
            return "count"
    raise ValueError("a value that crosses a cut does not have one row for each image")


def take_rows(value: Any, kind: Kind, rows: Tensor | range) -> Any:
    if isinstance(kind, tuple):
        return _like(value, [take_rows(v, k, rows) for v, k in zip(value, kind, strict=True)])
    if kind == "rows":
        return value[rows.start : rows.stop] if isinstance(rows, range) else value[rows]
    return len(rows) if kind == "count" else value


def join_rows(values: Sequence[Any], kind: Kind) -> Any:
    if len(values) == 1 or kind == "shared":
        return values[0]
    if isinstance(kind, tuple):
        return _like(values[0], [join_rows([v[i] for v in values], k) for i, k in enumerate(kind)])
    return torch.cat(list(values)) if kind == "rows" else sum(values)


def row_tensors(value: Any, kind: Kind) -> list[Tensor]:
    if isinstance(kind, tuple):
        return [tensor for v, k in zip(value, kind, strict=True) for tensor in row_tensors(v, k)]
    return [value] if kind == "rows" else []


def with_row_tensors(value: Any, kind: Kind, tensors: list[Tensor], rows: int) -> Any:
    """`value` for another batch, whose `row_tensors` are taken off the front of `tensors`."""
    if isinstance(kind, tuple):
        pairs = zip(value, kind, strict=True)
        return _like(value, [with_row_tensors(v, k, tensors, rows) for v, k in pairs])
    if kind == "rows":
        return tensors.pop(0)
    return rows if kind == "count" else value


def _like(sequence: Any, items: list[Any]) -> Any:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)
