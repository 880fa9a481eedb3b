"""The rows that have no answer yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets.backbone.stage import (
    Carried,
    Kind,
    join_rows,
    row_tensors,
    take_rows,
    with_row_tensors,
)


class Batch(NamedTuple):
    carried: Carried
    kind: Kind
    rows: int
    image_size: tuple[int, ...]
    device: torch.device

    @classmethod
    def of(cls, images: Tensor) -> Batch:
        rows, _, *size = images.shape  # `len` would fix the batch size of an exported graph
        return cls((images,), ("rows",), rows, tuple(size), images.device)

    @classmethod
    def join(cls, batches: Sequence[Batch]) -> Batch:
        carried = join_rows([batch.carried for batch in batches], batches[0].kind)
        return batches[0]._replace(carried=carried, rows=sum(batch.rows for batch in batches))

    def take(self, rows: Tensor | range) -> Batch:
        """A range gives a view, and a tensor of positions a copy."""
        if isinstance(rows, Tensor):
            rows = send(rows, self.device)
        return self._replace(carried=take_rows(self.carried, self.kind, rows), rows=len(rows))

    def resized(self, rows: int) -> Batch:
        """Cut short, or filled up with repeats of its rows."""
        if rows <= self.rows:
            return self.take(range(rows))
        return self.take(torch.arange(rows, device=self.device) % self.rows)

    def emptied(self) -> Batch:
        """As many rows, carrying nothing."""
        return Batch((), (), self.rows, self.image_size, self.device)

    def tensors(self) -> list[Tensor]:
        """Those of the carried values that have a row for each image."""
        return row_tensors(self.carried, self.kind)

    def with_tensors(self, tensors: Sequence[Tensor]) -> Batch:
        rows = tensors[0].shape[0] if tensors else self.rows
        carried = with_row_tensors(self.carried, self.kind, list(tensors), rows)
        return self._replace(carried=carried, rows=rows)

    def setting(self) -> tuple[Any, ...]:
        """What decides, besides the number of rows, which kernels run on it."""
        autocast = torch.is_autocast_enabled(self.device.type)
        return self.image_size, autocast and torch.get_autocast_dtype(self.device.type)


# What a step makes of a batch, with a row for each image: its logits and its gate's logit.
Readings = tuple[Tensor, ...]
# Takes a batch one part further through the network.
Work = Callable[[Batch], tuple[Readings, Batch]]


class Flat(nn.Module):
    """Work at one image size, from tensors to tensors, as compilers and exporters want it."""

    def __init__(self, work: Work, example: Batch) -> None:
        super().__init__()
        self.work = work
        self.takes = example.take(torch.tensor([0]))
        readings, self.gives = work(self.takes)
        self._reading_count = len(readings)
        self.training = False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        readings, batch = self.work(self.takes.with_tensors(tensors))
        return (*readings, *batch.tensors())

    def unflatten(self, outputs: Sequence[Tensor]) -> tuple[Readings, Batch]:
        batch = self.gives._replace(rows=len(outputs[0]))
        count = self._reading_count
        return tuple(outputs[:count]), batch.with_tensors(outputs[count:])


def send(positions: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the kernels that are queued there, as a copy from unpinned memory may."""
    if device.type == "cuda" and positions.is_cpu:
        return positions.pin_memory().to(device, non_blocking=True)
    return positions.to(device)
