"""Score saved runs on a split of DATA, and find what they were trained on."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from occamnets._common.display import with_progress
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
)
from occamnets.data.spelling import spelled_as
from occamnets.evaluation import photos
from occamnets.evaluation.answers import ExitAnswers, exit_answers
from occamnets.evaluation.metrics import answers_and_original, factor_balanced_accuracy, summarize
from occamnets.evaluation.result import Evaluation
from occamnets.store.run import Run, recorded_data


class EvaluationSet:
    """The labelled images on which a command scores `runs`, less any that one was trained on.

    Only the splits `train` and `all`, asked for by name, keep training images.
    The first run is the command's subject. Its training images tell each class's usual cues.
    """

    def __init__(
        self,
        runs: dict[Path, Run],
        data: DataSource,
        split: str | None,
        train_data: DataSource | None,
        batch_size: int,
        workers: int,
    ) -> None:
        self.data, self.train_data = data, train_data
        self.batch_size, self.workers = batch_size, workers
        splits = read_splits(data, with_test=split not in ("train", "val"))
        keep_trained = split in ("train", UNSPLIT)
        needs_held_out = not keep_trained and "test" not in splits
        self.runs = {
            folder: photos.with_hashes(run, folder, data, needs_held_out, train_data)
            for folder, run in runs.items()
        }
        self.folder, self.run = next(iter(self.runs.items()))
        trained_on = frozenset[int]().union(*(run.hashes.train for run in self.runs.values()))
        found = {name: photos.Photos.labelled(name, each) for name, each in splits.items()}
        chosen = photos.choose_split(found, data, split, trained_on, keep_trained)
        self.split, self.samples = chosen.split, self._respelled(chosen.samples or [])
        self.training_cues = self._count_training_cues()

    def batches(self, run: Run, samples: list[Sample], title: str) -> Iterable[Any]:
        batches = photos.labelled_batches(run, samples, self.batch_size, self.workers)
        return with_progress(batches, title)

    def score(self, run: Run, anomalies: Path | None = None) -> tuple[ExitAnswers, Evaluation]:
        paths = anomalies and find_images([anomalies], self.data.skip_bad_files)
        others = paths and photos.unlabelled_batches(run, paths, self.batch_size, self.workers)
        batches = self.batches(run, self.samples, "Evaluating")
        answers, original = answers_and_original(run.model, batches, run.classes)
        return answers, summarize(
            answers,
            run.classes,
            [sample.group for sample in self.samples],
            in_majority(self.samples, self.training_cues),
            exit_answers(run.model, with_progress(others, "Scoring anomalies")) if others else None,
            bias_conflicting(self.samples, self.training_cues),
            original,
            run.model,
        )

    def to_dict(self, answers: ExitAnswers, evaluation: Evaluation) -> dict[str, Any]:
        factors = [sample.factors for sample in self.samples]
        return {
            "split": self.split,
            "majority_from": "train" if self.training_cues else None,
            **evaluation.to_dict(),
            "factor_balanced_accuracy": factor_balanced_accuracy(factors, answers),
        }

    @property
    def majority_note(self) -> str | None:
        if self.training_cues:
            return "A class's majority is its most common value in the train split."
        if not any(sample.cues for sample in self.samples):
            return None
        return (
            "Majority and minority accuracy are not shown, since the training images' groups and "
            "factors are not known. List them in a CSV file, and give that as --train-data."
        )

    def find_training(self) -> tuple[DataSource, list[Sample]]:
        """Find the run's training images, if any, and the data that holds them.

        That is `train_data`; else DATA or the path that the run recorded, whichever has more of
        them; else DATA's train split.
        """
        if self.train_data is not None:
            return self.train_data, self._training_in(self.train_data, or_unsplit=True)
        learned, recorded = self._learned_in(self.data), recorded_data(self.run, self.folder)
        if recorded and len(learned) < len(self.run.hashes.train):  # DATA may have a few copies
            with suppress(OSError, ValueError):
                if len(samples := self._learned_in(recorded)) > len(learned):
                    return recorded, samples
        return self.data, learned or self._training_in(self.data)

    def _count_training_cues(self) -> CueCounts:
        """Count the samples' cues in `train_data`, or else in the run's record, or else in DATA."""
        own = {cue for sample in self.samples for cue in sample.cues.items()}

        def shared(counts: CueCounts) -> CueCounts:
            """Drop the columns that have only their name in common with the samples'."""
            return {
                name: by_class
                for name, by_class in counts.items()
                if any((name, value) in own for value in chain(*by_class.values()))
            }

        recorded = shared(self.run.data["cues"]) if self.run.data else {}
        if given := self.train_data:
            if not (training := self._training_in(given, or_unsplit=True)):
                raise ValueError(f"{given} has no train split. Give the data that `train` had.")
            return recorded | shared(count_cues(training))
        if recorded.keys() == {name for name, _ in own}:
            return recorded
        return shared(count_cues(self._training_in(self.data))) | recorded

    def _training_in(self, data: DataSource, or_unsplit: bool = False) -> list[Sample]:
        """List the images in `data` that the run was trained on, or else its train split."""
        if learned := self._learned_in(data):
            return learned
        splits = read_splits(data, with_test=False)
        return self._respelled(splits.get("train") or splits.get(UNSPLIT, []) * or_unsplit)

    def _learned_in(self, data: DataSource) -> list[Sample]:
        samples = list(chain(*read_splits(data, with_test=False).values()))
        seen, _ = photos.Photos.labelled(UNSPLIT, samples).divided(self.run.hashes.train)
        return self._respelled(seen.samples or [])

    def _respelled(self, samples: list[Sample]) -> list[Sample]:
        spelled = spelled_as(self.run.classes, {sample.label for sample in samples})
        return [sample._replace(label=spelled[sample.label]) for sample in samples]
