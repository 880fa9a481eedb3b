"""Divide DATA into training and validation images, so that no learned image validates."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from occamnets.commands import common
from occamnets.commands.provenance import hashes_by_path
from occamnets.commands.splits import check_hides_no_images
from occamnets.data.checks import warn_of_copies
from occamnets.data.dataset import read_splits
from occamnets.data.samples import (
    ALL_LEARNED,
    DataSource,
    Splits,
    class_names,
    fingerprint,
    with_validation,
)
from occamnets.store.trained_on import SplitHashes


class TrainingSplits(NamedTuple):
    splits: Splits
    hashes: SplitHashes
    fingerprint: int
    """Of the splits before any image was left out of validation, as a checkpoint records it."""


def training_splits(
    data: DataSource, seed: int, out: Path, inherited: SplitHashes, also_trained: Collection[Path]
) -> TrainingSplits:
    """DATA's own splits, or else those of the run that this one starts from, or else the seed's.

    Args:
        data: its test split is not read.
        seed: chooses the images to hold out.
        out: the run's folder, which must not hide any of them.
        inherited: the hashes of the runs that this one starts from.
        also_trained: files outside DATA's train split that it learns from.
    """
    found = read_splits(data, with_test=False)
    splits = with_validation(found, seed)
    paths = [sample.path for samples in splits.values() for sample in samples]
    check_hides_no_images(out, data, paths)
    _check_classes(splits, data)
    hashes = hashes_by_path([*paths, *also_trained])

    def hashes_of(name: str) -> frozenset[int]:
        return frozenset(hashes[sample.path] for sample in splits[name])

    # The seed's split stands if it is the inherited one, which may have had copies on both sides.
    if hashes_of("train") != inherited.train:
        learned, held = ({p for p in paths if hashes[p] in each} for each in inherited)
        splits = with_validation(found, seed, learned, held)
    # A checkpoint knows images by position, and a list may be sorted anew before a resume.
    splits["train"].sort(key=lambda sample: sample.path)
    drawn = fingerprint(splits)
    trained = inherited.train.union(hashes_of("train"), map(hashes.__getitem__, also_trained))
    if unseen := [sample for sample in splits["val"] if hashes[sample.path] not in trained]:
        if count := len(splits["val"]) - len(unseen):
            common.note(f"Leaving out {count:,} validation image(s) that are trained on too.")
        splits["val"] = unseen
    elif hashes_of("val") & inherited.train:
        raise ValueError(ALL_LEARNED)
    elif not hashes_of("val") <= hashes_of("train"):
        warnings.warn(
            "The balanced images are validation images too, so validation accuracy will be too "
            "high.",
            stacklevel=2,
        )
    warn_of_copies(splits, "val")
    return TrainingSplits(splits, inherited.union(SplitHashes(trained, hashes_of("val"))), drawn)


def _check_classes(splits: Splits, data: DataSource) -> None:
    if "train" not in splits:
        raise ValueError(f"{data} has no train split. Add one.")
    trained = class_names({"train": splits["train"]})
    if len(trained) < 2:
        raise ValueError(
            f"{data} has only one class to train on, {trained[0]!r}. Training needs at least "
            "two classes: give the folder that holds all the class folders."
        )
    if untrained := sorted(set(class_names(splits)) - set(trained)):
        warnings.warn(f"These classes have no training images: {untrained}.", stacklevel=2)
