"""Record a step's kernels once for each bucket, and replay them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from occamnets.backbone.dataflow import tensors_in
from occamnets.backbone.probe import agree
from occamnets.inference.batch import Batch, Readings, Work

MAX_GRAPHS = 64


class Recorder(Protocol):
    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A call that repeats the function's kernels, and the outputs that it then rewrites."""

    def in_order(self) -> AbstractContextManager[None]:
        """The kernels of one such block end before those of the next begin."""


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: Any

    def __call__(self, batch: Batch) -> tuple[Readings, Batch]:
        for slot, tensor in zip(self.inputs, tensors_in(batch.carried), strict=True):
            slot.copy_(tensor)
        self.replay()
        # Graphs share their memory, so the next replay of any of them may write over these.
        return tree_map_only(Tensor, Tensor.clone, self.outputs)


class Graphs:
    """One engine's graphs. Past `MAX_GRAPHS`, or after a failure, new sizes run eagerly."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
        self._failed: set[Work] = set()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._graphs)

    def replaying(self, work: Work) -> Work:
        return partial(self._run, work)

    def _run(self, work: Work, batch: Batch) -> tuple[Readings, Batch]:
        key = (work, batch.rows, batch.setting(), tuple(t.shape for t in batch.tensors()))
        with self._lock, self._recorder.in_order():
            if graph := self._graphs.get(key):
                return graph(batch)
            expected = work(batch)
            if work not in self._failed and len(self) < MAX_GRAPHS:
                try:
                    self._graphs[key] = self._record_and_check(work, batch, expected)
                except RuntimeError as error:
                    self._failed.add(work)
                    warnings.warn(
                        f"A stage runs without a CUDA graph: {str(error).splitlines()[0]}",
                        stacklevel=2,
                    )
            return expected

    def _record_and_check(self, work: Work, batch: Batch, expected: Any) -> _Graph:
        # Recorded on other numbers than it is checked on, so that any it has kept will show.
        blank = batch.with_tensors([torch.zeros_like(tensor) for tensor in batch.tensors()])
        blank = tree_map_only(Tensor, Tensor.clone, blank)
        graph = _Graph(tensors_in(blank.carried), *self._recorder.record(partial(work, blank)))
        if not all(map(_same, tensors_in(graph(batch)), tensors_in(expected))):
            raise RuntimeError("its replay did not give the eager result.")
        return graph


def _same(actual: Tensor, expected: Tensor) -> bool:
    return agree(actual, expected) if expected.is_floating_point() else actual.equal(expected)
