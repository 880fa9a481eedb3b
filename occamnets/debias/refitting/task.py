"""What a fit is asked, with folds that keep an image and its near copies together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets._common.inputs import Groups
from occamnets.risk.duplicates import Links, first_of_family, nearest_earlier

FOLDS = 5
FEW = 30  # images, below which an accuracy is mostly noise
CHUNK = 4096  # rows, so that features on disk are never all in memory
# Of the usual distance within a class. Most mirrored, cropped or recompressed copies are near.
_NEAR, _SAME = 0.55, 0.005
_CROWD = 6  # times the size of the usual image's family
_WIDE = 32  # features, below which strangers are near by chance

_SHARPNESS = 8
_FAMILIAR_SHARE = 0.25  # of a score, or any loss there would be worth a chance gain on a few images


@dataclass(frozen=True)
class Task:
    """The mean, by `weights`, of `cross_entropy(logits + offsets, labels)`."""

    labels: Tensor  # (N,)
    weights: Tensor  # (N,)
    offsets: Tensor  # (N, C)
    folds: Tensor  # (N,)

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, num_classes: int, seed: int) -> Task:
        """`features` tell which rows are copies."""
        return cls.dealt(originals_of(features, labels), labels, num_classes, seed)

    @classmethod
    def dealt(cls, original_of_row: Tensor, labels: Tensor, num_classes: int, seed: int) -> Task:
        """Each class's originals are spread evenly over the folds, and their copies follow them."""
        originals, family = original_of_row.unique(return_inverse=True)
        shuffled = torch.randperm(len(originals), generator=torch.Generator().manual_seed(seed))
        order = shuffled[labels[originals][shuffled].argsort(stable=True)]
        offsets = torch.zeros(1, 1).expand(len(labels), num_classes)
        return cls(labels, torch.ones(len(labels)), offsets, order.argsort()[family] % FOLDS)

    @classmethod
    def joined(cls, shares: Sequence[tuple[Task, float]]) -> Task:
        """Each task's rows in turn, which together weigh as much as its share says."""
        tasks = [task for task, _ in shares]
        return cls(
            torch.cat([task.labels for task in tasks]),
            torch.cat([share * task.weights / task.weights.sum() for task, share in shares]),
            torch.cat([task.offsets for task in tasks]),
            torch.cat([task.folds for task in tasks]),
        )

    def with_equal_classes(self) -> Task:
        """But for tiny ones, or a stray file would count as a whole class."""
        return replace(self, weights=1 / self.labels.bincount().clamp(min=FEW)[self.labels])

    def loss(self, logits: Tensor) -> float:
        losses = F.cross_entropy(logits + self.offsets, self.labels, reduction="none")
        return float(losses @ self.weights / self.weights.sum())


def spread(variance: Tensor) -> Tensor:
    """What to divide each feature's square by, so that a quiet one is not blown up."""
    return ((variance + variance.mean()) / 2).clamp(min=1e-12)


def originals_of(features: Tensor, labels: Tensor) -> Tensor:
    """For each row, the first that it is a near copy of. A copy in another class flatters none."""
    first, nearness = torch.arange(len(labels)), _NEAR if features.shape[1] >= _WIDE else _SAME
    for rows in labels.argsort(stable=True).split(labels.bincount().tolist()):
        if len(rows) < 2:
            continue
        centred = features[rows] - features[rows].mean(dim=0)
        points = centred / spread(centred.square().mean(dim=0)).sqrt()
        usual = torch.cdist(points[:: 1 + len(rows) // 256], points).median()
        links = nearest_earlier(points)
        near = _first_within(links, float(nearness * usual))
        # A crowd is no family: images that share a strong cue, such as a blur, are near too.
        sizes = near.bincount()[near]
        if (in_crowd := sizes > min(_CROWD * int(sizes.median()), len(rows) // 2)).any():
            near = _first_within(links, float(_SAME * usual)).where(in_crowd, near)
        first[rows] = rows[near]
    return first


def _first_within(links: Links, distance: float) -> Tensor:
    return first_of_family(links, lambda _rows, inner, _outer: inner < distance)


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
