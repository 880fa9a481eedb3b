"""All of inference that needs CUDA: capturing graphs, and copies that run beside the compute."""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

_ONE_CAPTURE_AT_A_TIME = threading.Lock()  # torch allows a process no more
_STREAMS_IN_POOL = 32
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


def send(positions: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the kernels that are queued there, as a copy from unpinned memory may."""
    if device.type == "cuda" and positions.is_cpu:
        return positions.pin_memory().to(device, non_blocking=True)
    return positions.to(device)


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
