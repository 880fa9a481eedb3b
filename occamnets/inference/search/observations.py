"""One pass over the validation data, through every step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.batches import images_and_labels
from occamnets._common.labels import IGNORED, read_classes
from occamnets.inference.engine import Engine

NO_IMAGES = (
    "The batches hold no image to calibrate on. If they are an iterator that has been used up, "
    "make it again."
)


class Observations(NamedTuple):
    """Of N images at an engine's E steps, on the host."""

    probability: Tensor  # (N, E), from the gates
    answers: Tensor  # (N, E)
    labels: Tensor | None  # (N,)
    positions: Tensor  # (N,), among all the images; those labelled as ignored are left out
    groups: Tensor | None = None  # (N,), from 0; -1 for an image whose group is unknown

    @property
    def agrees(self) -> Tensor:
        """`(N, E)`: with the last step."""
        return self.answers == self.answers[:, -1:]

    @property
    def right(self) -> Tensor:
        """`(N, E)`. Without labels, the last step's answers are the truth."""
        return self.agrees if self.labels is None else self.answers == self.labels[:, None]

    def take(self, rows: Tensor) -> Observations:
        return Observations._make(None if field is None else field[rows] for field in self)


def observe(engine: Engine, batches: Iterable[Any]) -> tuple[Observations, Tensor]:
    """Also returns the first batch's images."""
    probabilities, answers, truths, first_batch = [], [], [], None
    for images, labels in map(images_and_labels, batches):
        if len(images) == 0:
            continue
        first_batch = images.detach().clone() if first_batch is None else first_batch
        logits, probability = engine.run_every_step(images)
        check_finite(logits[:, -1])
        probabilities.append(probability.cpu())
        answers.append(logits.argmax(dim=2).cpu())
        if labels is not None:
            truths.append(read_classes(labels, len(images), engine.num_classes))
    if first_batch is None:
        raise ValueError(NO_IMAGES)
    if 0 < len(truths) < len(answers):
        raise ValueError("Only some batches have labels. Give them with all, or with none.")
    positions = torch.arange(sum(map(len, answers)), device="cpu")
    truth = torch.cat(truths) if truths else None
    seen = Observations(torch.cat(probabilities), torch.cat(answers), truth, positions)
    if truth is not None and (truth == IGNORED).all():
        raise ValueError(f"Every label is {IGNORED}, which means ignored. Give the images alone.")
    return seen if truth is None else seen.take(truth != IGNORED), first_batch


def check_finite(logits: Tensor) -> None:
    if not logits.isfinite().all():
        raise ValueError(
            "The model gave NaN or infinite logits. Check the images, and in float16 try bfloat16."
        )
