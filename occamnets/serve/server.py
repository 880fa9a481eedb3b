"""Answer photos over HTTP, on LitServe. Needs the `serve` extra.

Its HTTP processes decode each upload, so only good images reach the queue. Each worker holds a copy
of the model, and takes all that is waiting as one batch.
"""

import asyncio
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import AsyncGenerator, Callable, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from typing import Annotated, Any

import litserve
import numpy as np
import torch
from fastapi import Depends, HTTPException, Request
from litserve.loops import BatchedLoop
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from occamnets._common.answers import likeliest
from occamnets._common.devices import decoding_workers
from occamnets._common.display import note
from occamnets._common.probe import placement
from occamnets.data.images import open_upload
from occamnets.data.preprocessing import Preprocessing
from occamnets.serve.routers import Cascade, Router
from occamnets.store.run import Run

_IDLE_SECONDS = 0.005


class Uploads:
    """Turns a request into the model's input, or refuses it."""

    def __init__(self, preprocessing: Preprocessing, max_megabytes: int) -> None:
        self._preprocessing, self._max_megabytes = preprocessing, max_megabytes
        self._threads = ThreadPoolExecutor(decoding_workers())

    async def read(self, request: Request) -> np.ndarray:
        try:
            content = await self._content(request)
            return await asyncio.wrap_future(self._threads.submit(self._prepared, content))
        except (ValueError, MultiPartException, ClientDisconnect) as error:
            raise HTTPException(400, str(error)) from error

    def _prepared(self, content: bytes) -> np.ndarray:
        return self._preprocessing(open_upload(content)).numpy()  # a tensor needs shared memory

    async def _content(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        if not request.headers.get("content-type", "").startswith("multipart/form-data"):
            return b"".join([chunk async for chunk in self._chunks(request)])
        form = await MultiPartParser(request.headers, self._chunks(request)).parse()
        files = [value for _, value in form.multi_items() if not isinstance(value, str)]
        if len(files) != 1:
            raise ValueError(f"The form has {len(files)} files. Send one: curl -F file=@photo.jpg")
        with files[0].file as file:
            return file.read()

    async def _chunks(self, request: Request) -> AsyncGenerator[bytes, None]:
        size = 0
        async for chunk in request.stream():
            self._check_size(size := size + len(chunk))
            yield chunk

    def _check_size(self, size: int) -> None:
        if size > self._max_megabytes * 10**6:
            remedy = "Send a smaller photo, or raise --max-megabytes."
            raise HTTPException(413, f"The upload is over {self._max_megabytes} MB. {remedy}")


async def _image_in(request: Request) -> np.ndarray:
    return await request.app.state.uploads.read(request)


class _Loop(BatchedLoop):
    def get_batch_requests(self, *arguments: Any) -> tuple[list, list]:
        batch, timed_out = super().get_batch_requests(*arguments)
        if not batch:  # or an idle worker would keep a core busy
            time.sleep(_IDLE_SECONDS)
        return batch, timed_out


class Worker(litserve.LitAPI):
    """Answers batches, in a process of its own.

    Args:
        load: from a device to a run whose model is a router, or a plain one. It is pickled.
    """

    counts: MutableMapping[int, bytes]  # shared by the workers: what each has answered

    def __init__(self, load: Callable[[str], Run], batch_size: int, top_k: int) -> None:
        super().__init__(batch_size, loop=_Loop())
        self._load, self._top_k, self.threads = load, top_k, torch.get_num_threads()

    def setup(self, device: str) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server stops it, after the last answer
        torch.set_num_threads(self.threads)
        try:
            self._run = self._load(device)
        except (ValueError, OSError) as error:
            sys.exit(f"Error: {error}")
        model = self._run.model
        self._audit = model.audit if isinstance(model, Cascade) and model.audit.share else None
        self._exits = np.zeros(len(model.thresholds) if isinstance(model, Router) else 0, int)
        self._images = self._batches = 0
        self._publish()

    def decode_request(self, request: Annotated[Any, Depends(_image_in)]) -> np.ndarray:
        return request

    @torch.no_grad()
    def predict(self, batch: np.ndarray) -> list[dict[str, Any]]:
        model, images = self._run.model, torch.from_numpy(batch)
        if isinstance(model, Router):
            logits, taken, _ = model(images)
            np.add.at(self._exits, exits := taken.tolist(), 1)
        else:
            logits, exits = model(images.to(*placement(model))), [None] * len(images)
        self._images, self._batches = self._images + len(images), self._batches + 1
        self._publish()
        tops = (
            [{"label": label, "confidence": confidence} for label, confidence in row]
            for row in likeliest(logits, self._run.classes, self._top_k)
        )
        return [top[0] | {"exit": exit, "top": top} for top, exit in zip(tops, exits, strict=True)]

    def _publish(self) -> None:
        own = self._images, self._batches, self._exits, self._audit
        self.counts[os.getpid()] = pickle.dumps(own)

    def stats(self) -> dict[str, Any]:
        """What all of the workers have answered."""
        if not self.counts:
            raise HTTPException(503, "No worker is ready yet.")
        images, batches, exits, audits = zip(*map(pickle.loads, self.counts.values()), strict=True)
        for other in filter(None, audits[1:]):
            audits[0].add(other)
        return {
            "workers": len(images),
            "images": sum(images),
            "batches": sum(batches),
            "exit_rates": (np.sum(exits, axis=0) / max(sum(images), 1)).tolist(),
            "audit": audits[0] and audits[0].to_dict(),
        }


class Server(litserve.LitServer):
    """Runs a worker on each of `devices`, which may repeat."""

    def __init__(self, worker: Worker, uploads: Uploads, devices: Sequence[str]) -> None:
        super().__init__(worker, "cpu", disable_openapi_url=True)  # whose page loads from a CDN
        self.devices, self.app.state.uploads, self._worker = list(devices), uploads, worker
        self.app.get("/stats", dependencies=[Depends(self.setup_auth())])(worker.stats)

    def serve(self, listener: socket.socket) -> None:
        """Answer on `listener` until SIGINT or SIGTERM."""
        self._worker.threads = max(1, torch.get_num_threads() // len(self.devices))
        # For the HTTP processes. It also renews torch's pool, which their threads would race to do.
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _interrupt)
        # uvicorn leaves this off on a socket that it is given, and each answer would wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with multiprocessing.Manager() as manager:
            self._worker.counts = manager.dict()
            self.run(fd=listener.fileno(), log_level="warning", generate_client_file=False)

    def verify_worker_status(self) -> None:
        """LitServe would wait here, and for ever if a worker is killed as it loads."""

    def _start_worker_monitoring(self, manager: Any, http_processes: dict[str, Any]) -> None:
        """Fail once any process ends, upon which `run` stops the others."""
        ends = [each.sentinel for each in (*self.inference_workers, *http_processes.values())]
        while not wait(ends, timeout=0.05):
            if set(self.workers_setup_status.values()) == {"ready"}:
                note("Ready. Press Ctrl+C to stop.")
                wait(ends)
        raise OSError(
            "A worker has stopped. If it printed no error, memory may have run out: lower "
            "--workers or --batch-size."
        )


def _interrupt(*_: object) -> None:
    if multiprocessing.parent_process() is None:  # the forked processes inherit this handler
        raise KeyboardInterrupt
