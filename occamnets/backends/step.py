"""A step, the rows that go through it, and the runner that feeds it those in pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.answers import NEVER
from occamnets.backbone.stage import (
    Carried,
    Kind,
    join_rows,
    row_tensors,
    take_rows,
    with_row_tensors,
)

ONNX_RUNTIME, OPENVINO, TORCH = "onnxruntime", "openvino", "torch"

# On a CPU, rows go through in chunks whose largest activation is about this size.
# Larger ones fall out of the cache, and the allocator returns them to the system after each use.
_CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Step:
    """One step of a router, which gives each image logits and a gate's logit.

    It runs a span of the model, at some image size and precision, in some runtime. The last four
    fields are set once it has a place in a router.
    """

    size: int | None
    """The shorter side in pixels to which the image is resized. None takes any image as it is."""
    precision: str
    """`int8`, `float32`, `bfloat16` or `float16`."""
    runtime: str
    """The name of its backend: `onnxruntime`, `openvino` or `torch`."""
    crop: float = 1.0
    """The share of each side, around the centre, that is resized to `size`."""
    exit: int | None = None
    """The OccamNet's exit at which the span ends. None is the model as a whole."""
    after: int | None = None
    """The exit at which the previous step ended, if this one continues from its features."""
    float_layers: int = 0
    """How many sensitive layers of an int8 step stay in float."""
    taught: bool = False
    """Whether it is a student with weights of its own, distilled from the original model."""
    central_positions: bool = False
    """Whether a transformer's position embeddings are cropped to the centre, not interpolated."""
    patch: int = 1
    """The longer side is rounded to a multiple of this."""
    threshold: float = NEVER
    """The gate probability from which it answers. A cascade's last step has 0."""
    share: float = 0.0
    """The share of the calibration images that it answered."""
    seconds: float = 0.0
    """Its time for each image that reaches it, in a full batch and with resizing."""
    temperature: float = 1.0
    """What its logits are divided by, to calibrate their softmax. The gate reads them undivided."""

    def __str__(self) -> str:
        parts = [self.precision + f" at {self.size} px" * (self.size is not None)]
        parts += [f"central {self.crop:.0%}"] * (self.crop < 1)
        start = f"from exit {self.after} " * (self.after is not None)
        parts += [f"{start}to exit {self.exit}"] * (self.exit is not None)
        parts += [f"{self.float_layers} layer(s) in float"] * (self.float_layers > 0)
        parts += ["distilled"] * self.taught
        return ", ".join(parts + [f"in {self.runtime}"] * (self.runtime != ONNX_RUNTIME))

    @property
    def variant(self) -> Step:
        """This step without its exits, threshold and measurements. A variant's spans share it."""
        return replace(
            self, exit=None, after=None, threshold=NEVER, share=0.0, seconds=0.0, temperature=1.0
        )


def linked(steps: Sequence[Step]) -> list[Step]:
    """Make each step continue from the previous one's features, if they are of one variant."""
    return [
        replace(step, after=before.exit if step.exit and before.variant == step.variant else None)
        for before, step in pairwise([replace(steps[0], exit=None), *steps])
    ]


def precision_name(precision: str | torch.dtype) -> str:
    name = str(precision).removeprefix("torch.")
    aliases = {"float": "float32", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
    return aliases.get(name, name)


class Batch(NamedTuple):
    """The rows that have no answer yet: their images, or the features that a step handed on."""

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
        """These rows alone: a view for a range, and a copy for a tensor of positions."""
        if isinstance(rows, Tensor):
            rows = send(rows, self.device)
        return self._replace(carried=take_rows(self.carried, self.kind, rows), rows=len(rows))

    def resized(self, rows: int) -> Batch:
        """The first `rows` rows, with repeats if there are too few."""
        if rows <= self.rows:
            return self.take(range(rows))
        return self.take(torch.arange(rows, device=self.device) % self.rows)

    def emptied(self) -> Batch:
        """A batch of as many rows that carries nothing."""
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


def send(positions: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for its queued kernels, as unpinned memory may."""
    if device.type == "cuda" and positions.is_cpu:
        return positions.pin_memory().to(device, non_blocking=True)
    return positions.to(device)


class Runner:
    """Calls `work` on rows padded to a bucket, or else split into chunks that fit a CPU's cache.

    Args:
        bytes_per_pixel: of the work's largest activation, for one image.
        fastest: the same work, compiled or replayed from CUDA graphs.
        compile: compiles `fastest` for batches like the one that it is given, and runs that.
    """

    def __init__(
        self,
        work: Work,
        bytes_per_pixel: float,
        buckets: Sequence[int] = (),
        fastest: Work | None = None,
        compile: Callable[[Batch], Batch] | None = None,
        max_chunk: int | None = None,
    ) -> None:
        self.work, self._fastest, self._compile = work, fastest or work, compile
        self._bytes_per_pixel = bytes_per_pixel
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
        return joined, self._join(batches)

    def warm_up(self, batch: Batch) -> Batch:
        """Runs the batch, and then each smaller bucket, which can reuse its memory."""
        _, after = self(batch)
        for bucket in reversed(self._buckets):
            if bucket < batch.rows:
                self._fastest(batch.resized(bucket))
        return after

    def compile_for(self, batch: Batch) -> Batch:
        """Compile for batches like this one. Returns as many rows for the next runner."""
        if self._compile is None:
            return self(batch)[1]
        # The compiler tunes its loops to the size that it first sees.
        rows = self._padded(max(map(len, self._pieces(batch, batch.rows))))
        example = batch.resized(max(rows, min(batch.rows, 2)))
        return self._compile(example).resized(batch.rows)

    def _join(self, batches: Sequence[Batch]) -> Batch:
        return Batch.join(batches)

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
