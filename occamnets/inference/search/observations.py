"""One pass over the validation data, through every step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.batches import images_and_labels
from occamnets.inference.engine import Engine

_IGNORED = -100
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

    @property
    def agrees(self) -> Tensor:
        """`(N, E)`: with the last step."""
        return self.answers == self.answers[:, -1:]

    @property
    def right(self) -> Tensor:
        """`(N, E)`. Without labels, the last step's answers are the truth."""
        return self.agrees if self.labels is None else self.answers == self.labels[:, None]

    def take(self, rows: Tensor) -> Observations:
        labels = None if self.labels is None else self.labels[rows]
        return Observations(
            self.probability[rows], self.answers[rows], labels, self.positions[rows]
        )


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
    if truth is not None and (truth == _IGNORED).all():
        raise ValueError(f"Every label is {_IGNORED}, which means ignored. Give the images alone.")
    return seen if truth is None else seen.take(truth != _IGNORED), first_batch


def check_finite(logits: Tensor) -> None:
    if not logits.isfinite().all():
        raise ValueError(
            "The model gave NaN or infinite logits. Check the images, and in float16 try bfloat16."
        )


def read_classes(labels: Any, rows: int, num_classes: int) -> Tensor:
    """`(rows,)` on the host, from class numbers or from probabilities."""
    remedy = "To calibrate on agreement with the model's own answers, give the images alone."
    try:
        # A copy: each tensor from a DataLoader's worker keeps a file open while it lives.
        labels = torch.as_tensor(labels).to("cpu", copy=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"Labels must be class numbers, not {labels!r:.40}. {remedy}") from error
    if labels.shape == (rows, num_classes):
        return labels.float().argmax(dim=1)
    if labels.shape != (rows,) or labels.is_floating_point():
        raise ValueError(
            f"Labels must be integer classes of shape ({rows},) or probabilities of shape "
            f"({rows}, {num_classes}), not {labels.dtype} of shape {tuple(labels.shape)}. {remedy}"
        )
    labels = labels.long()
    outside = labels[((labels < 0) | (labels >= num_classes)) & (labels != _IGNORED)]
    if len(outside):
        raise ValueError(
            f"The label {int(outside[0])} is out of range: the model has {num_classes} classes, 0 "
            f"to {num_classes - 1}. {remedy}"
        )
    return labels
