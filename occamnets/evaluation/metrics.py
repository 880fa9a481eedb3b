"""Score a model overall, and by exit, class, group and factor."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.functional import classification

from occamnets._common.inputs import (
    IGNORED,
    Column,
    check_batches,
    check_in_order,
    check_one_each,
    images_and_labels,
)
from occamnets.evaluation.answers import ExitAnswers, exit_answers
from occamnets.evaluation.result import Evaluation, FactorScore, GroupScore, Original
from occamnets.serve.routers import Cascade
from occamnets.tune.measure import time_in_turn

BINS = 15
_LEAST_IN_A_CELL = 10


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
    """Score an OccamNet, a cascade or a plain classifier: overall, and by exit, class and group.

    ```python
    scores = occamnets.evaluation.evaluate(model, test_loader, groups=backgrounds)
    print(scores.worst_group_accuracy)
    ```

    Args:
        model: It runs on its own device and in eval mode, and then gets its mode back. A cascade is
            also timed and scored beside its original model.
        batches: Batches of `(images, labels)`, unshuffled if `groups`, `majority` or `conflicting`
            is given. Labels are class numbers or probabilities, and -100 leaves an image out.
        classes: The class names. By default, their numbers.
        groups: Each image's group, as a name, a number or `None`.
        majority: For each factor, such as the background, whether each image has the value that is
            usual for its class in training. `None` is unknown.
        conflicting: Whether each image is bias-conflicting. `None` is unknown.
        anomalies: Batches of images of no known class, to score how well low confidence finds them.
    """
    check_batches(batches)
    if groups is not None or conflicting is not None or majority:
        check_in_order(batches)
    answers, original = answers_and_original(model, batches, classes)
    if (answers.labels == -1).any():
        raise TypeError("evaluate needs batches of (images, labels), not of images alone.")
    if anomalies is not None:
        check_batches(anomalies)
        images = (batch[0] if isinstance(batch, tuple | list) else batch for batch in anomalies)
        anomalies = exit_answers(model, images)
    return summarize(answers, classes, groups, majority, anomalies, conflicting, original, model)


def answers_and_original(
    model: nn.Module, batches: Iterable[Any], classes: Sequence[str] | None
) -> tuple[ExitAnswers, Original | None]:
    """Collect a model's answers. If it is a cascade, also score and time its original, if kept."""
    if not isinstance(model, Cascade) or (original := model.original()) is None:
        return exit_answers(model, batches), None
    parts: list[ExitAnswers] = []
    logits: dict[Cascade, Tensor] = {}
    seconds: dict[Cascade, float] = defaultdict(float)

    def run(router: Cascade, images: Tensor) -> None:
        """Call the engine itself, since the audit is only for images in service."""
        logits[router] = router.engine.route(images).logits

    def timed_batches() -> Iterator[tuple[Tensor, Any]]:
        """Time both on each batch as it passes, since `batches` may serve only once."""
        for images, labels in map(images_and_labels, batches):
            yield images, labels
            if len(images):
                runs = {router: partial(run, router, images) for router in (original, model)}
                times = time_in_turn(
                    runs, model.engine.device, warmup=int(not parts), repeats=1, progress=False
                )
                for router, each in times.items():
                    seconds[router] += each
                parts.append(ExitAnswers.of(logits[original][:, None], labels))

    answers = exit_answers(model, timed_batches())
    own = ExitAnswers.join(parts)
    scores, changed = summarize(own, classes), own.answers[:, 0] != answers.routed(answers.answers)
    return answers, Original(
        scores.accuracy,
        scores.calibration_error,
        scores.class_accuracy,
        seconds[original] / len(own.labels),
        seconds[original] / seconds[model],
        int(changed[own.labels != IGNORED].sum()),
        *answers.gained_and_lost(own),
        model.report.verdict,
    )


def summarize(
    answers: ExitAnswers,
    classes: Sequence[str] | None = None,
    groups: Column | None = None,
    majority: Mapping[str, Column] | None = None,
    anomalies: ExitAnswers | None = None,
    conflicting: Column | None = None,
    original: Original | None = None,
    model: nn.Module | None = None,
) -> Evaluation:
    """Score answers that are already collected. The arguments are as for `evaluate`."""
    if not (counted := answers.labels != IGNORED).any():
        raise ValueError(f"Every label is {IGNORED}, which means ignored, so nothing is scored.")
    answers = answers.take(counted)
    right, confidence = answers.routed(answers.right), answers.routed(answers.confidence)
    labels, names = answers.labels.tolist(), _class_names(answers, classes)
    class_accuracy = {names[label]: score for label, score in _accuracy_by(labels, right).items()}
    groups = [None if g is None else str(g) for g in _entries("groups", groups, counted)]
    pairs = [(names[y], group) if group else None for y, group in zip(labels, groups, strict=True)]
    cells = [GroupScore(y, g, len(r), fmean(r)) for (y, g), r in _results_by(pairs, right).items()]
    marks = _marks("conflicting", _entries("conflicting", conflicting, counted))
    against = [(y, str(g)) if m else None for m, y, g in zip(marks, labels, groups, strict=True)]
    exits = range(len(answers.exit_rates))

    def error_by_exit(probability: Tensor) -> tuple[float, ...]:
        return tuple(_calibration_error(probability[:, j], answers.right[:, j]) for j in exits)

    return Evaluation(
        images=len(right),
        accuracy=answers.accuracy,
        top5_accuracy=float(answers.routed(answers.in_top_five).double().mean()),
        class_balanced_accuracy=fmean(class_accuracy.values()),
        group_balanced_accuracy=_mean([cell.accuracy for cell in cells]),
        worst_group_accuracy=min((cell.accuracy for cell in cells), default=None),
        conflicting_accuracy=_mean(_accuracy_by(against, right).values()),
        calibration_error=_calibration_error(confidence, right),
        anomaly_average_precision=anomalies and _anomaly_precision(confidence, anomalies),
        class_accuracy=class_accuracy,
        group_accuracy=_accuracy_by(groups, right),
        class_groups=tuple(cells),
        factors={
            name: _factor_score(_entries(f"majority[{name!r}]", usual, counted), right)
            for name, usual in (majority or {}).items()
        },
        exit_rates=answers.exit_rates,
        exited_accuracy=tuple(map(_accuracy_by(answers.exit.tolist(), right).get, exits)),
        exit_accuracy=tuple(float(answers.right[:, j].double().mean()) for j in exits),
        exit_calibration_error=error_by_exit(answers.confidence),
        gate_calibration_error=error_by_exit(answers.gate),
        original=original,
        steps=tuple(map(str, model.steps)) if isinstance(model, Cascade) else (),
    )


def factor_balanced_accuracy(
    factors: Sequence[Iterable[tuple[str, str]]], answers: ExitAnswers
) -> float | None:
    """Compute ImageNet-9's "unbiased" score from the names and values of each image's factors.

    For each factor, it takes the mean accuracy over the pairs of a class and a value that have
    enough images. Then it takes the mean over the factors that have such a pair.
    """
    values, right = list(map(dict, factors)), answers.routed(answers.right)
    images, means = list(zip(answers.labels.tolist(), values, strict=True)), []
    for name in {name for each in values for name in each}:
        pairs = [(y, each[name]) if name in each else None for y, each in images]
        cells = _results_by(pairs, right).values()
        if scores := [fmean(cell) for cell in cells if len(cell) >= _LEAST_IN_A_CELL]:
            means.append(fmean(scores))
    return _mean(means)


def _class_names(answers: ExitAnswers, classes: Sequence[str] | None) -> Sequence[str]:
    needed = 1 + max(1, int(answers.labels.max()), int(answers.answers.max()))
    if classes is None:
        return [str(number) for number in range(needed)]
    if len(classes) < needed or len(set(classes)) != len(classes):
        raise ValueError("classes must give each of the model's classes a name of its own.")
    return classes


def _factor_score(usual: list[Any], right: Tensor) -> FactorScore:
    results = _results_by(_marks("majority", usual), right)
    many, few = results.get(True, []), results.get(False, [])
    return FactorScore(_mean(many), _mean(few), len(many), len(few))


def _calibration_error(probability: Tensor, right: Tensor) -> float:
    probability = probability.clamp(max=1 - 1e-7)  # torchmetrics gives exactly 1 a bin of its own
    return float(classification.binary_calibration_error(probability, right.long(), BINS))


def _anomaly_precision(confidence: Tensor, anomalies: ExitAnswers) -> float:
    doubt = 1 - torch.cat([confidence, anomalies.routed(anomalies.confidence)]).double()
    is_anomaly = torch.arange(len(doubt)) >= len(confidence)
    return float(classification.binary_average_precision(doubt, is_anomaly))


def _results_by(keys: Sequence[Any], right: Tensor) -> dict[Any, list[bool]]:
    """Divide `right` by each image's key, in the keys' order. An image with None is left out."""
    results = defaultdict(list)
    for key, result in zip(keys, right.tolist(), strict=True):
        if key is not None:
            results[key].append(result)
    return dict(sorted(results.items()))


def _accuracy_by(keys: Sequence[Any], right: Tensor) -> dict[Any, float]:
    return {key: fmean(results) for key, results in _results_by(keys, right).items()}


def _entries(name: str, column: Column | None, counted: Tensor) -> list[Any]:
    """List a column's entries for the images that count, or None for each if there is no column."""
    column = [None] * len(counted) if column is None else column
    check_one_each(column, name, len(counted))
    entries = column.tolist() if isinstance(column, Tensor) else column
    return list(compress(entries, counted.tolist()))


def _marks(name: str, column: list[Any]) -> list[Any]:
    if not set(column) <= {True, False, None}:
        raise ValueError(f"{name} takes True, False or None for each image, not factor values.")
    return column


def _mean(values: Collection[float]) -> float | None:
    return fmean(values) if values else None
