"""`occamnets evaluate`: score a run on labelled image files."""

from pathlib import Path
from typing import Any, NamedTuple

from occamnets._common.devices import default_workers
from occamnets._common.display import note, with_progress
from occamnets.commands import common
from occamnets.data.dataset import read_splits
from occamnets.data.images import find_images
from occamnets.data.samples import (
    UNSPLIT,
    CueCounts,
    DataSource,
    Sample,
    bias_conflicting,
    count_cues,
    in_majority,
    spelled_as,
)
from occamnets.evaluation.answers import ExitAnswers, exit_answers, outcomes_and_contest
from occamnets.evaluation.metrics import factor_balanced_accuracy, summarize
from occamnets.evaluation.photos import (
    Photos,
    labelled_batches,
    samples_to_score,
    unlabelled_batches,
    with_hashes,
)
from occamnets.evaluation.result import Evaluation
from occamnets.serve.routers import Cascade
from occamnets.sources.opening import open_model
from occamnets.store.run import Run


class Scored(NamedTuple):
    split: str
    samples: list[Sample]
    outcomes: ExitAnswers
    evaluation: Evaluation
    cues: CueCounts
    """Of the training images, which tell each class's usual values. Empty if none is known."""

    @property
    def majority_note(self) -> str | None:
        if self.cues:
            return "A majority is a class's commonest value in the train split."
        if not any(sample.cues for sample in self.samples):
            return None
        return (
            "There are no majorities, since the training images' groups and factors are not known. "
            "List them in a CSV file, and give that as --train-data."
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "majority_from": "train" if self.cues else None,
            **self.evaluation.to_dict(),
            "factor_balanced_accuracy": factor_balanced_accuracy(
                [sample.factors for sample in self.samples], self.outcomes
            ),
        }


@common.reads_data
def evaluate(
    run_folder: common.ModelFolder,
    data: common.Data,
    split: common.Split = None,
    anomalies: common.Anomalies = None,
    train_data: common.TrainData = None,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Score a run on labelled images: overall, and by exit, class, group and factor.

    A cascade is set beside its original: in speed, accuracy, changed answers and each class.
    """
    training = common.read_like(data, train_data)
    run = with_hashes(open_model(run_folder, device), run_folder, training, data)
    scored = score_split({run_folder: run}, data, split, anomalies, batch_size, workers, training)
    if scored.split in ("all", "train") and (split or not run.data_fingerprint):
        note("Any of these images that the run was trained on will flatter the scores.")
    if isinstance(run.model, Cascade) and not scored.evaluation.original:
        note(f"{run_folder} lacks its original. To compare with that, run speed-up again.")
    lines = [f"Split: {scored.split}", str(scored.evaluation)]
    if scored.majority_note:
        lines += ["", scored.majority_note]
    common.show(scored.to_dict(), "\n".join(lines), as_json)


def score_split(
    runs: dict[Path, Run],
    data: DataSource,
    split: str | None,
    anomalies: Path | None,
    batch_size: int,
    workers: int,
    train_data: DataSource | None = None,
) -> Scored:
    """Score the first of the `runs`, on images that none of them was trained on."""
    run = next(iter(runs.values()))
    split, samples = samples_to_score(runs, data, split)
    samples = _spelled_as_classes(run, samples)
    cues = _training_cues(run, data, train_data, samples)
    odd = None if anomalies is None else find_images([anomalies], data.skip_bad_files)
    outcomes, evaluation = score(run, samples, cues, odd, batch_size, workers)
    return Scored(split, samples, outcomes, evaluation, cues)


def score(
    run: Run,
    samples: list[Sample],
    cues: CueCounts,
    anomalies: list[Path] | None,
    batch_size: int,
    workers: int,
) -> tuple[ExitAnswers, Evaluation]:
    batches = labelled_batches(run, samples, batch_size, workers)
    odd = None if anomalies is None else unlabelled_batches(run, anomalies, batch_size, workers)
    outcomes, contest = outcomes_and_contest(run.model, with_progress(batches, "Evaluating"))
    return outcomes, summarize(
        outcomes,
        run.classes,
        [sample.group for sample in samples],
        in_majority(samples, cues),
        None if odd is None else exit_answers(run.model, with_progress(odd, "Scoring anomalies")),
        bias_conflicting(samples, cues),
        contest,
    )


def learned_samples(run: Run, data: DataSource) -> list[Sample]:
    """Those of DATA's images, outside its test split, that the run was trained on."""
    samples = [sample for each in read_splits(data, with_test=False).values() for sample in each]
    seen, _ = Photos.labelled(UNSPLIT, samples).divided(run.hashes.train)
    return _spelled_as_classes(run, seen.samples or [])


def training_samples(run: Run, data: DataSource, unsplit_too: bool = False) -> list[Sample]:
    """Those that the run was trained on, if DATA has them; else its train split, if it has one."""
    if learned := learned_samples(run, data):
        return learned
    splits = read_splits(data, with_test=False)
    return _spelled_as_classes(run, splits.get("train") or splits.get(UNSPLIT, []) * unsplit_too)


def _training_cues(
    run: Run, data: DataSource, train_data: DataSource | None, samples: list[Sample]
) -> CueCounts:
    """Of the samples' cues: as `train_data` has them, or else the run's record, or else DATA."""
    own = {(name, value) for sample in samples for name, value in sample.cues.items()}

    def shared(counts: CueCounts) -> CueCounts:
        """Another table may have a column of the same name for something else."""
        return {
            name: by_class
            for name, by_class in counts.items()
            if any((name, value) in own for values in by_class.values() for value in values)
        }

    recorded = shared(run.data["cues"]) if run.data else {}
    if train_data is not None:
        if not (training := training_samples(run, train_data, unsplit_too=True)):
            raise ValueError(f"{train_data} has no train split. Give the data that `train` had.")
        return recorded | shared(count_cues(training))
    if recorded.keys() == {name for name, _ in own}:
        return recorded
    return shared(count_cues(training_samples(run, data))) | recorded


def _spelled_as_classes(run: Run, samples: list[Sample]) -> list[Sample]:
    spelled = spelled_as(run.classes, {sample.label for sample in samples})
    return [sample._replace(label=spelled[sample.label]) for sample in samples]
