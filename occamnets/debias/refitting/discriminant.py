"""Linear discriminant analysis, for more classes and images than the regression can take."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from occamnets._common.progress import with_progress
from occamnets.debias.refitting.task import FOLDS, Task, spread

_SHRINKAGE = 0.5  # of each feature's spread, added to the covariance


def discriminant(chunks: Sequence[Tensor], task: Task) -> tuple[Tensor, Tensor]:
    """Weights `(width, FOLDS + 1, C)` and biases: without each fold, and then of all the rows."""
    (count, classes), width = task.offsets.shape, chunks[0].shape[1]
    # It has no place for a head start, and these weights ask the same of it.
    shares = task.weights / task.offsets.gather(1, task.labels[:, None])[:, 0].exp()
    centre, cells = chunks[0].mean(dim=0), task.folds * classes + task.labels
    sizes = cells.bincount(shares, (FOLDS + 1) * classes).view(-1, classes, 1)
    sums, scatter = torch.zeros(len(sizes) * classes, width), torch.zeros(len(sizes), width, width)
    for rows, chunk in zip(torch.arange(count).split(list(map(len, chunks))), chunks, strict=True):
        centred = chunk - centre
        weighted = centred * shares[rows, None]
        sums.index_add_(0, cells[rows], weighted)
        for fold in range(FOLDS):
            own = task.folds[rows] == fold
            scatter[fold].addmm_(weighted[own].T, centred[own])

    parts, weights, biases = (sizes, sums.view(-1, classes, width), scatter), [], []
    for fold in with_progress(range(FOLDS + 1), "Fitting", if_slow=True):
        size, total, squares = (each.sum(dim=0) - each[fold] for each in parts)
        size = size.clamp(min=1e-9 * shares.max())
        means = total / size
        covariance = (squares - means.T @ total) / size.sum()
        covariance.diagonal().add_(_SHRINKAGE * spread(covariance.diagonal()))
        weights.append(weight := torch.linalg.solve(covariance, means.T))
        biases.append(size[:, 0].log() - ((means / 2 + centre).T * weight).sum(dim=0))
    return torch.stack(weights, dim=1), torch.stack(biases)
