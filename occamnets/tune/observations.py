"""One pass over the validation data, through every step."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.batches import images_and_labels
from occamnets._common.labels import IGNORED, read_classes
from occamnets.serve.engine import Engine

NO_IMAGES = (
    "The batches hold no image to calibrate on. If they are an iterator that has been used up, "
    "make it again."
)
# Confidences at these take the place of the logits, which would fill memory at many classes.
TEMPERATURES = [2 ** (i / 4) for i in range(-12, 25)]


class Observations(NamedTuple):
    """Of N images at an engine's E steps, on the host."""

    probability: Tensor  # (N, E), from the gates
    answers: Tensor  # (N, E)
    labels: Tensor | None  # (N,)
    positions: Tensor  # (N,), among all the images that were given
    groups: Tensor | None = None  # (N,), from 0, of a class in a group; -1 where that is unknown
    confidences: Tensor | None = None  # (N, E, T): the answer's probability at each temperature
    backing: Tensor | None = None  # (N, E): the last step's probability for the answer
    sources: Tensor | None = None  # (N,), ascending: images with one number are not independent

    @property
    def agrees(self) -> Tensor:
        """`(N, E)`: with the last step."""
        return self.answers == self.answers[:, -1:]

    @property
    def right(self) -> Tensor:
        """`(N, E)`. Without labels, the last step's answers are the truth."""
        return self.agrees if self.labels is None else self.answers == self.labels[:, None]

    @property
    def classes(self) -> Tensor:
        """`(N,)`. Without labels, the last step's answers."""
        return self.answers[:, -1] if self.labels is None else self.labels

    @property
    def class_numbers(self) -> Tensor:
        """`(N,)`, from 0 and with no gaps."""
        return self.classes.unique(return_inverse=True)[1]

    @property
    def parts(self) -> Tensor:
        """`(N,)`, from 0: a number for each class or, with groups, each class in each group."""
        return self.class_numbers if self.groups is None else self.groups

    @property
    def source_numbers(self) -> Tensor:
        """`(N,)`. Without sources, every image is its own."""
        if self.sources is None:
            return torch.arange(len(self.answers), device="cpu")
        return self.sources

    def by_source(self, sources: Tensor) -> Observations:
        """With these `(N,)` sources, in their order, and without the images that have -1."""
        order = sources.argsort(stable=True)
        return self._replace(sources=sources).take(order[sources[order] >= 0])

    def take(self, rows: Tensor | slice) -> Observations:
        return Observations._make(None if field is None else field[rows] for field in self)


def at_exits(by_step: Tensor, exits: Tensor) -> Tensor:
    """From `(N, E)`, each image's entry at the step where it left."""
    return by_step.take_along_dim(exits[:, None], dim=1)[:, 0]


def harmed_and_helped(right: Tensor, exits: Tensor) -> tuple[Tensor, Tensor]:
    """`(N,)` each: whether leaving at `exits` spoils the last step's answer, or corrects it."""
    was, now = right[:, -1], at_exits(right, exits)
    return was & ~now, ~was & now


def observe(engine: Engine, batches: Iterable[Any]) -> tuple[Observations, Tensor]:
    """Each different image that is not labelled as ignored, with its checksum as its source.

    Their order is thus random, and the same however the batches are shuffled. Also returns the
    first batch's images.
    """
    parts, truths, keys, first_batch = [], [], [], None
    for images, labels in map(images_and_labels, batches):
        if len(images) == 0:
            continue
        first_batch = images.detach().clone() if first_batch is None else first_batch
        keys += checksums(images)
        logits, probability = engine.run_every_step(images)
        check_finite(logits[:, -1])
        parts.append([each.cpu() for each in (probability, *_summary(logits.float()))])
        if labels is not None:
            truths.append(read_classes(labels, len(images), engine.num_classes))
    if first_batch is None:
        raise ValueError(NO_IMAGES)
    if 0 < len(truths) < len(parts):
        raise ValueError("Only some batches have labels. Give them with all, or with none.")
    probability, answers, confidences, backing = map(torch.cat, zip(*parts, strict=True))
    positions = torch.arange(len(answers), device="cpu")
    truth = torch.cat(truths) if truths else None
    seen = Observations(probability, answers, truth, positions, None, confidences, backing)
    if truth is not None and (truth == IGNORED).all():
        raise ValueError(f"Every label is {IGNORED}, which means ignored. Give the images alone.")
    counted = positions if truth is None else positions[truth != IGNORED]
    first_copies = {keys[position]: position for position in reversed(counted.tolist())}
    seen = seen.take(positions[list(first_copies.values())])
    return seen.by_source(positions.new_tensor(list(first_copies))), first_batch


def _summary(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `answers`, `confidences` and `backing` of `(B, E, C)` logits."""
    answers = logits.argmax(dim=2)
    confidences = [(logits / each).softmax(dim=2).amax(dim=2) for each in TEMPERATURES]
    return answers, torch.stack(confidences, dim=2), logits[:, -1].softmax(dim=1).gather(1, answers)


def checksums(images: Tensor) -> list[int]:
    pixels = images.detach().cpu().contiguous().view(torch.uint8).numpy()
    return [zlib.crc32(image.data) for image in pixels]


def check_finite(logits: Tensor) -> None:
    if not logits.isfinite().all():
        raise ValueError(
            "The model gave NaN or infinite logits. Check the images, and in float16 try bfloat16."
        )
