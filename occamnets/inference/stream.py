"""Route a stream of batches, pooling their survivors so that deep stages run full."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from occamnets._common.batches import images_and_labels
from occamnets.inference.batch import Batch
from occamnets.inference.engine import Engine, Rule
from occamnets.inference.prediction import Prediction
from occamnets.inference.runtimes.cuda import CudaUploader

DEFAULT_WAIT = 8

# Starts to copy images to the device, and returns a call that waits for the copy.
Upload = Callable[[Tensor], Callable[[], Tensor]]


def stream(
    engine: Engine, rule: Rule, batches: Iterable[Any], max_wait: int
) -> Iterator[Prediction]:
    """Each batch's result comes before more than `max_wait` later batches have been read."""
    source: Iterator[Tensor] = (images_and_labels(batch)[0] for batch in batches)
    if max_wait > 0 and (upload := _uploader(engine.device)):
        source, max_wait = _one_ahead(source, upload), max_wait - 1
    pipeline = _Pipeline(engine, rule)
    while True:
        try:
            pipeline.add(next(source))
        except StopIteration:
            break
        except Exception:  # the batches before a bad one still get their results
            yield from pipeline.results(may_wait=0)
            raise
        yield from pipeline.results(may_wait=max_wait)
    yield from pipeline.results(may_wait=0)


def _uploader(device: torch.device) -> Upload | None:
    return CudaUploader(device) if device.type == "cuda" else None


def _one_ahead(source: Iterator[Tensor], upload: Upload) -> Iterator[Tensor]:
    """Each batch is copied while the one before it is computed."""
    arrived: list[Tensor] = []
    try:
        for images in source:
            wait = upload(images)
            if arrived:
                yield arrived.pop()
            arrived.append(wait())  # before the source gets the chance to reuse its buffer
    except Exception:
        yield from arrived
        raise
    yield from arrived


class _Pool:
    """The rows that wait for one step, oldest first, each with its number in the stream."""

    def __init__(self) -> None:
        self._batches: list[Batch] = []
        self.numbers = torch.zeros(0, dtype=torch.long, device="cpu")

    def add(self, batch: Batch, numbers: Tensor) -> None:
        if batch.rows:
            self._batches.append(batch)
            self.numbers = torch.cat([self.numbers, numbers])

    def take(self, limit: int) -> tuple[Batch, Tensor]:
        joined = Batch.join(self._batches)
        numbers, self.numbers = self.numbers[:limit], self.numbers[limit:]
        self._batches = [joined.take(range(limit, joined.rows))] if limit < joined.rows else []
        return joined.resized(len(numbers)), numbers

    def has_rows_before(self, number: int) -> bool:
        return len(self.numbers) > 0 and int(self.numbers[0]) < number


class _Pipeline:
    def __init__(self, engine: Engine, rule: Rule) -> None:
        self._engine = engine
        self._rule = rule
        self._pools = [_Pool() for _ in engine.steps[1:]]
        self._full = 1  # rows in the largest batch so far
        self._image_size: tuple[int, ...] = ()
        # The batches whose results are not out yet: their rows' numbers, and their answers.
        self._open: deque[range] = deque()
        self._answers = engine.blank(0)
        self._next_number = 0

    @torch.inference_mode()
    def add(self, images: Tensor) -> None:
        batch = self._engine.enter(images)
        if batch.image_size != self._image_size:  # such rows cannot share a pool
            self._drain(before=self._next_number)
            self._image_size = batch.image_size
        outcome = self._engine.steps[0](batch) if batch.rows else None
        start, self._next_number = self._next_number, self._next_number + batch.rows
        self._open.append(range(start, self._next_number))
        self._full = max(self._full, batch.rows)
        blank = self._engine.blank(batch.rows)
        self._answers = Prediction(*map(torch.cat, zip(self._answers, blank, strict=True)))
        if outcome is not None:
            readings, after = outcome
            if _shares_memory(after, images):  # which its owner may overwrite while rows wait
                after = tree_map_only(Tensor, Tensor.clone, after)
            numbers = torch.arange(start, self._next_number, device="cpu")
            self._pass_on(0, readings, after, numbers)

    def results(self, may_wait: int) -> Iterator[Prediction]:
        """Of all but the latest `may_wait` batches, and of any of those that are done."""
        due = len(self._open) - may_wait
        self._drain(before=self._open[due - 1].stop if due > 0 else 0)
        while self._open and not any(p.has_rows_before(self._open[0].stop) for p in self._pools):
            rows = len(self._open.popleft())
            result = Prediction(*(answers[:rows].clone() for answers in self._answers))
            self._answers = Prediction(*(answers[rows:] for answers in self._answers))
            yield result

    @torch.inference_mode()
    def _drain(self, before: int) -> None:
        """Run every pool that is full, or holds a row numbered below `before`."""
        for position, pool in enumerate(self._pools, start=1):
            while len(pool.numbers) >= self._full or pool.has_rows_before(before):
                batch, numbers = pool.take(self._full)
                self._pass_on(position, *self._engine.steps[position](batch), numbers)

    def _pass_on(self, position: int, readings: Any, batch: Batch, numbers: Tensor) -> None:
        first, step = self._open[0].start, self._engine.steps[position]
        survivors, places = self._engine.decide(
            step, readings, batch, numbers - first, self._rule, self._answers
        )
        if position < len(self._pools):
            self._pools[position].add(survivors, places + first)


def _shares_memory(batch: Batch, images: Tensor) -> bool:
    address = images.untyped_storage().data_ptr()
    return any(tensor.untyped_storage().data_ptr() == address for tensor in batch.tensors())
