"""What a fit is asked, with folds that keep an image and its near copies together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

FOLDS = 5
FEW = 30  # images, below which an accuracy is mostly noise
CHUNK = 4096  # rows, so that features on disk are never all in memory
_COPY = 0.7  # a likeness that nearly all mirrored, cropped or recompressed copies reach
_BEYOND_CHANCE = 7  # times the median likeness, or about five standard deviations


@dataclass(frozen=True)
class Task:
    """The mean, by `weights`, of `cross_entropy(logits + offsets, labels)`."""

    labels: Tensor  # (N,)
    weights: Tensor  # (N,)
    offsets: Tensor  # (N, C)
    folds: Tensor  # (N,)

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, num_classes: int, seed: int) -> Task:
        """Each class is spread evenly over the folds. `features` tell which rows are copies."""
        originals, family = _originals(features, labels).unique(return_inverse=True)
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


def _originals(features: Tensor, labels: Tensor) -> Tensor:
    """For each row, the first that it is a near copy of. A copy in another class flatters none."""
    first = torch.arange(len(labels))
    for rows in labels.argsort(stable=True).split(labels.bincount().tolist()):
        if len(rows) < 2:
            continue
        centred = features[rows] - features[rows].mean(dim=0)
        points = centred / spread(centred.square().mean(dim=0)).sqrt()
        # Where images differ in few ways, strangers are alike too.
        by_chance = _likeness(points[:256], points).abs().median()
        least = (_BEYOND_CHANCE * by_chance).clamp(_COPY, 0.9999)
        for some, chunk in zip(rows.split(256), points.split(256), strict=True):
            is_near, nearest = (_likeness(chunk, points) >= least).max(dim=1)
            first[some] = rows[nearest].where(is_near, some)
    while not first[first].equal(first):
        first = first[first]
    return first


def _likeness(some: Tensor, others: Tensor) -> Tensor:
    """From -1 to 1 for each pair: their cosine, or nearer 0 if their lengths differ."""
    squares = some.square().sum(dim=1, keepdim=True) + torch.einsum("nw,nw->n", others, others)
    return 2 * some @ others.T / squares.clamp(min=1e-12)
