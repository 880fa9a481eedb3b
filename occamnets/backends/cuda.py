"""Record a step's kernels once for each bucket, and replay them."""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from occamnets._common.probe import agree, tensors_in
from occamnets.backends.step import Batch, Readings, Work

# Every graph holds memory. A step records all of its buckets for this many sizes of image.
MAX_IMAGE_SIZES = 3

_ONE_CAPTURE_AT_A_TIME = threading.Lock()  # torch allows a process no more
_STREAMS_IN_POOL = 32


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
        """Whether `work` can be captured. A failed capture can leave CUDA unusable, so ask first.

        Ask only when the engine is built: during the check, any thread's synchronisation raises.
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
    """Make zeroed inputs, so that a graph that bakes in values fails its check.

    They reuse the memory of a larger graph's inputs, if there is one.
    """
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


_RECORDERS: WeakSet[CudaRecorder] = WeakSet()


class CudaRecorder:
    """Its graphs share one memory pool, and are all freed together.

    Freeing a graph frees the cuBLAS workspace of the stream that it was captured on, which every
    other graph of that stream still uses (pytorch/pytorch#193402). So no graph is let go early, and
    no two recorders share a stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._last_use = torch.cuda.Event()
        with _ONE_CAPTURE_AT_A_TIME:
            if len(_RECORDERS) >= _STREAMS_IN_POOL:
                gc.collect()  # some may be unreachable already
            taken: list[torch.cuda.Stream] = [each._stream for each in _RECORDERS]
            self._stream: torch.cuda.Stream = _stream_other_than(taken, device)
            _RECORDERS.add(self)

    def waits_for_device(self, function: Callable[[], Any]) -> bool:
        with _ONE_CAPTURE_AT_A_TIME, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                function()
            except RuntimeError as error:
                if "synchronizing" not in str(error):
                    raise
                return True
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return False

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        # Not on the capture's stream. That stream's workspace then comes from the graphs' own pool,
        # and stays valid when torch.compile's graphs clear the workspaces of the whole process.
        function()
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        capture = torch.cuda.graph(
            graph, self._pool, self._stream, capture_error_mode="thread_local"
        )
        with (
            _ONE_CAPTURE_AT_A_TIME,
            _no_collection(),
            torch.cuda.device(self._device),
            # A capture begun in inference mode spoils the generator for any begun outside it.
            torch.inference_mode(False),
            capture,
            torch.inference_mode(),
        ):
            outputs = function()
        return graph.replay, outputs

    @contextmanager
    def in_order(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self._device)  # each thread may have its own
        stream.wait_event(self._last_use)
        try:
            yield
        finally:
            self._last_use.record(stream)


def _stream_other_than(taken: list[torch.cuda.Stream], device: torch.device) -> torch.cuda.Stream:
    """torch deals out streams in turn from pools. Other code seldom asks for high priority."""
    for _ in range(_STREAMS_IN_POOL):
        if (stream := torch.cuda.Stream(device, priority=-1)) not in taken:
            return stream
    raise RuntimeError(
        f"At most {_STREAMS_IN_POOL} routers can have CUDA graphs on {device} at once. Delete "
        "those that you no longer use, or build this one without cuda_graphs."
    )


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold another graph, and freeing one is not allowed during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def fetch(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The call that it returns waits for that, and for no later work."""
    if not tensor.is_cuda:
        return tensor.cpu
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return copy

    return wait


class CudaUploader:
    """Copies through pinned memory, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def __call__(self, images: Tensor) -> Callable[[], Tensor]:
        """Starts the copy, and returns a call that waits for it."""
        if images.is_cuda:
            copy = images.detach().to(self._device, copy=True)
            return lambda: copy
        pinned = images.detach()
        if not pinned.is_pinned():  # `pin_memory()` would keep an expanded tensor's strides
            pinned = torch.empty_like(pinned, pin_memory=True).copy_(pinned)
        with torch.cuda.stream(self._stream):
            copy = pinned.to(self._device, non_blocking=True)
        copied = self._stream.record_event()

        def wait() -> Tensor:
            copied.synchronize()
            copy.record_stream(torch.cuda.current_stream(self._device))
            return copy

        return wait
