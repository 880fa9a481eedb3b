"""Sort images into groups, and tell each class's majority from its minority."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable, Sequence

import torch

from occamnets._common.groups import Groups, numbered
from occamnets.data.samples import Sample

CueCounts = dict[str, dict[str, dict[str, int]]]  # by cue, class and value: the number of images


def groups_of(samples: Sequence[Sample]) -> Groups | None:
    """By class, group and every factor. Without those, by class and `conflicting`, or None."""
    names = sorted({name for sample in samples for name in sample.cues})
    if not names:
        return _groups_by_conflict(samples)
    values = [tuple(map(sample.cues.get, names)) for sample in samples]
    if unknown := [sample for sample, each in zip(samples, values, strict=True) if None in each]:
        missing = next(name for name in names if name not in unknown[0].cues)
        raise ValueError(
            f"{len(unknown):,} training image(s) lack a group or factor: {unknown[0].path} has no "
            f"{missing!r}. Fill them in, or infer groups with --jtt."
        )
    groups = group_within_classes([sample.label for sample in samples], values)
    if not groups.minority.any():
        warnings.warn(
            "Every class has a single group, so there is no minority to favour. Add images that "
            "break the pattern, or infer groups with --jtt.",
            stacklevel=2,
        )
    return groups


def _groups_by_conflict(samples: Sequence[Sample]) -> Groups | None:
    marks = [sample.conflicting for sample in samples]
    if set(marks) == {True, False}:
        numbers = group_within_classes([sample.label for sample in samples], marks).numbers
        return Groups(numbers, torch.tensor(marks))
    if set(marks) != {None}:
        warnings.warn(
            "'conflicting' gives the groups only if every training image has it, some yes and "
            "some no. They will be inferred in its place.",
            stacklevel=2,
        )
    return None


def group_within_classes(labels: Sequence[Hashable], values: Sequence[Hashable]) -> Groups:
    """A group is a class and a value. A class's largest groups, up to half of it, are its majority.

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
    """For each cue, whether each sample's value is its class's commonest in training."""

    def is_usual(sample: Sample, name: str) -> bool | None:
        seen, value = training[name].get(sample.label), sample.cues.get(name)
        return None if not seen or value is None else seen.get(value) == max(seen.values())

    names = dict.fromkeys(name for sample in samples for name in sample.cues if name in training)
    return {name: [is_usual(sample, name) for sample in samples] for name in names}


def bias_conflicting(samples: Sequence[Sample], training: CueCounts) -> list[bool | None]:
    """As the data says; else if its group is unusual for its class; else if any factor is."""
    majority = in_majority(samples, training)
    cues = [majority["group"]] if "group" in majority else list(majority.values())

    def inferred(row: int) -> bool | None:
        usual = {cue[row] for cue in cues} - {None}
        return False in usual if usual else None

    return [inferred(i) if s.conflicting is None else s.conflicting for i, s in enumerate(samples)]
