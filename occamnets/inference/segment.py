"""The work between one routing decision and the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from occamnets.backbone.dataflow import Dataflow
from occamnets.backbone.probe import noise, probing
from occamnets.backbone.rows import Kind, join_rows, take_rows
from occamnets.backbone.stage import Carried, Stage
from occamnets.model.net import OccamNet

# On a CPU, rows go through a segment in chunks whose largest activation is about this size.
# Larger ones fall out of the cache, and the allocator returns them to the system after each use.
_CHUNK_BYTES = 16 * 2**20


class Batch(NamedTuple):
    """The rows that are still in the network."""

    carried: Carried
    kind: Kind
    rows: int
    image_size: Sequence[int]
    device: torch.device

    @classmethod
    def of(cls, images: Tensor) -> Batch:
        return cls((images,), ("rows",), len(images), images.shape[2:], images.device)

    def take(self, rows: Tensor | range) -> Batch:
        return self._replace(carried=take_rows(self.carried, self.kind, rows), rows=len(rows))


@dataclass(frozen=True)
class Segment:
    stages: tuple[Stage, ...]
    exit: int
    bytes_per_pixel: float  # of its largest activation, for each pixel of the image
    channels_last_images: bool

    def run(
        self, backbone: nn.Module, batch: Batch, read: Callable[[Tensor], tuple[Tensor, ...]]
    ) -> tuple[tuple[Tensor, ...], Batch]:
        """What `read` makes of the last feature map, and the batch as the next segment takes it."""
        readings, outputs = [], []
        for rows in self._chunks(batch):
            carried = batch.take(rows).carried
            if self.channels_last_images:  # here, where the copy stays in the cache
                carried = (carried[0].contiguous(memory_format=torch.channels_last),)
            for stage in self.stages:
                feature_map, carried = stage(backbone, carried, batch.image_size)
            readings.append(read(feature_map))
            outputs.append(carried)
        gives = self.stages[-1].gives
        return (
            tuple(join_rows(parts, "rows") for parts in zip(*readings, strict=True)),
            batch._replace(carried=join_rows(outputs, gives), kind=gives),
        )

    def _chunks(self, batch: Batch) -> list[range]:
        count = 1
        if batch.device.type == "cpu":
            row_bytes = self.bytes_per_pixel * math.prod(batch.image_size)
            threads = torch.get_num_threads()
            fitting = threads * max(1, int(_CHUNK_BYTES / row_bytes / threads))
            count = math.ceil(batch.rows / fitting)
        return [range(batch.rows * i // count, batch.rows * (i + 1) // count) for i in range(count)]


def plan_segments(model: OccamNet, exits: Iterable[int], channels_last: bool) -> list[Segment]:
    """One segment for each of `exits`, from just after the one before."""
    stages, image_shape = model._cut.eval, model._cut.image_shape
    segments, start = [], 0
    with probing(model):
        carried: Carried = (noise(model, image_shape, rows=1),)
        for exit in exits:
            with Dataflow(carried) as dataflow:
                for stage in stages[start : exit + 1]:
                    _, carried = stage(model.backbone, carried, image_shape[1:])
            largest = max(value.nbytes for value in dataflow.values) / math.prod(image_shape[1:])
            segments.append(
                Segment(stages[start : exit + 1], exit, largest, channels_last and start == 0)
            )
            start = exit + 1
    return segments
