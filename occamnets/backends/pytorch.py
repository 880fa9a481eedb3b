"""The torch backend, and what every backend is told about its steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from occamnets._common.files import checksum
from occamnets._common.probe import Dataflow, Shape, noise, placement, probing
from occamnets.backends.compiled import MAX_CPU_ROWS, Compiled
from occamnets.backends.cuda import CudaRecorder, Graphs, Recorder
from occamnets.backends.modules import StepModules, Weights
from occamnets.backends.step import Batch, Runner, Step, Work
from occamnets.store.formats import read_weights, write_weights

# From 32 rows up, padding adds less than a quarter.
GPU_BUCKETS = (1, 2, 4, 8, 16, 24, *(n * k for k in (8, 16, 32, 64) for n in (4, 5, 6, 7)), 512)


@dataclass(frozen=True)
class Options:
    """How steps in torch are run: `EarlyExit`'s arguments of these names."""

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


class Setup(NamedTuple):
    """What a backend is told about the steps that it will build or run."""

    modules: StepModules | None  # None for saved steps that run without the model
    image_shape: Shape
    num_classes: int
    options: Options = Options()


class Torch:
    """Runs steps on the model's device. A built step is a student's weights, or else None."""

    title = "torch"
    precisions: tuple[str, ...] = ("float32", "bfloat16", "float16")
    devices: tuple[str, ...] | None = None
    needs_model = True
    by_default = True

    def __init__(self, setup: Setup) -> None:
        assert setup.modules is not None
        self._modules, self._options = setup.modules, setup.options
        self._device = placement(setup.modules.model)[0]
        recorder = _recorder(self._device) if self._options.cuda_graphs else None
        self.graphs = None if recorder is None else Graphs(recorder)

    @staticmethod
    def how_to_install() -> str | None:
        return None

    def build(self, step: Step, images: Tensor) -> Weights | None:
        return self._modules.taught[step.size] if step.taught else None

    def count_sensitive_layers(self, step: Step, images: Tensor) -> int:
        return 0

    def runners(self, step: Step, built: Weights | None, first: bool) -> list[Runner]:
        modules, runners = self._modules, list[Runner]()
        with probing(modules.model):
            row = Batch.of(noise(modules.model, modules.image_shape, rows=1))
            if step.after is not None:
                for work in modules.chain(replace(step, after=None, exit=step.after)):
                    _, row = work(row)
            for work in modules.chain(step):
                runner, row = self.runner(work, row, first=first and not runners)
                runners.append(runner)
        return runners

    def runner(self, work: Work, row: Batch, first: bool) -> tuple[Runner, Batch]:
        """A runner of `work`, and what that makes of `row`, a batch of one. Call in `probing`."""
        with Dataflow(row.carried) as dataflow:
            _, after = work(row)
        largest = max(value.nbytes for value in dataflow.values)
        compiled = Compiled(work) if self._options.compile else None
        fastest = compiled or work
        if self.graphs is not None and self.graphs.can_record(work, row):
            fastest = self.graphs.replaying(fastest)
        runner = Runner(
            work,
            largest / math.prod(row.image_size),
            self._buckets(first),
            fastest,
            compiled.prepare if compiled else None,
            MAX_CPU_ROWS if compiled and self._device.type == "cpu" else None,
        )
        return runner, after

    def _buckets(self, first: bool) -> Sequence[int]:
        if first and self.graphs is None:  # a caller's batches seldom change size
            return ()
        if self._options.buckets is not None:
            return sorted(self._options.buckets)
        return GPU_BUCKETS if self._device.type == "cuda" else ()

    @staticmethod
    def save(built: Weights, folder: Path, stem: str) -> str:
        write_weights(folder / (name := f"{stem}-{checksum(built)}.safetensors"), built)
        return name

    @staticmethod
    def load(file: Path, stem: str) -> Weights:
        return read_weights(file)

    @staticmethod
    def onnx_graph(built: Weights | None) -> bytes | None:
        return None


def _recorder(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None
