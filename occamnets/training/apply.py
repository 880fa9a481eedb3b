"""`occamnets evaluate` and `occamnets predict`: use a finished run on image files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from occamnets.data.dataset import ImageFiles, check_images_open, labelled_images, read_splits
from occamnets.data.samples import UNSPLIT, Sample, fingerprint, with_validation
from occamnets.evaluation.metrics import Evaluation, observe, summarize
from occamnets.inference.early_exit import EarlyExit
from occamnets.progress import with_progress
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
    return DataLoader(ImageFiles(paths, run.preprocessing), batch_size, num_workers=workers)


def evaluate(run: Run, samples: Sequence[Sample], batch_size: int, workers: int) -> Evaluation:
    batches = with_progress(labelled_batches(run, samples, batch_size, workers), "Evaluating")
    return summarize(
        observe(run.model, batches),
        classes=[sample.label for sample in samples],
        groups=[sample.group for sample in samples],
    )


def predict(
    run: Run, paths: Sequence[Path], batch_size: int, workers: int
) -> Iterator[tuple[str, str, float, int]]:
    """One row of `PREDICTION_COLUMNS` for each image, in order."""
    loader = unlabelled_batches(run, paths, batch_size, workers)
    router = EarlyExit(run.model)
    remaining = iter(paths)
    for prediction in router.stream(with_progress(loader, "Predicting")):
        confidences, classes = prediction.logits.float().softmax(dim=1).max(dim=1)
        for number, confidence, exit in zip(
            classes.tolist(), confidences.tolist(), prediction.exit.tolist(), strict=True
        ):
            yield str(next(remaining)), run.classes[number], round(confidence, 4), exit
