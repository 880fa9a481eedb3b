"""Logistic regression on frozen features, with its decay chosen on held-out folds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets._common.display import with_progress
from occamnets.debias.refitting.task import CHUNK, FOLDS, Task, spread

DECAYS = (3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6)
_ITERATIONS = 60
_HANDICAP = 20.0
_MOST_LOGITS = 5_000_000  # rows times classes, beyond which the regression is too slow
_BIAS_SCALE = 0.3  # of the constant feature, against a row's length of 1

_SHRINKAGE = 0.5  # of each feature's spread, added to the covariance


class Fitted(NamedTuple):
    weight: Tensor  # (C, width)
    bias: Tensor  # (C,)
    held_out: Tensor  # (N, C): each row's logits from the fit that did not see its fold
    decay: float

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def fit_linear(
    blocks: Sequence[Tensor],
    task: Task,
    decays: Sequence[float] = DECAYS,
    score: Callable[[Tensor], float] | None = None,
) -> Fitted:
    """Lowers the decay for as long as that lowers the held-out loss.

    Args:
        blocks: `(n, width)` features, whose rows in turn are the task's.
        score: of held-out logits. It chooses among those decays, in place of the last.
    """
    present, labels = task.labels.unique(return_inverse=True)
    if len(present) < 2:
        raise ValueError("The images are all of one class. Give at least two classes.")
    num_classes = task.offsets.shape[1]
    problem = _Problem(
        [chunk for block in blocks for chunk in block.split(CHUNK)],
        replace(task, labels=labels, offsets=task.offsets[:, present]),
    )

    def widened(values: Tensor, handicap: float) -> Tensor:
        """A class with no images stays below the others' mean, and so is never the answer."""
        absent = values.mean(dim=-1, keepdim=True) - handicap
        return absent.expand(*values.shape[:-1], num_classes).index_copy(-1, present, values)

    fits: list[Fitted] = []
    for weight, bias, held_out, decay in problem.solutions(decays):
        held_out = widened(held_out, _HANDICAP)
        if fits and task.loss(held_out) >= task.loss(fits[-1].held_out):
            break
        fits.append(Fitted(widened(weight.T, 0).T, widened(bias, _HANDICAP), held_out, decay))
    return max(fits, key=lambda each: score(each.held_out)) if score else fits[-1]


class _Problem:
    """Fits all the rows, and all but each fold, together: one product serves the six."""

    def __init__(self, chunks: Sequence[Tensor], task: Task) -> None:
        self._task, self._chunks = task, chunks
        count, width = len(task.labels), chunks[0].shape[1]
        self._rows = torch.arange(count).split([len(chunk) for chunk in chunks])
        self._mean = torch.stack([chunk.sum(dim=0) for chunk in chunks]).sum(dim=0) / count
        squares = [(chunk - self._mean).square().sum(dim=0) for chunk in chunks]
        variance = torch.stack(squares).sum(dim=0) / count
        if not variance.isfinite().all():
            raise ValueError("The features hold NaN or infinity. Check the model and its input.")
        self._scale = (width * spread(variance)).rsqrt()
        shares = task.weights[:, None] * (task.folds[:, None] != torch.arange(FOLDS + 1))
        self._shares = shares / shares.sum(dim=0).clamp(min=1e-12)
        self._unknowns = torch.zeros(width + 1, FOLDS + 1, task.offsets.shape[1])

    def solutions(self, decays: Sequence[float]) -> Iterator[Fitted]:
        if self._task.offsets.numel() > _MOST_LOGITS:
            weight, bias, held_out, _ = self._fitted(*discriminant(self._chunks, self._task), 0)
            # It is too sure of itself.
            scale = min((0.5**i for i in range(5)), key=lambda s: self._task.loss(s * held_out))
            yield Fitted(scale * weight, scale * bias, scale * held_out, decays[0])
            return
        for decay in with_progress(decays, "Fitting", if_slow=True):
            torch.optim.LBFGS(  # from the last solution
                [self._unknowns],
                max_iter=_ITERATIONS,
                history_size=8,
                tolerance_grad=1e-5,
                tolerance_change=1e-6,
                line_search_fn="strong_wolfe",
            ).step(partial(self._loss, decay))
            yield self._fitted(*self._layers(), decay)

    def _fitted(self, weight: Tensor, bias: Tensor, decay: float) -> Fitted:
        held_out = torch.empty(self._task.offsets.shape)
        for rows, chunk in zip(self._rows, self._chunks, strict=True):
            for fold in range(FOLDS):
                own = self._task.folds[rows] == fold
                held_out[rows[own]] = torch.addmm(bias[fold], chunk[own], weight[:, fold])
        return Fitted(weight[:, -1].T.clone(), bias[-1].clone(), held_out, decay)

    def _layers(self) -> tuple[Tensor, Tensor]:
        """For the features as they are: standardising them would copy them."""
        weight = self._unknowns[:-1] * self._scale[:, None, None]
        return weight, _BIAS_SCALE * self._unknowns[-1] - torch.tensordot(self._mean, weight, 1)

    def _loss(self, decay: float) -> Tensor:
        """Sets the gradient too, by hand, so that no chunk's graph is kept."""
        task, scaled = self._task, self._unknowns[:-1]
        (weight, bias), loss = self._layers(), decay / 2 * scaled.square().sum()
        by_weight, by_bias = torch.zeros_like(scaled), torch.zeros_like(scaled[0])
        for rows, chunk in zip(self._rows, self._chunks, strict=True):
            logits = torch.tensordot(chunk, weight, 1) + bias
            log_scores = (logits + task.offsets[rows, None]).log_softmax(dim=2)
            target = F.one_hot(task.labels[rows], log_scores.shape[2])[:, None]
            shares = self._shares[rows, :, None]
            loss -= (shares * target * log_scores).sum()
            errors = shares * (log_scores.clamp(min=-50).exp() - target)  # subnormals are slow
            by_weight += torch.tensordot(chunk.T, errors, 1)
            by_bias += errors.sum(dim=0)
        by_weight = (by_weight - self._mean[:, None, None] * by_bias) * self._scale[:, None, None]
        self._unknowns.grad = torch.cat([by_weight + decay * scaled, _BIAS_SCALE * by_bias[None]])
        return loss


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
