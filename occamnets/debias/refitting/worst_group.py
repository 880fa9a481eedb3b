"""Judge a fit by the held-out images that a shortcut harms most."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from occamnets._common.groups import Groups
from occamnets.debias.refitting.task import FEW, Task

_SHARPNESS = 8
_FAMILIAR_SHARE = 0.25  # of a score, or any loss there would be worth a chance gain on a few images


@dataclass(frozen=True)
class WorstGroup:
    """Scores held-out logits mostly by the worst group. These images are their first rows."""

    labels: Tensor
    groups: Tensor
    judges: int
    """The images that show what the shortcut costs."""

    @classmethod
    def of(cls, labels: Tensor, against: Tensor) -> WorstGroup | None:
        """None if there are too few judges. Any balanced images follow the training ones."""
        sides = torch.cat([against.long(), torch.full((len(labels) - len(against),), 2)])
        if (judges := int((sides > 0).sum())) < FEW:
            return None
        groups = 3 * (1 + labels) + sides
        for pooled in (sides, sides.clamp(max=1)):
            groups = groups.where(groups.bincount()[groups] >= FEW, pooled)
        return cls(labels, groups, judges)

    def __call__(self, logits: Tensor) -> float:
        """A near miss counts in part, which steadies the choice, whatever the logits' scale."""
        logits, own = logits[: len(self.labels)], self.labels[:, None]
        leads = logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).amax(dim=1)
        right = (_SHARPNESS * leads / leads.abs().mean().clamp(min=1e-12)).sigmoid()
        sizes = self.groups.bincount()
        # As if each had some more images, all right, so that a leftover few cannot be the worst.
        extra = (FEW - sizes).clamp(min=0)
        worst = ((self.groups.bincount(right) + extra) / (sizes + extra)).min()
        return float(torch.lerp(worst, right.mean(), _FAMILIAR_SHARE))


def worth(logits: Tensor, task: Task, cue: Groups) -> float:
    """Mostly the accuracy there would be if the cue told nothing, and partly the familiar one.

    No fit raises it where the images that seem to go against a shortcut are only mislabelled.
    """
    labels, against, weights = task.labels, cue.minority, task.with_equal_classes().weights
    right = (logits[: len(labels)].argmax(dim=1) == labels).float()
    kept, strayed = ((right * weights)[at].sum() / weights[at].sum() for at in (~against, against))
    # How many other groups a class strays into, by how often two of its strays share one.
    cells = (labels * len(cue.counts) + cue.numbers)[against]
    others = (_pairs(labels[against]) + len(cue.counts) - 1) / (_pairs(cells) + 1)
    shifted = (kept + others * strayed) / (1 + others)
    return float(torch.lerp(shifted, right.mean(), _FAMILIAR_SHARE))


def _pairs(kinds: Tensor) -> int:
    counts = kinds.unique(return_counts=True)[1]
    return int((counts * (counts - 1)).sum()) // 2
