"""The rows that have no answer yet, and what a piece of work makes of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from occamnets._common.probe import Dataflow
from occamnets.backbone.stage import (
    join_rows,
)
from occamnets.backends.batch import Batch, Readings, Work
from occamnets.backends.compiled import MAX_CPU_ROWS, Compiled
from occamnets.backends.cuda import CudaRecorder, Graphs, Recorder

# On a CPU, rows go through in chunks whose largest activation is about this size.
# Larger ones fall out of the cache, and the allocator returns them to the system after each use.
_CHUNK_BYTES = 16 * 2**20
# From 32 rows up, padding adds less than a quarter.
GPU_BUCKETS = (
    1,
    2,
    4,
    8,
    16,
    24,
    *(n * step for step in (8, 16, 32, 64) for n in (4, 5, 6, 7)),
    512,
)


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


class Runner:
    """Pads to a bucket, so that `work` sees few sizes, or else splits to fit a CPU's cache."""

    def __init__(
        self,
        work: Work,
        bytes_per_pixel: float,
        buckets: Sequence[int] = (),
        compiled: Compiled | None = None,
        graphs: Graphs | None = None,
        max_chunk: int | None = None,
    ) -> None:
        self.work = work
        self._compiled = compiled
        self._fastest = compiled or work
        if graphs is not None:
            self._fastest = graphs.replaying(self._fastest)
        self._bytes_per_pixel = bytes_per_pixel  # of the largest activation, for one image
        self._buckets = [size for size in buckets if size <= (max_chunk or size)]
        self._max_chunk = max_chunk

    def __call__(self, batch: Batch, rows: Tensor | None = None) -> tuple[Readings, Batch]:
        """With `rows`, which are positions on the host, only those go through."""
        count = batch.rows if rows is None else len(rows)
        if count == 1 or len(pieces := self._pieces(batch, count)) == 1:
            return self._run(batch, rows)
        if rows is None:
            done = [self._run(batch.take(piece), None) for piece in pieces]
        else:
            done = [self._run(batch, rows[piece.start : piece.stop]) for piece in pieces]
        readings, batches = zip(*done, strict=True)
        joined = tuple(join_rows(parts, "rows") for parts in zip(*readings, strict=True))
        return joined, Batch.join(batches)

    def warm_up(self, batch: Batch) -> Batch:
        """Runs the batch, and then each smaller bucket, which can reuse its memory."""
        _, after = self(batch)
        for bucket in reversed(self._buckets):
            if bucket < batch.rows:
                self._fastest(batch.resized(bucket))
        return after

    def compile_for(self, batch: Batch) -> Batch:
        """Returns as many rows for the next runner."""
        if self._compiled is None:
            return self(batch)[1]
        # The compiler tunes its loops to the size that it first sees.
        rows = self._padded(max(map(len, self._pieces(batch, batch.rows))))
        example = batch.resized(max(rows, min(batch.rows, 2)))
        return self._compiled.prepare(example).resized(batch.rows)

    def _pieces(self, batch: Batch, rows: int) -> list[range]:
        if self._buckets:
            edges = [*range(0, rows, self._buckets[-1]), rows]
        else:
            count = math.ceil(rows / self._rows_at_once(batch))
            edges = [rows * i // count for i in range(count + 1)]
        return [range(start, stop) for start, stop in pairwise(edges)]

    def _padded(self, rows: int) -> int:
        return next((bucket for bucket in self._buckets if bucket >= rows), rows)

    def _rows_at_once(self, batch: Batch) -> int:
        if batch.device.type != "cpu":
            return batch.rows
        row_bytes = self._bytes_per_pixel * math.prod(batch.image_size)
        threads = torch.get_num_threads()
        fitting = max(2, threads, threads * int(_CHUNK_BYTES / row_bytes / threads))
        return min(fitting, self._max_chunk or fitting)

    def _run(self, batch: Batch, rows: Tensor | None) -> tuple[Readings, Batch]:
        """One gather both picks the rows and pads them."""
        count = batch.rows if rows is None else len(rows)
        if (size := self._padded(count)) == count:
            return self._fastest(batch if rows is None else batch.take(rows))
        repeated = torch.arange(size, device="cpu") % count
        readings, after = self._fastest(batch.take(repeated if rows is None else rows[repeated]))
        return tuple(reading[:count] for reading in readings), after.resized(count)


class Runtime:
    """Makes the runners of one engine's torch modules, which share its options and its graphs."""

    def __init__(self, device: torch.device, options: Options) -> None:
        self.device = device
        self.options = options
        recorder = _recorder(device) if options.cuda_graphs else None
        self.graphs = None if recorder is None else Graphs(recorder)
        _keep_freed_memory()

    def runner(self, work: Work, row: Batch, first: bool) -> tuple[Runner, Batch]:
        """Also returns what the work makes of `row`, a batch of one. Call it while `probing`."""
        with Dataflow(row.carried) as dataflow:
            _, after = work(row)
        largest = max(value.nbytes for value in dataflow.values)
        compiles = self.options.compile
        records = self.graphs is not None and self.graphs.can_record(work, row)
        runner = Runner(
            work,
            largest / math.prod(row.image_size),
            self._buckets(first),
            Compiled(work) if compiles else None,
            self.graphs if records else None,
            MAX_CPU_ROWS if compiles and self.device.type == "cpu" else None,
        )
        return runner, after

    def _buckets(self, first: bool) -> Sequence[int]:
        if first and self.graphs is None:  # a caller's batches seldom change size
            return ()
        if self.options.buckets is not None:
            return sorted(self.options.buckets)
        return GPU_BUCKETS if self.device.type == "cuda" else ()


def _recorder(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


def _keep_freed_memory() -> None:
    """Make glibc reuse a chunk's memory for the next, and not hand it back to the system.

    It keeps up to twice the largest block that it has freed, counting blocks below 32 MiB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
