"""`occamnets evaluate`: score a run on labelled image files."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from occamnets._common.progress import with_progress
from occamnets.data.dataset import read_splits, usable_images
from occamnets.data.groups import bias_conflicting, in_majority
from occamnets.data.samples import DataSource, Sample
from occamnets.evaluation.metrics import factor_balanced_accuracy, summarize
from occamnets.evaluation.outcomes import Outcomes, outcomes_of
from occamnets.evaluation.result import Evaluation
from occamnets.jobs.splits import choose_split, labelled_batches, unlabelled_batches
from occamnets.runs.run import Run


class Scored(NamedTuple):
    split: str
    samples: list[Sample]
    outcomes: Outcomes
    evaluation: Evaluation
    majority_from: str | None
    """The split that told each class's usual values, if the images have factors or groups."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "majority_from": self.majority_from,
            **self.evaluation.to_dict(),
            "factor_balanced_accuracy": factor_balanced_accuracy(
                [sample.factors for sample in self.samples], self.outcomes
            ),
        }


def evaluate(
    run: Run,
    data: DataSource,
    split: str | None,
    anomalies: Path | None,
    batch_size: int,
    workers: int,
) -> Scored:
    split, samples = choose_split(run, data, split)
    batches = labelled_batches(run, samples, batch_size, workers)
    odd = None
    if anomalies is not None:
        paths = usable_images([anomalies], data.skip_bad_files)
        odd = unlabelled_batches(run, paths, batch_size, workers)
    majority_from, usual = _usual_samples(data, split, samples)
    outcomes = outcomes_of(run.model, with_progress(batches, "Evaluating"))
    evaluation = summarize(
        outcomes,
        run.classes,
        [sample.group for sample in samples],
        in_majority(samples, usual),
        None if odd is None else outcomes_of(run.model, with_progress(odd, "Scoring anomalies")),
        bias_conflicting(samples, usual),
    )
    return Scored(split, samples, outcomes, evaluation, majority_from)


def _usual_samples(
    data: DataSource, split: str, samples: list[Sample]
) -> tuple[str | None, list[Sample]]:
    """The split that tells each class's usual values: the training one, if it has these cues."""
    if not any(sample.cues for sample in samples):
        return None, []
    training = read_splits(data, with_test=False).get("train", [])
    return ("train", training) if in_majority(samples, training) else (split, samples)
