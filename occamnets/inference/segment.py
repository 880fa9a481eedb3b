"""A run of stages, and the head at its end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from occamnets.backbone.stage import Stage
from occamnets.inference.batch import Batch, Readings


class Segment(nn.Module):
    def __init__(
        self,
        backbone: nn.Module,
        stages: Sequence[Stage],
        head: nn.Module | None,
        channels_last_images: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.stages = tuple(stages)
        self.head: Any = head
        self.channels_last_images = channels_last_images
        self.training = False

    def with_head(self, head: nn.Module) -> Segment:
        return Segment(self.backbone, self.stages, head, self.channels_last_images)

    def forward(self, batch: Batch) -> tuple[Readings, Batch]:
        carried = batch.carried
        if self.channels_last_images:  # here, where a chunk's copy stays in the cache
            carried = (carried[0].contiguous(memory_format=torch.channels_last),)
        for stage in self.stages:
            feature_map, carried = stage(self.backbone, carried, batch.image_size)
        readings = () if self.head is None else self.head.predict(feature_map, carried)
        return readings, batch._replace(carried=carried, kind=self.stages[-1].gives)


class FlatSegment(nn.Module):
    """A segment at one image size, from tensors to tensors, as compilers and exporters want it."""

    def __init__(self, segment: nn.Module, example: Batch) -> None:
        super().__init__()
        self.segment = segment
        self.takes = example.take(torch.tensor([0]))
        readings, self.gives = segment(self.takes)
        self._reading_count = len(readings)
        self.training = False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        readings, batch = self.segment(self.takes.with_tensors(tensors))
        return (*readings, *batch.tensors())

    def unflatten(self, outputs: Sequence[Tensor]) -> tuple[Readings, Batch]:
        batch = self.gives._replace(rows=len(outputs[0]))
        count = self._reading_count
        return tuple(outputs[:count]), batch.with_tensors(outputs[count:])
