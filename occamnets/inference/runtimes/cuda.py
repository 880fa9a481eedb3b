"""All of inference that needs CUDA: capturing graphs, and copying images beside the compute."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_ONE_CAPTURE_AT_A_TIME = threading.Lock()  # torch allows a process no more


class CudaRecorder:
    """Its graphs share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._last_use = torch.cuda.Event()

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        try:
            with _ONE_CAPTURE_AT_A_TIME:
                return self._capture(function)
        except RuntimeError:
            self._pool = torch.cuda.graph_pool_handle()  # the old one may count as still in use
            raise

    def _capture(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        # The outer block also gives the caller's stream back if a capture fails.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            function()  # libraries set up their workspace on a stream at first use
            capture = torch.cuda.graph(
                graph, self._pool, self._stream, capture_error_mode="thread_local"
            )
            # A capture begun in inference mode spoils the generator for any begun outside it.
            with torch.inference_mode(False), capture, torch.inference_mode():
                outputs = function()
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return graph.replay, outputs

    @contextmanager
    def in_order(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self._device)  # each thread may have its own
        stream.wait_event(self._last_use)
        try:
            yield
        finally:
            self._last_use.record(stream)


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
