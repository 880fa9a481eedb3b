"""The images that a run trains and validates on."""

from __future__ import annotations

import warnings
from pathlib import Path

from occamnets.data.dataset import read_splits
from occamnets.data.samples import Splits, class_names, with_validation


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
