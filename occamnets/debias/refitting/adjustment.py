"""Change what a fit is asked, so that knowing an image's group gains it nothing."""

from __future__ import annotations

from dataclasses import replace

from occamnets._common.groups import Column, Groups, group_names, numbered
from occamnets.debias.refitting.frozen import FrozenFeatures
from occamnets.debias.refitting.shortcut import FoundGroups, cell_counts
from occamnets.debias.refitting.task import Task

_PSEUDO_COUNT = 0.5


def cue_of(given: Column | FoundGroups, features: FrozenFeatures) -> Groups | None:
    """The groups to work against. None if they were looked for, and no shortcut is likely."""
    labels = features.labels
    if isinstance(given, FoundGroups):
        if not given.labels.equal(labels):
            raise ValueError("These groups were found on other images, or in another order.")
        return Groups(given.groups, given.groups != labels) if given.likely else None
    numbers, names = numbered(group_names(given))
    if len(numbers) != len(labels) or (numbers < 0).any() or len(names) == len(labels) > 1:
        raise ValueError(
            f"groups must hold a name or a whole number for each of the {len(labels):,} images, "
            f"which several share. It has {int((numbers >= 0).sum()):,}, such as {names[:3]}."
        )
    counts = cell_counts(labels, numbers, features.num_classes, len(names))
    return Groups(numbers, 2 * counts[labels, numbers] <= counts.amax(dim=1)[labels])


def is_unrelated(cue: Groups, task: Task) -> bool:
    """Whether no class leans to any group, so that there is no shortcut in them."""
    return not (cue.minority.any() or tells_the_class(cue, task))


def tells_the_class(cue: Groups, task: Task) -> bool:
    """Groups such as "majority" and "minority" do not, and nor do those of something else."""
    counts = cell_counts(task.labels, cue.numbers, task.offsets.shape[1], len(cue.counts))
    guessed, guessed_blind = counts.amax(dim=0).sum(), counts.sum(dim=1).max()
    return bool(guessed - guessed_blind > 0.1 * (counts.sum() - guessed_blind))


def adjusted_for(cue: Groups, task: Task, strength: float) -> Task:
    labels, groups = task.labels, cue.numbers
    counts = cell_counts(labels, groups, task.offsets.shape[1], len(cue.counts))
    sizes = counts[labels, groups].float()
    is_shared = ((counts > 0).sum(dim=0) > 1).any()
    if not (is_shared and tells_the_class(cue, task)):
        return replace(task, weights=sizes**-strength)
    # Half each way. Weights alone leave the fit to a few images, and offsets alone cost more
    # on familiar images for the same gain.
    offsets = (counts + _PSEUDO_COUNT).log().log_softmax(dim=0).T[groups]
    return replace(task, weights=sizes ** (-strength / 2), offsets=strength / 2 * offsets)
