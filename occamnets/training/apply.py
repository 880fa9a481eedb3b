"""`occamnets evaluate` and `occamnets predict`: use a finished run on image files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from occamnets._common.progress import with_progress
from occamnets.backbone.probe import placement
from occamnets.data.dataset import ImageFiles, check_images_open, labelled_images, read_splits
from occamnets.data.groups import bias_conflicting, in_majority
from occamnets.data.images import find_images
from occamnets.data.samples import UNSPLIT, Sample, fingerprint, with_validation
from occamnets.evaluation.metrics import summarize
from occamnets.evaluation.outcomes import Outcomes, outcomes_of
from occamnets.evaluation.result import Evaluation
from occamnets.inference.early_exit import EarlyExit
from occamnets.inference.router import Router
from occamnets.model.net import OccamNet
from occamnets.training.run import Run

PREDICTION_COLUMNS = ("path", "label", "confidence", "exit")


def choose_split(run: Run, data: Path, name: str | None) -> tuple[str, list[Sample]]:
    """By default the test split, else the validation split, else everything."""
    splits = read_splits(data, with_test=name not in ("train", "val"))
    if name in ("train", "val") and splits.keys() in ({"train"}, {UNSPLIT}):
        splits = with_validation(splits, run.options["seed"])  # as training divided them
        if fingerprint(splits) != run.data_fingerprint:
            raise ValueError(
                f"{data} has no val split, and does not hold just the images that this run was "
                "trained on, so those held out cannot be told. Use --split all, or that data."
            )
    name = name or next(n for n in ("test", "val", UNSPLIT, "train") if n in splits)
    if name == UNSPLIT:
        return name, [sample for samples in splits.values() for sample in samples]
    if name not in splits:
        raise ValueError(f"{data} has no {name} split. Choose from: {', '.join(splits)}.")
    return name, splits[name]


def labelled_batches(
    run: Run, samples: Sequence[Sample], batch_size: int, workers: int
) -> DataLoader[Any]:
    dataset = labelled_images(samples, run.classes, run.preprocessing)
    check_images_open([sample.path for sample in samples], progress=True)
    return DataLoader(dataset, batch_size, num_workers=workers)


def unlabelled_batches(
    run: Run, paths: Sequence[Path], batch_size: int, workers: int
) -> DataLoader[Any]:
    check_images_open(paths, progress=True)
    workers = min(workers, (len(paths) - 1) // batch_size)  # none for a single batch
    return DataLoader(ImageFiles(paths, run.preprocessing), batch_size, num_workers=workers)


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
        }


def evaluate(
    run: Run, data: Path, split: str | None, anomalies: Path | None, batch_size: int, workers: int
) -> Scored:
    split, samples = choose_split(run, data, split)
    batches = labelled_batches(run, samples, batch_size, workers)
    odd = None
    if anomalies is not None:
        odd = unlabelled_batches(run, find_images([anomalies]), batch_size, workers)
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
    data: Path, split: str, samples: list[Sample]
) -> tuple[str | None, list[Sample]]:
    """The split that tells each class's usual values: the training one, if it has these cues."""
    if not any(sample.cues for sample in samples):
        return None, []
    training = read_splits(data, with_test=False).get("train", [])
    return ("train", training) if in_majority(samples, training) else (split, samples)


def predict(
    run: Run, paths: Sequence[Path], batch_size: int, workers: int
) -> Iterator[tuple[str, str, float, int | None]]:
    """One row of `PREDICTION_COLUMNS` for each image, in order. A plain model has no exit."""
    batches = with_progress(unlabelled_batches(run, paths, batch_size, workers), "Predicting")
    remaining = iter(paths)
    for logits, exits in _logits_and_exits(run.model, batches):
        confidences, classes = logits.float().softmax(dim=1).max(dim=1)
        for number, confidence, exit in zip(
            classes.tolist(), confidences.tolist(), exits, strict=True
        ):
            yield str(next(remaining)), run.classes[number], round(confidence, 4), exit


@torch.no_grad()
def _logits_and_exits(
    model: nn.Module, batches: Iterable[Tensor]
) -> Iterator[tuple[Tensor, Sequence[int | None]]]:
    model = EarlyExit(model) if isinstance(model, OccamNet) else model
    if isinstance(model, Router):
        yield from ((each.logits, each.exit.tolist()) for each in model.stream(batches))
    else:
        yield from ((model(each.to(*placement(model))), [None] * len(each)) for each in batches)
