"""Route a stream of batches, pooling their survivors so that deep stages run full."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.inputs import images_and_labels
from occamnets.backends.cuda import CudaUploader, fetch
from occamnets.backends.step import Batch, Readings
from occamnets.serve.engine import Engine, Prediction, Rule

DEFAULT_WAIT = 8

# Starts to copy images to the device, and returns a call that waits for the copy.
Upload = Callable[[Tensor], Callable[[], Tensor]]
# What some rows' next step takes, and then their images if only a later step takes those.
_Inputs = Sequence[Batch]


def stream(
    engine: Engine, rule: Rule, batches: Iterable[Any], max_wait: int
) -> Iterator[Prediction]:
    """Each batch's result comes before more than `max_wait` later batches have been read."""
    source: Iterator[Tensor] = (images_and_labels(batch, uint8=True)[0] for batch in batches)
    upload = _uploader(engine.device) if max_wait > 0 else None
    if upload is not None:
        source, max_wait = _one_ahead(source, upload), max_wait - 1
    pipeline = _Pipeline(engine, rule, overlap=upload is not None)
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
        self._waiting: list[_Inputs] = []
        self.numbers = torch.zeros(0, dtype=torch.long, device="cpu")

    def add(self, inputs: _Inputs, numbers: Tensor) -> None:
        self._waiting.append(inputs)
        self.numbers = torch.cat([self.numbers, numbers])

    def take(self, limit: int) -> tuple[_Inputs, Tensor]:
        joined, rows = [*map(Batch.join, zip(*self._waiting, strict=True))], len(self.numbers)
        numbers, self.numbers = self.numbers[:limit], self.numbers[limit:]
        self._waiting = [[each.take(range(limit, rows)) for each in joined]] if limit < rows else []
        return [each.resized(len(numbers)) for each in joined], numbers


class _Launched(NamedTuple):
    """A step that the device may still be running."""

    position: int
    handed_on: _Inputs
    numbers: Tensor
    probability: Callable[[], Tensor]  # waits for it
    borrowed: Tensor | None  # the source's own images, which it may write over


class _Pipeline:
    """With `overlap`, a step's gate is read once the next step is queued, so the device is busy.

    The images must then be the pipeline's own, since they are read after the source has gone on.
    """

    def __init__(self, engine: Engine, rule: Rule, overlap: bool) -> None:
        self._engine = engine
        self._rule = rule
        self._overlap = overlap
        self._pools = [_Pool() for _ in engine.steps[1:]]
        self._launched: _Launched | None = None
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
            numbers = torch.arange(start, self._next_number, device="cpu")
            self._answer(0, [batch], outcome, numbers, None if self._overlap else images)

    def results(self, may_wait: int) -> Iterator[Prediction]:
        """Of all but the latest `may_wait` batches, and of any of those that are done."""
        due = len(self._open) - may_wait
        self._drain(before=self._open[due - 1].stop if due > 0 else 0)
        while self._open and self._is_done(before=self._open[0].stop):
            rows = len(self._open.popleft())
            result = Prediction(*(answers[:rows].clone() for answers in self._answers))
            self._answers = Prediction(*(answers[rows:] for answers in self._answers))
            yield result

    def _is_done(self, before: int) -> bool:
        waiting = [*self._pools, self._launched]
        return not any(each and _has_rows_before(each.numbers, before) for each in waiting)

    @torch.inference_mode()
    def _drain(self, before: int) -> None:
        """Run every pool that is full, or holds a row numbered below `before`."""
        for position, pool in enumerate(self._pools, start=1):
            if self._launched and _has_rows_before(self._launched.numbers, before):
                self._pool_survivors()
            while len(pool.numbers) >= self._full or _has_rows_before(pool.numbers, before):
                inputs, numbers = pool.take(self._full)
                self._answer(position, inputs, self._engine.steps[position](inputs[0]), numbers)

    def _answer(
        self,
        position: int,
        inputs: _Inputs,
        outcome: tuple[Readings, Batch],
        numbers: Tensor,
        borrowed: Tensor | None = None,
    ) -> None:
        (step, *later), (readings, features) = self._engine.steps[position:], outcome
        places = numbers - self._open[0].start
        probability = self._engine.answer(step, readings, places, self._answers)
        launched = None
        if later:
            handed_on = [features] * (not later[0].takes_images)
            handed_on += [inputs[-1]] * any(each.takes_images for each in later)
            launched = _Launched(position, handed_on, numbers, fetch(probability), borrowed)
        self._pool_survivors()  # of the step before
        self._launched = launched
        if not self._overlap:
            self._pool_survivors()

    def _pool_survivors(self) -> None:
        if self._launched is None:
            return
        (position, inputs, numbers, probability, borrowed), self._launched = self._launched, None
        survivors = self._rule(self._engine.steps[position].number, probability())
        if len(survivors):
            copies = len(survivors) < len(numbers) or _shares_memory(inputs, borrowed)
            inputs = [each.take(survivors) for each in inputs] if copies else inputs
            self._pools[position].add(inputs, numbers[survivors])


def _has_rows_before(numbers: Tensor, number: int) -> bool:
    return len(numbers) > 0 and int(numbers[0]) < number


def _shares_memory(inputs: _Inputs, images: Tensor | None) -> bool:
    if images is None:
        return False
    addresses = {each.untyped_storage().data_ptr() for batch in inputs for each in batch.tensors()}
    return images.untyped_storage().data_ptr() in addresses
