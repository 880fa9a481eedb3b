"""Run a model on labelled images, and keep each exit's answer to each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.answers import (
    exit_rates,
    exits_taken,
    first_met,
    gate_probability,
    probabilities,
    top_class,
)
from occamnets._common.inputs import images_and_labels, read_classes
from occamnets._common.probe import check_one_logit, check_single_label, evaluating, placement
from occamnets.backends.modules import Classifier
from occamnets.model.net import OccamNet
from occamnets.risk.observations import at_exits
from occamnets.serve.routers import Cascade


class ExitAnswers(NamedTuple):
    """What E exits, or a cascade's steps, answered on N images. A plain model has one exit."""

    labels: Tensor  # (N,); -1 for an image that has none, and IGNORED as it was given
    answers: Tensor  # (N, E)
    confidence: Tensor  # (N, E): the answer's softmax score
    in_top_five: Tensor  # (N, E): whether the label is among the five likeliest classes
    gate: Tensor  # (N, E): the gate's probability
    exit: Tensor  # (N,): the one that the gates chose

    @classmethod
    def of(
        cls, logits: Tensor, labels: Any, gate: Tensor | None = None, exit: Tensor | None = None
    ) -> ExitAnswers:
        """Summarise `(N, E, C)` logits. With one exit, no `gate` or `exit` is needed."""
        scores = probabilities(logits).float().cpu()
        if not scores.isfinite().all():
            raise ValueError(
                "The model's output holds NaN or infinity. Check its weights and input."
            )
        (rows, _, width), classes = logits.shape, scores.shape[2]
        labels = torch.full((rows,), -1) if labels is None else read_classes(labels, rows, width)
        in_top_five = (scores.topk(min(5, classes)).indices == labels[:, None, None]).any(dim=2)
        gate = torch.ones(rows, 1) if gate is None else gate.cpu()
        exit = torch.zeros(rows, dtype=torch.long) if exit is None else exit.cpu()
        return cls(labels, top_class(scores), scores.amax(dim=2), in_top_five, gate, exit)

    @classmethod
    def join(cls, parts: Iterable[ExitAnswers]) -> ExitAnswers:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def take(self, rows: Tensor) -> ExitAnswers:
        return ExitAnswers(*(each[rows] for each in self))

    def routed(self, by_exit: Tensor) -> Tensor:
        """From `(N, E)`, pick each image's entry at the exit that it took."""
        return at_exits(by_exit, self.exit)

    @property
    def right(self) -> Tensor:
        return self.answers == self.labels[:, None]

    @property
    def accuracy(self) -> float:
        return float(self.routed(self.right).double().mean())

    @property
    def exit_rates(self) -> tuple[float, ...]:
        """The share of the images that left at each exit. It is empty for a plain model."""
        exits = self.answers.shape[1]
        return exit_rates(self.exit, exits) if exits > 1 else ()

    def gained_and_lost(self, baseline: ExitAnswers) -> tuple[int, int]:
        """Count the images on which only this model is right, and those on which only that is."""
        now, was = self.routed(self.right), baseline.routed(baseline.right)
        return int((now & ~was).sum()), int((was & ~now).sum())


def exit_answers(model: nn.Module, batches: Iterable[Any]) -> ExitAnswers:
    """Run every exit on batches of `(images, labels)`, or of images alone."""
    check_single_label(model)
    with evaluating(model), torch.no_grad():
        pairs = (pair for pair in map(images_and_labels, batches) if len(pair[0]))
        parts = [_of_batch(model, *pair, is_first=i == 0) for i, pair in enumerate(pairs)]
    if not parts:
        raise ValueError("There are no images to evaluate. A generator can be read only once.")
    return ExitAnswers.join(parts)


def _of_batch(model: nn.Module, images: Tensor, labels: Any, is_first: bool) -> ExitAnswers:
    if isinstance(model, Cascade):
        logits, gate = (each.cpu() for each in model.run_every_step(images))
        return ExitAnswers.of(logits, labels, gate, first_met(gate, torch.tensor(model.thresholds)))
    images = images.to(*placement(model))
    if not isinstance(model, OccamNet):
        logits = Classifier(model)(images)
        if logits.shape[1] == 1 and is_first:
            check_one_logit(model, images)
        return ExitAnswers.of(logits[:, None], labels)
    output = model.forward_exits(images)
    gate = gate_probability(output.gate_logits)
    logits = output.exit_logits / model.temperatures[:, None]
    return ExitAnswers.of(logits, labels, gate, exits_taken(gate, model.thresholds))
