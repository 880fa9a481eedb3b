"""Spans of an OccamNet as torch modules: some of its stages, and the exit at their end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.answers import gate_probability, goes_on
from occamnets._common.copying import Tuned, tuned_copy
from occamnets.backends.step import Batch, Readings
from occamnets.model.net import OccamNet


class Segment(nn.Module):
    """The stages after the exit `after` and up to `exit`, and then `head` if there is one.

    Args:
        after: None starts from the images.
        channels_last: whether the model takes its images in that memory format.
    """

    def __init__(
        self, model: OccamNet, after: int | None, exit: int, head: Any, channels_last: bool = False
    ) -> None:
        super().__init__()
        self.backbone, self.head = model.backbone, head
        self.stages = model.cut.eval[0 if after is None else after + 1 : exit + 1]
        self.channels_last_images = channels_last and after is None
        self.training = False

    def forward(self, batch: Batch) -> tuple[Readings, Batch]:
        carried = batch.carried
        if self.channels_last_images:  # here, where a chunk's copy stays in the cache
            carried = (carried[0].contiguous(memory_format=torch.channels_last),)
        for stage in self.stages:
            feature_map, carried = stage(self.backbone, carried, batch.image_size)
        readings = () if self.head is None else self.head.predict(feature_map, carried)
        return readings, batch._replace(carried=carried, kind=self.stages[-1].gives)


class ExitLogits(nn.Module):
    """From images to the logits of each of these exits."""

    def __init__(self, model: OccamNet, exits: Sequence[int]) -> None:
        super().__init__()
        self.segments = nn.ModuleList(
            Segment(model, after, exit, model.exits[exit])
            for after, exit in zip([None, *exits], exits, strict=False)
        )
        self.training = self.segments.training = False

    def forward(self, images: Tensor) -> Any:
        return tuple(logits for logits, _ in self._readings(images))

    def _readings(self, images: Tensor) -> list[Readings]:
        batch, by_exit = Batch.of(images), []
        for segment in self.segments:
            readings, batch = segment(batch)
            by_exit.append(readings)
        return by_exit


class RoutedLogits(ExitLogits):
    """From images to the logits of the exit that each takes in the model itself."""

    def __init__(self, model: OccamNet) -> None:
        super().__init__(model, exits := open_exits(model.thresholds.tolist()))
        self._early = [
            (float(model.thresholds[j]), float(model.temperatures[j])) for j in exits[:-1]
        ]

    def forward(self, images: Tensor) -> Tensor:
        by_exit = self._readings(images)
        logits = by_exit.pop()[0]
        for threshold, temperature in reversed(self._early):
            early, gate = by_exit.pop()
            going_on = goes_on(gate_probability(gate), threshold)
            logits = logits.where(going_on[:, None], early / temperature)
        return logits


def open_exits(thresholds: Sequence[float]) -> list[int]:
    """The exits at which a row can leave."""
    last = len(thresholds) - 1
    return [*(j for j in range(1, last) if thresholds[j] <= 1), last]


def tuned_occamnet(model: OccamNet, dtype: torch.dtype | None = None) -> Tuned[OccamNet]:
    """A `tuned_copy` in which every exit's features and logits stay as they were."""

    def at_every_exit(model: OccamNet, images: Tensor) -> list[Tensor]:
        output = model.forward_exits(images)
        return [*output.features, output.exit_logits]

    return tuned_copy(model, model.cut.image_shape, dtype, at_every_exit)
