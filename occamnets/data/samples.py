"""Labelled images, by split."""

from __future__ import annotations

import random
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

UNSPLIT = "all"
VALIDATION_SHARE = 0.1
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class Sample(NamedTuple):
    path: Path
    label: str
    group: str | None = None
    factors: tuple[tuple[str, str], ...] = ()  # names and values
    conflicting: bool | None = None  # with the bias, where the data says so outright

    @property
    def cues(self) -> dict[str, str]:
        """All that is known of the image beside its label."""
        return dict(self.factors) | ({} if self.group is None else {"group": self.group})


# The keys are among "train", "val" and "test", and COCO-on-Places' others, or else only UNSPLIT.
# No list is empty.
Splits = dict[str, list[Sample]]


def clean_name(name: str) -> str:
    """macOS spells accents in file names differently from other systems."""
    return unicodedata.normalize("NFC", name.strip())


def class_names(splits: Splits) -> list[str]:
    """Over all splits, so that a class missing from one shifts no label."""
    return sorted({sample.label for samples in splits.values() for sample in samples})


def abridged(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")


def with_validation(splits: Splits, seed: int) -> Splits:
    """If there is no validation split, hold out a tenth of each class of the training images."""
    training = splits.get("train") or splits.get(UNSPLIT)
    if not training or "val" in splits:
        return splits
    by_class = defaultdict(list)
    for sample in sorted(training, key=lambda sample: sample.path):
        by_class[sample.label].append(sample.path)
    rng = random.Random(seed)
    held_out: set[Path] = set()
    for label in sorted(by_class):
        paths = list(dict.fromkeys(by_class[label]))  # a file listed twice stays on one side
        count = min(max(1, round(VALIDATION_SHARE * len(paths))), len(paths) - 1)
        held_out.update(rng.sample(paths, count))
    if not held_out:
        raise ValueError(
            "No class has a second training image to hold out for validation. Add images, or "
            "a val split."
        )
    return {name: samples for name, samples in splits.items() if name != UNSPLIT} | {
        "train": [sample for sample in training if sample.path not in held_out],
        "val": [sample for sample in training if sample.path in held_out],
    }


def fingerprint(splits: Splits) -> int:
    """Of the names and labels that training uses, so that the data may move."""
    used = [sorted((s.label, s.path.name) for s in splits[name]) for name in ("train", "val")]
    return names_checksum(used)


def names_checksum(names: Sequence[object]) -> int:
    return zlib.crc32(ascii(names).encode())
