"""Take any number of rows through a segment, in pieces of the sizes that suit the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch

from occamnets.backbone.rows import join_rows
from occamnets.inference.batch import Batch, Readings, Work

# On a CPU, rows go through a segment in chunks whose largest activation is about this size.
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


def keep_freed_memory() -> None:
    """Make glibc reuse a chunk's memory for the next, and not hand it back to the system.

    It keeps up to twice the largest block that it has freed, counting blocks below 32 MiB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


class Runner:
    """Pads to a bucket, so that `work` sees few sizes, or else splits to fit a CPU's cache."""

    def __init__(
        self, work: Work, bytes_per_pixel: float, buckets: Sequence[int], max_chunk: int | None
    ) -> None:
        self._work = work
        self._bytes_per_pixel = bytes_per_pixel  # of the largest activation, for one image
        self._buckets = [size for size in buckets if size <= (max_chunk or size)]
        self._max_chunk = max_chunk

    def __call__(self, batch: Batch) -> tuple[Readings, Batch]:
        readings, batches = zip(
            *(self._run(batch.take(rows)) for rows in self.pieces(batch)), strict=True
        )
        joined = tuple(join_rows(parts, "rows") for parts in zip(*readings, strict=True))
        return joined, Batch.join(batches)

    def pieces(self, batch: Batch) -> list[range]:
        if self._buckets:
            edges = [*range(0, batch.rows, self._buckets[-1]), batch.rows]
        else:
            count = math.ceil(batch.rows / self._rows_at_once(batch))
            edges = [batch.rows * i // count for i in range(count + 1)]
        return [range(start, stop) for start, stop in pairwise(edges)]

    def padded(self, rows: int) -> int:
        return next((bucket for bucket in self._buckets if bucket >= rows), rows)

    def _rows_at_once(self, batch: Batch) -> int:
        if batch.device.type != "cpu":
            return batch.rows
        row_bytes = self._bytes_per_pixel * math.prod(batch.image_size)
        threads = torch.get_num_threads()
        fitting = max(2, threads, threads * int(_CHUNK_BYTES / row_bytes / threads))
        return min(fitting, self._max_chunk or fitting)

    def _run(self, piece: Batch) -> tuple[Readings, Batch]:
        size = self.padded(piece.rows)
        if size == piece.rows:
            return self._work(piece)
        readings, batch = self._work(piece.resized(size))
        return tuple(reading[: piece.rows] for reading in readings), batch.resized(piece.rows)
