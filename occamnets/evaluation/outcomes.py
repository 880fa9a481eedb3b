"""Run a model on labelled images, and keep what each exit made of each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.batches import images_and_labels
from occamnets._common.labels import read_classes
from occamnets._common.modules import check_single_label, logits_of
from occamnets.backbone.probe import evaluating, placement
from occamnets.model.net import OccamNet
from occamnets.model.routing import exit_rates, exits_taken, first_met, gate_probability
from occamnets.serve.cascade import Cascade


class Outcomes(NamedTuple):
    """For N images and E exits, or steps of a cascade. A plain model counts as one exit."""

    labels: Tensor  # (N,); -1 for an image that has none, and IGNORED as it was given
    answers: Tensor  # (N, E)
    confidence: Tensor  # (N, E): the answer's softmax score
    in_top_five: Tensor  # (N, E): whether the label is
    gate: Tensor  # (N, E): the gate's probability
    exit: Tensor  # (N,): the one that the gates chose

    @property
    def right(self) -> Tensor:
        return self.answers == self.labels[:, None]

    @property
    def num_exits(self) -> int:
        return self.answers.shape[1]

    @property
    def accuracy(self) -> float:
        return float(self.routed(self.right).double().mean())

    @property
    def exit_rates(self) -> tuple[float, ...]:
        """Empty for a plain model."""
        return exit_rates(self.exit, self.num_exits) if self.num_exits > 1 else ()

    def routed(self, by_exit: Tensor) -> Tensor:
        """From `(N, E)`, each image's entry at the exit that it took."""
        return by_exit.take_along_dim(self.exit[:, None], dim=1)[:, 0]

    def take(self, rows: Tensor) -> Outcomes:
        return Outcomes(*(each[rows] for each in self))

    @classmethod
    def join(cls, parts: Iterable[Outcomes]) -> Outcomes:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def outcomes_of(model: nn.Module, batches: Iterable[Any]) -> Outcomes:
    """Run every exit on batches of `(images, labels)`, or of images alone."""
    check_single_label(model)
    with evaluating(model), torch.no_grad():
        parts = [
            _of_batch(model, images, labels)
            for images, labels in map(images_and_labels, batches)
            if len(images)
        ]
    if not parts:
        raise ValueError("There are no images to evaluate. A generator serves only once.")
    return Outcomes.join(parts)


def _of_batch(model: nn.Module, images: Tensor, labels: Any) -> Outcomes:
    if isinstance(model, Cascade):
        logits, gate = (each.cpu() for each in model.run_every_step(images))
        return _outcomes(logits, labels, gate, first_met(gate, torch.tensor(model.thresholds)))
    images = images.to(*placement(model))
    if not isinstance(model, OccamNet):
        return plain_outcomes(logits_of(model(images)), labels)
    output = model.forward_exits(images)
    gate = gate_probability(output.gate_logits)
    logits = output.exit_logits / model.temperatures[:, None]
    return _outcomes(logits, labels, gate, exits_taken(gate, model.thresholds))


def plain_outcomes(logits: Tensor, labels: Any) -> Outcomes:
    exit = torch.zeros(len(logits), dtype=torch.long)
    return _outcomes(logits[:, None], labels, torch.ones(len(logits), 1), exit)


def _outcomes(logits: Tensor, labels: Any, gate: Tensor, exit: Tensor) -> Outcomes:
    scores = logits.float().softmax(dim=2).cpu()
    if not scores.isfinite().all():
        raise ValueError("The model's output holds NaN or infinity. Check its weights and input.")
    rows, _, classes = scores.shape
    labels = torch.full((rows,), -1) if labels is None else read_classes(labels, rows, classes)
    top = scores.topk(min(5, classes), dim=2).indices
    in_top_five = (top == labels[:, None, None]).any(dim=2)
    confidence, answers = scores.max(dim=2)
    return Outcomes(labels, answers, confidence, in_top_five, gate.cpu(), exit.cpu())
