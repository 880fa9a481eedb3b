"""Accuracy overall, and by exit, class and group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets.backbone.probe import evaluating, placement
from occamnets.model.net import OccamNet
from occamnets.model.routing import choose_exits, exit_rates


class Outcomes(NamedTuple):
    """What happened to each of N images."""

    right: Tensor  # (N, E): whether each exit was right
    exit: Tensor  # (N,): the one that the gates chose

    @property
    def routed_right(self) -> Tensor:
        return self.right.take_along_dim(self.exit[:, None], dim=1)[:, 0]

    @classmethod
    def join(cls, parts: Iterable[Outcomes]) -> Outcomes:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Evaluation:
    """Every figure is a fraction. The lists have one entry for each exit."""

    images: int
    accuracy: float
    exit_rates: tuple[float, ...]
    exit_accuracy: tuple[float, ...]
    """If every image left there."""
    class_accuracy: dict[str, float]
    group_accuracy: dict[str, float]

    def __str__(self) -> str:
        lines = [f"Accuracy: {self.accuracy:.1%} of {self.images:,} images", ""]
        lines.append("exit  leaving  accuracy on all images")
        for j, (rate, accuracy) in enumerate(zip(self.exit_rates, self.exit_accuracy, strict=True)):
            lines.append(f"{j:>4}  {rate:>7.1%}  {accuracy:>22.1%}")
        for title, scores in (("class", self.class_accuracy), ("group", self.group_accuracy)):
            if scores:
                width = max(map(len, [title, *scores]))
                lines += ["", f"{title:<{width}}  accuracy"]
                lines += [f"{name:<{width}}  {score:>8.1%}" for name, score in scores.items()]
        return "\n".join(lines)


def observe(model: OccamNet, batches: Iterable[Any]) -> Outcomes:
    """Run every exit on `(images, labels)` batches."""
    parts = [Outcomes(torch.zeros(0, len(model.exits)).bool(), torch.zeros(0).long())]
    with evaluating(model), torch.no_grad():
        for images, labels in batches:
            output = model.forward_exits(images.to(*placement(model)))
            right = output.exit_logits.argmax(dim=2).cpu() == labels[:, None]
            parts.append(Outcomes(right, choose_exits(output.gate_logits, model.thresholds).cpu()))
    return Outcomes.join(parts)


def summarize(
    outcomes: Outcomes, classes: Sequence[str] = (), groups: Sequence[str | None] = ()
) -> Evaluation:
    """`classes` and `groups`, if given, name each image's."""
    right = outcomes.routed_right.tolist()
    return Evaluation(
        images=len(right),
        accuracy=sum(right) / len(right),
        exit_rates=exit_rates(outcomes.exit, outcomes.right.shape[1]),
        exit_accuracy=tuple(outcomes.right.double().mean(dim=0).tolist()),
        class_accuracy=_accuracy_by(classes, right),
        group_accuracy=_accuracy_by(groups, right),
    )


def _accuracy_by(names: Sequence[str | None], right: list[bool]) -> dict[str, float]:
    results = defaultdict(list)
    for name, result in zip(names, right, strict=False):
        if name is not None:
            results[name].append(result)
    return {name: sum(each) / len(each) for name, each in sorted(results.items())}
