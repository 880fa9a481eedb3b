"""Record a step's kernels once for each bucket, and replay them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.utils._pytree import tree_map_only

from occamnets.backbone.dataflow import tensors_in
from occamnets.backbone.probe import agree
from occamnets.serve.batch import Batch, Readings, Work

# Every graph holds memory. A step records all of its buckets for this many sizes of image.
MAX_IMAGE_SIZES = 3


class Recorder(Protocol):
    def waits_for_device(self, function: Callable[[], Any]) -> bool:
        """Runs the function to find out. One that does cannot be recorded."""

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A call that repeats the function's kernels, and the outputs that it then rewrites."""

    def in_order(self) -> AbstractContextManager[None]:
        """The kernels of one such block end before those of the next begin."""


class _Graph(NamedTuple):
    inputs: Batch
    replay: Callable[[], None]
    outputs: Any

    def __call__(self, batch: Batch) -> tuple[Readings, Batch]:
        slots = tensors_in(self.inputs.carried)
        for slot, tensor in zip(slots, tensors_in(batch.carried), strict=True):
            slot.copy_(tensor)
        self.replay()
        # Graphs share their memory, so the next replay of any of them may write over these.
        return tree_map_only(Tensor, Tensor.clone, self.outputs)


_ByRows = dict[int, _Graph]


class Graphs:
    """One engine's graphs. A size that has none, and cannot get one, runs eagerly."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._graphs: dict[Work, dict[tuple[Any, ...], _ByRows]] = {}
        self._failed: set[Work] = set()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return sum(len(each) for sizes in self._graphs.values() for each in sizes.values())

    def can_record(self, work: Work, row: Batch) -> bool:
        """Asked beforehand, since a capture that fails can leave CUDA unusable in this process.

        And only once, when the engine is built: while it looks, any thread's wait is an error.
        """
        if waits := self._recorder.waits_for_device(partial(work, row)):
            _warn("it waits for the device, as .item() and a branch on a tensor's value do.")
        return not waits

    def replaying(self, work: Work) -> Work:
        self._graphs[work] = {}
        return partial(self._run, work)

    def _run(self, work: Work, batch: Batch) -> tuple[Readings, Batch]:
        sizes, size = self._graphs[work], (batch.setting(), *(t.shape[1:] for t in batch.tensors()))
        with self._lock, self._recorder.in_order():
            if graph := sizes.get(size, {}).get(batch.rows):
                return graph(batch)
            expected = work(batch)
            if work in self._failed or (size not in sizes and len(sizes) >= MAX_IMAGE_SIZES):
                return expected
            graphs = sizes.setdefault(size, {})
            graph = self._record(work, _blank_like(batch, graphs))
            if all(map(_same, tensors_in(graph(batch)), tensors_in(expected))):
                graphs[batch.rows] = graph
            else:
                self._failed.add(work)
                _warn("its replay did not give the eager result.")
            return expected

    def _record(self, work: Work, inputs: Batch) -> _Graph:
        try:
            return _Graph(inputs, *self._recorder.record(partial(work, inputs)))
        except RuntimeError as error:  # no going on: pytorch/pytorch#171263 and #180395
            raise RuntimeError(
                f"A CUDA graph could not be recorded: {str(error).partition(chr(10))[0]}\nThat can "
                "leave CUDA unusable in this process. Start it again, without cuda_graphs."
            ) from error


def _blank_like(batch: Batch, graphs: _ByRows) -> Batch:
    """Zeros, so that any numbers which a graph keeps will show. In a larger graph's memory."""
    if larger := [graph.inputs for rows, graph in graphs.items() if rows > batch.rows]:
        blank = larger[0].resized(batch.rows)
    else:
        blank = tree_map_only(Tensor, Tensor.clone, batch)
    for tensor in blank.tensors():
        tensor.zero_()
    return blank


def _warn(cause: str) -> None:
    warnings.warn(f"A step runs without a CUDA graph: {cause}", stacklevel=2)


def _same(actual: Tensor, expected: Tensor) -> bool:
    return agree(actual, expected) if expected.is_floating_point() else actual.equal(expected)
