"""Labelled images by split: which of them are held out, and which group each is in."""

import random
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from occamnets._common.inputs import Groups, numbered

UNSPLIT = "all"
SPLIT_NAMES = {name: name for name in ("train", "val", "test")}
SPLIT_NAMES |= {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
NUMBERED_SPLITS = {"0": "train", "1": "val", "2": "test"}  # as in Waterbirds and CelebA
GROUP_SOURCES = {
    "data": "from the data",
    "jtt": "inferred by JTT",
    "committee": "from a committee",
    "shallow": "found by a shallow layer",
}
ALL_LEARNED = (
    "The run that this one starts from was trained on every image that could validate it. Add "
    "images that it has not seen, such as those that it held out."
)

_VALIDATION_SHARE = 0.1

CueCounts = dict[str, dict[str, dict[str, int]]]  # by cue, class and value: the number of images


@dataclass(frozen=True)
class DataSource:
    """A folder or a table of images, and how to read it. In a message it stands for its path."""

    path: Path
    columns: Mapping[str, str] = field(default_factory=dict)
    """The table's own name for any of "path", "label", "group", "split" and "source"."""
    image_folder: Path | None = None
    """Where the table's paths start, if not beside it."""
    skip_bad_files: bool = False

    def __str__(self) -> str:
        return str(self.path)

    def check_needs_no_table(self, but: Collection[str] = ()) -> None:
        """Refuse the options for a table, in a layout where they would do nothing."""
        flags = [f"--{role}-column" for role in self.columns if role not in but]
        if flags := flags + ["--image-folder"] * (self.image_folder is not None):
            raise ValueError(
                f"{self} is not read from a table, so it has no use for {', '.join(flags)}. Give "
                "the CSV file itself in place of its folder."
            )


class Sample(NamedTuple):
    path: Path
    label: str
    group: str | None = None
    factors: tuple[tuple[str, str], ...] = ()  # names and values
    conflicting: bool | None = None  # whether it goes against the bias, if the data says
    source: str | None = None  # such as its video or its patient

    @property
    def cues(self) -> dict[str, str]:
        """The image's factors and its group, by name."""
        return dict(self.factors) | ({} if self.group is None else {"group": self.group})


# The keys are among "train", "val" and "test", and COCO-on-Places' others, or else only UNSPLIT.
# No list is empty.
Splits = dict[str, list[Sample]]


def class_names(splits: Splits) -> list[str]:
    """List the classes of all splits, so that a class missing from one shifts no label."""
    return sorted({sample.label for samples in splits.values() for sample in samples})


def with_validation(
    splits: Splits, seed: int, learned: Collection[Path] = (), held_before: Collection[Path] = ()
) -> Splits:
    """If there is no validation split, hold out a tenth of each class of the training images.

    Args:
        learned: files that are never held out, since an earlier run was trained on them.
        held_before: files that it held out. They stay so, unless they are most of their class.
    """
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
        count = min(max(1, round(_VALIDATION_SHARE * len(paths))), len(paths) - 1)
        if len(kept := [path for path in paths if path in held_before]) <= len(paths) / 2:
            held_out.update(kept)
            count -= len(kept)
        free = [path for path in paths if path not in learned and path not in held_out]
        held_out.update(rng.sample(free, min(max(count, 0), len(free))))
    if not held_out and learned:
        raise ValueError(ALL_LEARNED)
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
    """Checksum the file names and labels that training uses, wherever the data is kept."""
    used = [sorted((s.label, s.path.name) for s in splits[name]) for name in ("train", "val")]
    return names_checksum(used)


def names_checksum(names: Sequence[object]) -> int:
    return zlib.crc32(ascii(names).encode())


def groups_of(samples: Sequence[Sample]) -> Groups | None:
    """Group images by class and cues, or else by class and `conflicting`. None if neither."""
    labels, marks = [s.label for s in samples], [s.conflicting for s in samples]
    if not (names := sorted(count_cues(samples))):
        if set(marks) == {True, False}:
            return Groups(group_within_classes(labels, marks).numbers, torch.tensor(marks))
        if set(marks) != {None}:
            warnings.warn(
                "'conflicting' gives the groups only if every training image has it, some yes and "
                "some no. They will be inferred in its place.",
                stacklevel=2,
            )
        return None
    if unknown := [sample for sample in samples if len(sample.cues) < len(names)]:
        missing = next(name for name in names if name not in unknown[0].cues)
        raise ValueError(
            f"{len(unknown):,} training image(s) lack a group or factor: {unknown[0].path} has no "
            f"{missing!r}. Fill them in, or infer groups with --jtt."
        )
    groups = group_within_classes(labels, [tuple(map(s.cues.get, names)) for s in samples])
    if not groups.minority.any():
        warnings.warn(
            "Every class has a single group, so there is no minority to favour. Add images that "
            "break the pattern, or infer groups with --jtt.",
            stacklevel=2,
        )
    return groups


def group_within_classes(labels: Sequence[Hashable], values: Sequence[Hashable]) -> Groups:
    """Group by class and value. The fewest groups that hold half of a class are its majority.

    >>> group_within_classes("aaaab", "xxxyy")
    Groups(numbers=tensor([0, 0, 0, 1, 2]), minority=tensor([False, False, False,  True, False]))
    """
    numbers, pairs = numbered(list(zip(labels, values, strict=True)))
    class_sizes, covered, minority = Counter(labels), Counter[Hashable](), []
    for (label, _), size in zip(pairs, numbers.bincount().tolist(), strict=True):
        minority.append(2 * covered[label] >= class_sizes[label])
        covered[label] += size
    return Groups(numbers, torch.tensor(minority)[numbers])


def count_cues(samples: Sequence[Sample]) -> CueCounts:
    counts: CueCounts = {}
    for sample in samples:
        for name, value in sample.cues.items():
            values = counts.setdefault(name, {}).setdefault(sample.label, {})
            values[value] = values.get(value, 0) + 1
    return counts


def in_majority(samples: Sequence[Sample], training: CueCounts) -> dict[str, list[bool | None]]:
    """For each cue, say whether each sample has its class's commonest value in training."""

    def is_usual(sample: Sample, name: str) -> bool | None:
        seen, value = training[name].get(sample.label), sample.cues.get(name)
        return None if not seen or value is None else seen.get(value) == max(seen.values())

    names = dict.fromkeys(name for sample in samples for name in sample.cues if name in training)
    return {name: [is_usual(sample, name) for sample in samples] for name in names}


def bias_conflicting(samples: Sequence[Sample], training: CueCounts) -> list[bool | None]:
    """Say whether each sample goes against the bias.

    The data's own mark decides, or else an unusual group, or without groups any unusual factor.
    """
    majority = in_majority(samples, training)
    cues = [majority["group"]] if "group" in majority else list(majority.values())
    marks = [sample.conflicting for sample in samples]
    for row, usual in enumerate(zip(*cues, strict=True)):
        if marks[row] is None and set(usual) != {None}:
            marks[row] = False in usual
    return marks
