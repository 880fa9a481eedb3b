"""Change what a fit is asked, so that knowing an image's group gains it nothing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from occamnets.debias.refitting.frozen import FrozenFeatures
from occamnets.debias.refitting.linear import Task
from occamnets.debias.refitting.shortcut import FoundGroups, cell_counts

_PSEUDO_COUNT = 0.5


class Cue(NamedTuple):
    groups: Tensor | None  # (N,), from 0. None if there is no shortcut
    against: Tensor  # (N,)

    @classmethod
    def of(cls, given: Tensor | Sequence[Hashable] | FoundGroups, features: FrozenFeatures) -> Cue:
        labels = features.labels
        if isinstance(given, FoundGroups):
            if not given.labels.equal(labels):
                raise ValueError("These groups were found on other images, or in another order.")
            return cls(given.groups if given.likely else None, given.against)
        groups = _numbered(given, len(labels))
        counts = cell_counts(labels, groups, features.num_classes, int(groups.max()) + 1)
        return cls(groups, 2 * counts[labels, groups] <= counts.amax(dim=1)[labels])

    def adjust(self, task: Task, strength: float) -> Task:
        if self.groups is None or strength == 0:
            return task
        labels, groups = task.labels, self.groups
        counts = cell_counts(labels, groups, task.offsets.shape[1], int(groups.max()) + 1)
        sizes = counts[labels, groups].float()
        if not _names_a_cue(counts):
            return replace(task, weights=sizes**-strength)
        # Half each way. Weights alone leave the fit to a few images, and offsets alone cost more
        # on familiar images for the same gain.
        offsets = (counts + _PSEUDO_COUNT).log().log_softmax(dim=0).T[groups]
        return replace(task, weights=sizes ** (-strength / 2), offsets=strength / 2 * offsets)


def joined(shares: Sequence[tuple[Task, float]]) -> Task:
    """Each task's rows in turn, which together weigh as much as its share says."""
    tasks = [task for task, _ in shares]
    return Task(
        torch.cat([task.labels for task in tasks]),
        torch.cat([share * task.weights / task.weights.sum() for task, share in shares]),
        torch.cat([task.offsets for task in tasks]),
        torch.cat([task.folds for task in tasks]),
    )


def _names_a_cue(counts: Tensor) -> bool:
    """Not so groups that each lie within a class, nor such as "majority" and "minority"."""
    shared = bool(((counts > 0).sum(dim=0) > 1).any())
    guessed, guessed_blind = counts.amax(dim=0).sum(), counts.sum(dim=1).max()
    return shared and bool(guessed - guessed_blind > 0.1 * (counts.sum() - guessed_blind))


def _numbered(groups: Tensor | Sequence[Hashable], count: int) -> Tensor:
    names = [each.tolist() if hasattr(each, "tolist") else each for each in groups]
    if len(names) != count or not all(isinstance(name, str | int | tuple) for name in names):
        raise ValueError(
            f"groups must hold a name or a whole number for each of the {count:,} images. It has "
            f"{len(names):,} entries, such as {names[:3]}."
        )
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return torch.tensor([numbers[name] for name in names])
