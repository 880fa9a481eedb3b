"""The steps of an OccamNet: runs of its stages, each with an exit's head at its end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.probe import noise, placement, probing
from occamnets.backbone.stage import Carried, Stage
from occamnets.backends.batch import Batch, Readings
from occamnets.backends.pytorch import Tuned, inference_copy
from occamnets.backends.runner import Options, Runtime
from occamnets.model.net import OccamNet
from occamnets.serve.engine import Engine, Step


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


def open_exits(thresholds: Sequence[float]) -> list[int]:
    """Those at which a row can leave."""
    last = len(thresholds) - 1
    return [*(j for j in range(1, last) if thresholds[j] <= 1), last]


def routed_engine(tuned: Tuned[OccamNet], exits: Sequence[int], options: Options) -> Engine:
    return staged_engine(tuned, {j: tuned.model.exits[j] for j in exits}, options)


def staged_engine(
    tuned: Tuned[OccamNet], heads: Mapping[int, nn.Module | None], options: Options
) -> Engine:
    """A step for each of `heads`, which maps an exit to its head, or to None for a bare cut."""
    model = tuned.model
    device, dtype = placement(model)
    runtime = Runtime(device, options)
    # On a CPU the deeper stages run best in larger chunks, so it cuts at closed exits too.
    ends = range(1, max(heads) + 1) if device.type == "cpu" else sorted(heads)
    steps, runners, start = [], [], 0
    with probing(model):
        row = Batch.of(noise(model, model.cut.image_shape, rows=1))
        for end in ends:
            stages, first = model.cut.eval[start : end + 1], start == 0
            segment = Segment(model.backbone, stages, heads.get(end), tuned.channels_last and first)
            runner, row = runtime.runner(segment, row, first)
            runners.append(runner)
            start = end + 1
            if end in heads:
                # A bare cut, or a head that stands in for the exit's, has no logits to calibrate.
                temperature = model.temperatures[end] if heads[end] is model.exits[end] else 1
                steps.append(Step(end, runners, temperature=float(temperature)))
                runners = []
    return Engine(steps, runtime, dtype, model.num_classes)


class PlainHead(nn.Module):
    """The model's own classifier or, where `wrap` dropped that, pooling and a linear layer."""

    def __init__(self, model: OccamNet) -> None:
        super().__init__()
        self.weight, self.layer = None, model.moved_layer or nn.Identity()
        if not model.cut.keeps_classifier:
            head: Any = model.exits[-1]
            self.weight = next(head.parameters()).new_ones(model.num_classes, head.widths[0])

    def predict(self, feature_map: Tensor, carried: Carried) -> Readings:
        if self.weight is None:
            return (self.layer(carried[0]),)
        return (F.linear(feature_map.mean(dim=(2, 3)), self.weight),)


def eager_plain(model: OccamNet, dtype: torch.dtype) -> Segment:
    """The model without exits as its owner would run it, with none of our tuning."""
    untuned = inference_copy(model).to(dtype)
    return Segment(untuned.backbone, untuned.cut.eval, PlainHead(untuned))


def optimized_plain(tuned: Tuned[OccamNet], options: Options) -> Engine:
    """The model without exits, with all of our tuning. It has one step."""
    return staged_engine(tuned, {len(tuned.model.exits) - 1: PlainHead(tuned.model)}, options)
