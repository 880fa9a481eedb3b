"""One pass over the validation data, through every step."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from occamnets._common.inputs import IGNORED, images_and_labels, read_classes
from occamnets.risk.observations import TEMPERATURES, Observations
from occamnets.serve.engine import Engine

NO_IMAGES = (
    "The batches hold no image to calibrate on. If they are an iterator that has been used up, "
    "make it again."
)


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
