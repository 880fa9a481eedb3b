"""Which of DATA's images each command takes, and loaders for them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from occamnets.data.dataset import (
    ImageFiles,
    check_images_open,
    has_own_layout,
    labelled_images,
    read_splits,
)
from occamnets.data.folders import has_labels, split_folders
from occamnets.data.images import find_images
from occamnets.data.samples import (
    UNSPLIT,
    Sample,
    Splits,
    class_names,
    fingerprint,
    with_validation,
)
from occamnets.runs.run import Run


class Photos(NamedTuple):
    split: str
    paths: list[Path]
    samples: list[Sample] | None  # None without labels

    def batches(self, run: Run, batch_size: int, workers: int) -> DataLoader[Any]:
        if self.samples:
            return labelled_batches(run, self.samples, batch_size, workers)
        return unlabelled_batches(run, self.paths, batch_size, workers)


def training_splits(data: Path, seed: int) -> Splits:
    splits = with_validation(read_splits(data, with_test=False), seed)
    if "train" not in splits:
        raise ValueError(f"{data} has no train split. Add one.")
    # A checkpoint knows images by position, and a list may be sorted anew before a resume.
    splits["train"].sort(key=lambda sample: sample.path)
    trained = class_names({"train": splits["train"]})
    if len(trained) < 2:
        raise ValueError(
            f"{data} has only one class to train on, {trained[0]!r}. Training needs at least "
            "two classes: give the folder that holds all the class folders."
        )
    if untrained := sorted(set(class_names(splits)) - set(trained)):
        warnings.warn(f"These classes have no training images: {untrained}.", stacklevel=2)
    if both := {s.path for s in splits["train"]} & {s.path for s in splits["val"]}:
        warnings.warn(
            f"{len(both)} image(s) are listed under both train and val, such as {min(both)}, so "
            "validation accuracy will be too high.",
            stacklevel=2,
        )
    return splits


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


def _calibration_split(run: Run, data: Path, name: str | None) -> tuple[str, list[Sample]]:
    """By default the validation split, or all of an unsplit set that training did not use."""
    if name is None:
        splits = read_splits(data, with_test=False)
        other_images = splits.keys() == {UNSPLIT} and not _was_trained_on(run, splits[UNSPLIT])
        name = UNSPLIT if other_images else "val"
    return choose_split(run, data, name)


def _unlabelled_split(run: Run, data: Path, name: str | None) -> tuple[str, list[Path]]:
    """The same choice, of image files, where there need be no labels."""
    folders = (
        split_folders(data) if data.is_dir() and name is None and not has_own_layout(data) else {}
    )
    if whole := next((n for n in ("val", UNSPLIT) if n in folders), None):
        return whole, find_images([folders[whole]])
    name, samples = _calibration_split(run, data, name)
    return name, [sample.path for sample in samples]


def _was_trained_on(run: Run, samples: list[Sample]) -> bool:
    if len({sample.label for sample in samples}) == len({sample.path for sample in samples}):
        return False  # training would have had no image to hold out
    splits = with_validation({UNSPLIT: samples}, run.options["seed"])
    return fingerprint(splits) == run.data_fingerprint


def photos_for_run(run: Run, data: Path, split: str | None, labels: bool) -> Photos:
    """For choosing thresholds: by default those that the run was not trained on."""
    if labels and not _is_unlabelled(data):
        split, samples = _calibration_split(run, data, split)
        return Photos(split, [sample.path for sample in samples], samples)
    return Photos(*_unlabelled_split(run, data, split), None)


def photos_for_name(data: Path, split: str | None, labels: bool, pretrained: bool) -> Photos:
    """By default never the test split, nor a train split that the weights may have learned."""
    found: dict[str, list[Path]] | dict[str, list[Sample]]
    labels = labels and not _is_unlabelled(data)
    if labels or not _is_folders(data):
        found = read_splits(data, with_test=split not in (None, "train", "val"))
    else:
        found = {name: [folder] for name, folder in split_folders(data).items()}
    if split is None:
        usable = [name for name in (UNSPLIT, "train", "val") if name in found]
        names = usable if pretrained else usable[-1:]
    else:
        names = [name for name in found if split in (name, UNSPLIT)]
    if not names:
        raise ValueError(
            f"{data} has no {split or 'train or val'} split. Choose with --split from: "
            f"{', '.join(found)}."
        )
    items = [item for name in names for item in found[name]]
    samples = [item for item in items if isinstance(item, Sample)]
    paths = [s.path for s in samples] or find_images([i for i in items if isinstance(i, Path)])
    return Photos(" and ".join(names), paths, samples if labels else None)


def _is_folders(data: Path) -> bool:
    return data.is_dir() and not has_own_layout(data)


def _is_unlabelled(data: Path) -> bool:
    return _is_folders(data) and not has_labels(data)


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
