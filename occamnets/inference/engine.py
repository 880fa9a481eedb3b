"""Take a batch from exit to exit, with only the rows that are left."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets.backbone.dataflow import Dataflow
from occamnets.backbone.probe import noise, placement, probing
from occamnets.inference.batch import Batch, Readings, Work
from occamnets.inference.compiled import MAX_CPU_ROWS, Compiled, version_key
from occamnets.inference.cuda import CudaRecorder
from occamnets.inference.graphs import Graphs, Recorder
from occamnets.inference.prediction import Prediction
from occamnets.inference.rules import Rule
from occamnets.inference.runner import GPU_BUCKETS, Runner, keep_freed_memory
from occamnets.inference.segment import Segment
from occamnets.inference.tuning import Tuned
from occamnets.model.net import check_images
from occamnets.model.routing import gate_probability

MAX_COMPILED_VERSIONS = 8


@dataclass(frozen=True)
class Options:
    """`EarlyExit`'s arguments of these names."""

    compile: bool = False
    cuda_graphs: bool = False
    buckets: Sequence[int] | None = None

    def check(self, device: torch.device) -> Options:
        if self.cuda_graphs and device.type != "cuda":
            raise ValueError(
                f"CUDA graphs need a model on a CUDA device, and this one is on {device}. Move it "
                "first, or do without them."
            )
        if self.buckets is not None and not (
            isinstance(self.buckets, Sequence)
            and all(isinstance(size, int) and size > 0 for size in self.buckets)
            and (self.buckets or not self.cuda_graphs)
        ):
            raise ValueError(
                f"buckets must be row counts of 1 or more, such as [8, 32, 100], not "
                f"{self.buckets!r}. With no CUDA graphs, [] switches padding off."
            )
        return self


class Part(NamedTuple):
    segment: Any
    runner: Runner
    compiled: Compiled

    def compile_for(self, batch: Batch) -> Batch:
        """Returns as many rows for the next part."""
        # The compiler tunes its loops to the size that it first sees.
        rows = self.runner.padded(max(map(len, self.runner.pieces(batch))))
        example = batch.resized(max(rows, min(batch.rows, 2)))
        return self.compiled.prepare(example).resized(batch.rows)


@dataclass(frozen=True)
class Step:
    """The work between one routing decision and the next."""

    exit: int
    parts: list[Part]

    def __call__(self, batch: Batch) -> tuple[Readings, Batch]:
        for part in self.parts:
            readings, batch = part.runner(batch)
        return readings, batch


class Engine:
    """A step for each of `heads`, which maps an exit to its head, or to None for a bare cut."""

    def __init__(
        self, tuned: Tuned, heads: Mapping[int, nn.Module | None], options: Options
    ) -> None:
        model = tuned.model
        self.device, self.dtype = placement(model)
        self.num_classes = model.num_classes
        self.options = options
        recorder = _recorder(self.device) if options.cuda_graphs else None
        self.graphs = None if recorder is None else Graphs(recorder)
        self._prepared: set[tuple[Any, ...]] = set()
        self._preparing = threading.Lock()
        keep_freed_memory()

        # On a CPU the deeper stages run best in larger chunks, so it cuts at closed exits too.
        ends = range(1, max(heads) + 1) if self.device.type == "cpu" else sorted(heads)
        self.steps: list[Step] = []
        parts, start = [], 0
        with probing(model):
            example = Batch.of(noise(model, model._cut.image_shape, rows=1))
            for end in ends:
                stages = model._cut.eval[start : end + 1]
                first = start == 0
                segment = Segment(
                    model.backbone, stages, heads.get(end), tuned.channels_last and first
                )
                part, example = self.make_part(segment, example, first)
                parts.append(part)
                start = end + 1
                if end in heads:
                    self.steps.append(Step(end, parts))
                    parts = []

    def make_part(self, segment: nn.Module, row: Batch, first: bool) -> tuple[Part, Batch]:
        """A segment under this engine's options, and what it makes of one row."""
        with Dataflow(row.carried) as dataflow:
            _, after = segment(row)
        bytes_per_pixel = max(v.nbytes for v in dataflow.values) / math.prod(row.image_size)
        compiled = Compiled(segment)
        work: Work = compiled if self.options.compile else segment
        work = work if self.graphs is None else self.graphs.replaying(work)
        max_chunk = MAX_CPU_ROWS if self.options.compile and self.device.type == "cpu" else None
        runner = Runner(work, bytes_per_pixel, self._buckets(first), max_chunk)
        return Part(segment, runner, compiled), after

    def _buckets(self, first: bool) -> Sequence[int]:
        if first and self.graphs is None:  # a caller's batches seldom change size
            return ()
        if self.options.buckets is not None:
            return sorted(self.options.buckets)
        return GPU_BUCKETS if self.device.type == "cuda" else ()

    def enter(self, images: Tensor) -> Batch:
        """Call in inference mode. The first batch of a kind compiles every step, reached or not."""
        batch = Batch.of(images.detach().to(self.device, self.dtype))
        if self.options.compile and batch.rows and version_key(batch) not in self._prepared:
            with self._preparing:
                self._compile_for(batch)
        return batch

    def _compile_for(self, batch: Batch) -> None:
        key = version_key(batch)
        if key not in self._prepared and len(self._prepared) < MAX_COMPILED_VERSIONS:
            for part in (part for step in self.steps for part in step.parts):
                batch = part.compile_for(batch)
            self._prepared.add(key)

    def blank(self, rows: int) -> Prediction:
        return Prediction(
            torch.empty(rows, self.num_classes, device=self.device, dtype=self.dtype),
            torch.empty(rows, device=self.device, dtype=torch.long),
            torch.empty(rows, device=self.device, dtype=torch.float32),
        )

    def route(self, images: Tensor, rule: Rule) -> Prediction:
        check_images(images)
        result = self.blank(len(images))  # outside inference mode, so the caller may change it
        with torch.inference_mode():
            batch, places = self.enter(images), torch.arange(len(images), device="cpu")
            for step in self.steps:
                if batch.rows == 0:
                    break
                readings, batch = step(batch)
                batch, places = self.decide(step, readings, batch, places, rule, result)
        return result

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
        survivors = rule(step.exit, probability.cpu())  # an exit's one wait for the device
        if len(survivors) == batch.rows:
            return batch, places
        return batch.take(survivors), places[survivors]


def routed_engine(tuned: Tuned, exits: Sequence[int], options: Options) -> Engine:
    return Engine(tuned, {j: tuned.model.exits[j] for j in exits}, options)


def _recorder(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None
