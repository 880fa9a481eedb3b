"""Compile a step's work once for all row counts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from occamnets.backends.step import Batch, Readings, Work

# From 16 rows torch chooses a CPU's convolutions by another rule, and so would compile again.
MAX_CPU_ROWS = 15


class Flat(nn.Module):
    """Work at one image size, from tensors to tensors, as compilers and exporters want it."""

    def __init__(self, work: Work, example: Batch) -> None:
        super().__init__()
        self.work = work
        self.takes = example.take(torch.tensor([0]))
        readings, self.gives = work(self.takes)
        self._reading_count = len(readings)
        self.training = False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        readings, batch = self.work(self.takes.with_tensors(tensors))
        return (*readings, *batch.tensors())

    def unflatten(self, outputs: Sequence[Tensor]) -> tuple[Readings, Batch]:
        batch = self.gives._replace(rows=len(outputs[0]))
        count = self._reading_count
        return tuple(outputs[:count]), batch.with_tensors(outputs[count:])


def version_key(batch: Batch) -> tuple[Any, ...]:
    """Batches with one key share compiled code. torch compiles a batch of one apart."""
    return batch.setting(), batch.rows == 1


class Compiled:
    """Compiles only in `prepare`. Anything else, such as a lone survivor, runs eagerly."""

    def __init__(self, work: Work) -> None:
        self._eager = work
        self._versions: dict[tuple[Any, ...], Work] = {}

    def __call__(self, batch: Batch) -> tuple[Readings, Batch]:
        return self._versions.get(version_key(batch), self._eager)(batch)

    def prepare(self, example: Batch) -> Batch:
        if version_key(example) in self._versions:
            return self(example)[1]
        version = _compile(Flat(self._eager, example))
        # Freezing lets the compiler lay the weights out once.
        with torch._inductor.config.patch(freezing=True):
            _, batch = version(example)
        self._versions[version_key(example)] = version
        return batch


def _compile(flat: Flat) -> Work:
    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        return flat(*tensors)

    # Dynamo limits the compilations of each code object, so steps must not share one.
    run.__code__ = run.__code__.replace()
    compiled = torch.compile(run, dynamic=False)
    formats = [_memory_format(tensor) for tensor in flat.takes.tensors()]

    def work(batch: Batch) -> tuple[Readings, Batch]:
        # Fresh copies, since a view, other strides or a caller's own tensor would each recompile.
        tensors = [t.clone(memory_format=f) for t, f in zip(batch.tensors(), formats, strict=True)]
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return flat.unflatten(compiled(*tensors))

    return work


def _memory_format(tensor: Tensor) -> torch.memory_format:
    channels_last = tensor.ndim == 4 and tensor.stride(1) == 1
    return torch.channels_last if channels_last else torch.contiguous_format
