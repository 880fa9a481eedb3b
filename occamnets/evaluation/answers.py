"""Run a model on labelled images, and keep what each exit made of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.answers import exit_rates, exits_taken, first_met, gate_probability
from occamnets._common.inputs import images_and_labels, read_classes
from occamnets._common.probe import check_single_label, evaluating, logits_of, placement
from occamnets.model.net import OccamNet
from occamnets.serve.engine import by_thresholds
from occamnets.serve.routers import Cascade
from occamnets.tune.timing import time_in_turn


class ExitAnswers(NamedTuple):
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

    def take(self, rows: Tensor) -> ExitAnswers:
        return ExitAnswers(*(each[rows] for each in self))

    @classmethod
    def join(cls, parts: Iterable[ExitAnswers]) -> ExitAnswers:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def exit_answers(model: nn.Module, batches: Iterable[Any]) -> ExitAnswers:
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
    return ExitAnswers.join(parts)


def _of_batch(model: nn.Module, images: Tensor, labels: Any) -> ExitAnswers:
    if isinstance(model, Cascade):
        logits, gate = (each.cpu() for each in model.run_every_step(images))
        return _outcomes(logits, labels, gate, first_met(gate, torch.tensor(model.thresholds)))
    images = images.to(*placement(model))
    if not isinstance(model, OccamNet):
        return plain_answers(logits_of(model(images)), labels)
    output = model.forward_exits(images)
    gate = gate_probability(output.gate_logits)
    logits = output.exit_logits / model.temperatures[:, None]
    return _outcomes(logits, labels, gate, exits_taken(gate, model.thresholds))


def plain_answers(logits: Tensor, labels: Any) -> ExitAnswers:
    exit = torch.zeros(len(logits), dtype=torch.long)
    return _outcomes(logits[:, None], labels, torch.ones(len(logits), 1), exit)


def _outcomes(logits: Tensor, labels: Any, gate: Tensor, exit: Tensor) -> ExitAnswers:
    scores = logits.float().softmax(dim=2).cpu()
    if not scores.isfinite().all():
        raise ValueError("The model's output holds NaN or infinity. Check its weights and input.")
    rows, _, classes = scores.shape
    labels = torch.full((rows,), -1) if labels is None else read_classes(labels, rows, classes)
    top = scores.topk(min(5, classes), dim=2).indices
    in_top_five = (top == labels[:, None, None]).any(dim=2)
    confidence, answers = scores.max(dim=2)
    return ExitAnswers(labels, answers, confidence, in_top_five, gate.cpu(), exit.cpu())


class Contest(NamedTuple):
    outcomes: ExitAnswers  # the original's
    seconds: float  # for an image, as is the next
    cascade_seconds: float
    verdict: str


def outcomes_and_contest(
    model: nn.Module, batches: Iterable[Any]
) -> tuple[ExitAnswers, Contest | None]:
    """Reads the batches once. Only a cascade that has its original gives a contest."""
    if not isinstance(model, Cascade) or (original := model.original()) is None:
        return exit_answers(model, batches), None
    parts: list[ExitAnswers] = []
    logits: dict[Cascade, Tensor] = {}
    seconds: dict[Cascade, float] = defaultdict(float)

    def run(router: Cascade, images: Tensor) -> None:
        """Past the audit, which is for images in service."""
        logits[router] = router.engine.route(images, by_thresholds(router.thresholds)).logits

    def timing() -> Iterator[tuple[Tensor, Any]]:
        for images, labels in map(images_and_labels, batches):
            yield images, labels
            if len(images):
                runs = {router: partial(run, router, images) for router in (original, model)}
                times = time_in_turn(
                    runs, model.engine.device, warmup=int(not parts), repeats=1, progress=False
                )
                for router, each in times.items():
                    seconds[router] += each
                parts.append(plain_answers(logits[original], labels))

    outcomes = exit_answers(model, timing())
    images = len(outcomes.labels)
    return outcomes, Contest(
        ExitAnswers.join(parts),
        seconds[original] / images,
        seconds[model] / images,
        model.report.verdict,
    )
