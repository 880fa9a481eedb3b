"""What a fit is asked, with folds that keep an image and its near copies together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets._common.copies import Links, first_of_family, nearest_earlier

FOLDS = 5
FEW = 30  # images, below which an accuracy is mostly noise
CHUNK = 4096  # rows, so that features on disk are never all in memory
# Of the usual distance within a class. Most mirrored, cropped or recompressed copies are near.
_NEAR, _SAME = 0.55, 0.005
_CROWD = 6  # times the size of the usual image's family
_WIDE = 32  # features, below which strangers are near by chance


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
