"""One pass over the validation data, through every exit."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets.inference.engine import Engine
from occamnets.inference.inputs import images_and_labels
from occamnets.model.routing import gate_probability

_IGNORED = -100


class Observations(NamedTuple):
    """Of N images at E exits, on the host. Exit 0's column is filler."""

    probability: Tensor  # (N, E), from the gates
    right: Tensor  # (N, E)
    labelled: bool
    first_batch: Tensor


@torch.inference_mode()
def observe(engine: Engine, batches: Iterable[Any]) -> Observations:
    probabilities, rights, labelled, first_batch = [], [], set(), None
    for images, labels in map(images_and_labels, batches):
        if len(images) == 0:
            continue
        batch, answers, gate_logits = engine.enter(images), [], []
        first_batch = batch.carried[0].clone() if first_batch is None else first_batch
        for step in engine.steps:
            (logits, gate_logit), batch = step(batch)
            answers.append(logits.argmax(dim=1))
            gate_logits.append(gate_logit)
        if not logits.isfinite().all():
            raise ValueError(
                "The last exit gave NaN or infinite logits. Check the images, and in float16 try "
                "bfloat16."
            )
        labelled.add(labels is not None)
        truth = (answers[-1] if labels is None else _classes(labels, logits.shape)).cpu()
        counted = truth != _IGNORED
        rights.append((torch.stack(answers, dim=1).cpu() == truth[:, None])[counted])
        probabilities.append(gate_probability(torch.stack(gate_logits, dim=1)).cpu()[counted])
    if first_batch is None:
        raise ValueError(
            "The batches hold no image to calibrate on. If they are an iterator that has been used "
            "up, make it again."
        )
    if not any(map(len, rights)):
        raise ValueError(f"Every label is {_IGNORED}, which means ignored. Give the images alone.")
    if len(labelled) > 1:
        raise ValueError("Only some batches have labels. Give them with all, or with none.")
    probability, right = (F.pad(torch.cat(parts), (1, 0)) for parts in (probabilities, rights))
    return Observations(probability, right, labelled.pop(), first_batch)


def _classes(labels: Any, logits_shape: torch.Size) -> Tensor:
    rows, num_classes = logits_shape
    remedy = "To calibrate on agreement with the last exit, give the images alone."
    try:
        labels = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"Labels must be class numbers, not {labels!r:.40}. {remedy}") from error
    if labels.shape == logits_shape:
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
