"""Take a batch from step to step, with only the rows that have no answer yet."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from occamnets._common.batches import check_images
from occamnets.inference.batch import Batch, Readings
from occamnets.inference.prediction import Prediction
from occamnets.inference.runtimes.compiled import version_key
from occamnets.inference.runtimes.runner import Options, Runner, Runtime
from occamnets.model.routing import gate_probability, goes_on

MAX_COMPILED_VERSIONS = 8

# Given an exit and its gate's probabilities on the host, the ascending positions that go on.
Rule = Callable[[int, Tensor], Tensor]


def by_thresholds(thresholds: Sequence[float]) -> Rule:
    return lambda exit, probability: goes_on(probability, thresholds[exit]).nonzero()[:, 0]


def imposing(shares: Sequence[float]) -> Rule:
    """Rows leave at each exit in these proportions: those that its gate is surest of."""

    def rule(exit: int, probability: Tensor) -> Tensor:
        leaving = round(len(probability) * shares[exit] / (sum(shares[exit:]) or 1))
        return probability.argsort(descending=True)[leaving:].sort().values

    return rule


@dataclass(frozen=True)
class Step:
    """The work between one routing decision and the next.

    It gives logits and a gate's logit for each row, and hands on what the next step needs: the
    feature maps that its runners made or, after a pass over the images, the images again.
    """

    exit: int
    runners: Sequence[Runner]
    hands_on_images: bool = False

    def __call__(self, batch: Batch) -> tuple[Readings, Batch]:
        after = batch
        for runner in self.runners:
            readings, after = runner(after)
        return readings, batch if self.hands_on_images else after

    def compile_for(self, batch: Batch) -> Batch:
        after = batch
        for runner in self.runners:
            after = runner.compile_for(after)
        return batch if self.hands_on_images else after


class Engine:
    """Routes rows through `steps`. With an `image_shape`, it takes images of that shape only."""

    def __init__(
        self,
        steps: Sequence[Step],
        runtime: Runtime,
        dtype: torch.dtype,
        num_classes: int,
        image_shape: tuple[int, ...] | None = None,
    ) -> None:
        self.steps = steps
        self.runtime = runtime
        self.device = runtime.device
        self.options: Options = runtime.options
        self.dtype = dtype
        self.num_classes = num_classes
        self._image_shape = image_shape
        self._prepared: set[tuple[Any, ...]] = set()
        self._preparing = threading.Lock()

    def route(self, images: Tensor, rule: Rule) -> Prediction:
        check_images(images)
        if len(self.steps) == 1 and images.shape[0]:
            return self._without_routing(images)
        result = self.blank(len(images))  # outside inference mode, so the caller may change it
        with torch.inference_mode():
            batch, places = self.enter(images), torch.arange(len(images), device="cpu")
            for step in self.steps:
                if batch.rows == 0:
                    break
                readings, batch = step(batch)
                batch, places = self.decide(step, readings, batch, places, rule, result)
        return result

    def enter(self, images: Tensor) -> Batch:
        """Call in inference mode. The first batch of a kind compiles every step, reached or not."""
        if self._image_shape not in (None, images.shape[1:]):
            raise ValueError(
                f"The steps were made for images of shape {self._image_shape}, and these have "
                f"{tuple(images.shape[1:])}. Prepare all images in the same way."
            )
        if images.requires_grad or images.dtype != self.dtype or images.device != self.device:
            images = images.detach().to(self.device, self.dtype)
        batch = Batch.of(images)
        if self.options.compile and batch.rows and version_key(batch) not in self._prepared:
            with self._preparing:
                self._compile_for(batch)
        return batch

    def decide(
        self,
        step: Step,
        readings: Readings,
        batch: Batch,
        places: Tensor,
        rule: Rule,
        result: Prediction,
    ) -> tuple[Batch, Tensor]:
        """Write each row's answer at its place in `result`. Returns those that will rewrite it."""
        logits, gate_logit = readings
        probability = gate_probability(gate_logit)
        index = places.to(self.device, non_blocking=True)
        result.logits.index_copy_(0, index, logits.to(self.dtype))
        result.exit.index_fill_(0, index, step.exit)
        result.gate_probability.index_copy_(0, index, probability)
        if step is self.steps[-1]:
            return batch.resized(0), places[:0]
        survivors = rule(step.exit, probability.cpu())  # a step's one wait for the device
        if len(survivors) == batch.rows:
            return batch, places
        return batch.take(survivors), places[survivors]

    @torch.inference_mode()
    def run_every_step(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """With nobody leaving: `(B, steps, C)` logits and `(B, steps)` gate probabilities."""
        batch, found = self.enter(images), []
        for step in self.steps:
            (logits, gate_logit), batch = step(batch)
            found.append((logits.to(self.dtype), gate_probability(gate_logit)))
        logits, probability = (torch.stack(each, dim=1) for each in zip(*found, strict=True))
        return logits, probability

    def blank(self, rows: int) -> Prediction:
        return Prediction(
            torch.empty(rows, self.num_classes, device=self.device, dtype=self.dtype),
            torch.empty(rows, device=self.device, dtype=torch.long),
            torch.empty(rows, device=self.device, dtype=torch.float32),
        )

    def _without_routing(self, images: Tensor) -> Prediction:
        """Beside a small model on one image, even the bookkeeping of `route` shows."""
        with torch.inference_mode():
            (logits, gate_logit), batch = self.steps[0](self.enter(images))
        exit = torch.full((batch.rows,), self.steps[0].exit, device=self.device)
        return Prediction(logits.to(self.dtype, copy=True), exit, gate_probability(gate_logit))

    def _compile_for(self, batch: Batch) -> None:
        key = version_key(batch)
        if key not in self._prepared and len(self._prepared) < MAX_COMPILED_VERSIONS:
            for step in self.steps:
                batch = step.compile_for(batch)
            self._prepared.add(key)
