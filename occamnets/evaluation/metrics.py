"""Score a model overall, and by exit, class, group and factor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import compress
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchmetrics.functional.classification import (
    binary_average_precision,
    binary_calibration_error,
    multiclass_stat_scores,
)

from occamnets._common.inputs import IGNORED, check_batches, check_in_order
from occamnets.evaluation.answers import Contest, ExitAnswers, exit_answers, outcomes_and_contest
from occamnets.evaluation.result import Evaluation, FactorScore, GroupScore, Original

BINS = 15
_LEAST_IN_A_CELL = 10

Key = TypeVar("Key", bound=Hashable)
Column = Sequence[Any] | Tensor


def evaluate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    classes: Sequence[str] | None = None,
    groups: Column | None = None,
    majority: Mapping[str, Column] | None = None,
    conflicting: Column | None = None,
    anomalies: Iterable[Any] | None = None,
) -> Evaluation:
    """Score an OccamNet, a cascade or a plain classifier, on its device and in eval mode.

    Its mode is then put back. A cascade is also timed and scored beside its original.

    Args:
        batches: `(images, labels)`, unshuffled if `groups`, `majority` or `conflicting` is given.
            Labels are class numbers or probabilities. Images labelled -100 are left out.
        classes: the name of each column of the logits. By default, its number.
        groups: each image's group, as a name or a number, or `None` where it is unknown.
        majority: for each factor, such as the background, whether each image has the value that
            is usual for its class in training, or `None` where that is unknown.
        conflicting: whether each image goes against the bias, or `None` where that is unknown.
        anomalies: batches of images of no known class, to be told from those in `batches`.
    """
    check_batches(batches)
    if groups is not None or conflicting is not None or majority:
        check_in_order(batches)
    outcomes, contest = outcomes_and_contest(model, batches)
    if (outcomes.labels == -1).any():
        raise TypeError("evaluate needs batches of (images, labels), not of images alone.")
    if anomalies is not None:
        check_batches(anomalies)
        anomalies = exit_answers(
            model, (b[0] if isinstance(b, tuple | list) else b for b in anomalies)
        )
    counted = outcomes.labels != IGNORED
    if not counted.any():
        raise ValueError(f"Every label is {IGNORED}, which means ignored, so nothing is scored.")

    def kept(name: str, column: Column) -> list[Any]:
        return list(compress(_listed(name, column, len(counted)), counted.tolist()))

    return summarize(
        outcomes.take(counted),
        classes,
        None if groups is None else kept("groups", groups),
        {name: kept(f"majority[{name!r}]", usual) for name, usual in (majority or {}).items()},
        anomalies,
        None if conflicting is None else kept("conflicting", conflicting),
        contest and contest._replace(outcomes=contest.outcomes.take(counted)),
    )


def summarize(
    outcomes: ExitAnswers,
    classes: Sequence[str] | None = None,
    groups: Column | None = None,
    majority: Mapping[str, Column] | None = None,
    anomalies: ExitAnswers | None = None,
    conflicting: Column | None = None,
    contest: Contest | None = None,
) -> Evaluation:
    right, confidence = outcomes.routed(outcomes.right), outcomes.routed(outcomes.confidence)
    names = _class_names(outcomes, classes)
    class_accuracy = _class_accuracy(outcomes, names)
    groups = [None] * len(right) if groups is None else _listed("groups", groups, len(right))
    groups = [None if group is None else str(group) for group in groups]
    pairs = [g and (names[y], g) for y, g in zip(outcomes.labels.tolist(), groups, strict=True)]
    cells = tuple(
        GroupScore(*pair, len(results), fmean(results))
        for pair, results in _results_by([pair or None for pair in pairs], right).items()
    )
    exits = range(len(outcomes.exit_rates))
    return Evaluation(
        images=len(right),
        accuracy=outcomes.accuracy,
        top5_accuracy=float(outcomes.routed(outcomes.in_top_five).double().mean()),
        class_balanced_accuracy=fmean(class_accuracy.values()),
        group_balanced_accuracy=fmean(cell.accuracy for cell in cells) if cells else None,
        worst_group_accuracy=min((cell.accuracy for cell in cells), default=None),
        conflicting_accuracy=_conflicting_accuracy(conflicting, outcomes.labels, groups, right),
        calibration_error=_calibration_error(confidence, right),
        anomaly_average_precision=anomalies and _anomaly_precision(confidence, anomalies),
        class_accuracy=class_accuracy,
        group_accuracy={name: fmean(each) for name, each in _results_by(groups, right).items()},
        class_groups=cells,
        factors={
            name: _factor_score(_listed(f"majority[{name!r}]", usual, len(right)), right)
            for name, usual in (majority or {}).items()
        },
        exit_rates=outcomes.exit_rates,
        exited_accuracy=tuple(_mean(right[outcomes.exit == j].tolist()) for j in exits),
        exit_accuracy=tuple(float(outcomes.right[:, j].double().mean()) for j in exits),
        exit_calibration_error=tuple(
            _calibration_error(outcomes.confidence[:, j], outcomes.right[:, j]) for j in exits
        ),
        gate_calibration_error=tuple(
            _calibration_error(outcomes.gate[:, j], outcomes.right[:, j]) for j in exits
        ),
        original=contest and _original(contest, outcomes, classes),
    )


def _original(contest: Contest, cascade: ExitAnswers, classes: Sequence[str] | None) -> Original:
    own, scores = contest.outcomes, summarize(contest.outcomes, classes)
    was, now = own.routed(own.right), cascade.routed(cascade.right)
    return Original(
        scores.accuracy,
        scores.calibration_error,
        scores.class_accuracy,
        contest.seconds,
        speedup=contest.seconds / contest.cascade_seconds,
        changed=int((own.routed(own.answers) != cascade.routed(cascade.answers)).sum()),
        gained=int((now & ~was).sum()),
        lost=int((was & ~now).sum()),
        verdict=contest.verdict,
    )


def factor_balanced_accuracy(
    factors: Sequence[Iterable[tuple[str, str]]], outcomes: ExitAnswers
) -> float | None:
    """ImageNet-9's "unbiased" score, from the names and values of each image's factors.

    For each factor, the mean accuracy over the pairs of a class and a value that have enough
    images. Then the mean over the factors that have such a pair.
    """
    values, right = list(map(dict, factors)), outcomes.routed(outcomes.right)
    images, means = list(zip(outcomes.labels.tolist(), values, strict=True)), []
    for name in {name for each in values for name in each}:
        pairs = [(y, each[name]) if name in each else None for y, each in images]
        cells = _results_by(pairs, right).values()
        if scores := [fmean(cell) for cell in cells if len(cell) >= _LEAST_IN_A_CELL]:
            means.append(fmean(scores))
    return fmean(means) if means else None


def _class_names(outcomes: ExitAnswers, classes: Sequence[str] | None) -> Sequence[str]:
    needed = 1 + max(1, int(outcomes.labels.max()), int(outcomes.answers.max()))
    if classes is None:
        return [str(number) for number in range(needed)]
    if len(classes) < needed or len(set(classes)) != len(classes):
        raise ValueError("classes must give each column of the logits a name of its own.")
    return classes


def _class_accuracy(outcomes: ExitAnswers, names: Sequence[str]) -> dict[str, float]:
    """From counts, as torchmetrics' macro average would score a class that has no images as 0."""
    answers = outcomes.routed(outcomes.answers)
    counts = multiclass_stat_scores(answers, outcomes.labels, len(names), average=None).tolist()
    return {
        name: hits / images
        for name, (hits, *_, images) in zip(names, counts, strict=True)
        if images
    }


def _factor_score(usual: list[Any], right: Tensor) -> FactorScore:
    results = _results_by(_marks("majority", usual), right)
    many, few = results.get(True, []), results.get(False, [])
    return FactorScore(_mean(many), _mean(few), len(many), len(few))


def _conflicting_accuracy(
    conflicting: Column | None, labels: Tensor, groups: Column, right: Tensor
) -> float | None:
    if conflicting is None:
        return None
    marks = _marks("conflicting", _listed("conflicting", conflicting, len(right)))
    cells = zip(marks, labels.tolist(), groups, strict=True)
    results = _results_by([(y, str(group)) if mark else None for mark, y, group in cells], right)
    return fmean(map(fmean, results.values())) if results else None


def _marks(name: str, column: list[Any]) -> list[Any]:
    if not set(column) <= {True, False, None}:
        raise ValueError(f"{name} takes True, False or None for each image, not factor values.")
    return column


def _calibration_error(probability: Tensor, right: Tensor) -> float:
    # torchmetrics would give a probability of exactly 1 a bin of its own.
    return float(binary_calibration_error(probability.clamp(max=1 - 1e-7), right.long(), BINS))


def _anomaly_precision(confidence: Tensor, anomalies: ExitAnswers) -> float:
    doubt = 1 - torch.cat([confidence, anomalies.routed(anomalies.confidence)]).double()
    return float(binary_average_precision(doubt, torch.arange(len(doubt)) >= len(confidence)))


def _results_by(keys: Sequence[Key | None], right: Tensor) -> dict[Key, list[bool]]:
    results = defaultdict(list)
    for key, result in zip(keys, right.tolist(), strict=True):
        if key is not None:
            results[key].append(result)
    return dict(sorted(results.items()))


def _listed(name: str, column: Column, images: int) -> list[Any]:
    if len(column) != images:
        raise ValueError(
            f"{name} has {len(column):,} entries. Give one for each of the {images:,} images."
        )
    return column.tolist() if isinstance(column, Tensor) else list(column)


def _mean(results: list[bool]) -> float | None:
    return fmean(results) if results else None
