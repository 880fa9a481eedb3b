"""Logistic regression on frozen features, with its decay chosen on held-out folds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FOLDS = 5
DECAYS = (3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6)
_ITERATIONS = 60
_HANDICAP = 20.0
_CHUNK = 4096  # rows, so that features on disk are never all in memory
_BIAS_SCALE = 0.3  # of the constant feature, against a row's length of 1


class Fitted(NamedTuple):
    weight: Tensor  # (C, width)
    bias: Tensor  # (C,)
    held_out: Tensor  # (N, C): each row's logits from the fit that did not see its fold
    decay: float

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


@dataclass(frozen=True)
class Task:
    """The mean, by `weights`, of `cross_entropy(logits + offsets, labels)`."""

    labels: Tensor  # (N,)
    weights: Tensor  # (N,)
    offsets: Tensor  # (N, C)
    folds: Tensor  # (N,)

    @classmethod
    def of(cls, labels: Tensor, num_classes: int, seed: int) -> Task:
        offsets = torch.zeros(1, 1).expand(len(labels), num_classes)
        return cls(labels, torch.ones(len(labels)), offsets, deal_folds(labels, seed))

    def loss(self, logits: Tensor) -> float:
        losses = F.cross_entropy(logits + self.offsets, self.labels, reduction="none")
        return float(losses @ self.weights / self.weights.sum())


def deal_folds(kinds: Tensor, seed: int) -> Tensor:
    """Each kind of row is spread evenly over the folds."""
    shuffled = torch.randperm(len(kinds), generator=torch.Generator().manual_seed(seed))
    order = shuffled[kinds[shuffled].argsort(stable=True)]
    return torch.empty_like(order).index_copy_(0, order, torch.arange(len(kinds)) % FOLDS)


def fit_linear(
    blocks: Sequence[Tensor], task: Task, decays: Sequence[float] = DECAYS, to_the_end: bool = False
) -> Fitted:
    """Lowers the decay for as long as that lowers the held-out loss, or else `to_the_end`.

    Args:
        blocks: `(n, width)` features, whose rows in turn are the task's.
    """
    present, labels = task.labels.unique(return_inverse=True)
    if len(present) < 2:
        raise ValueError("The images are all of one class. Give at least two classes.")
    num_classes = task.offsets.shape[1]
    task = replace(task, labels=labels, offsets=task.offsets[:, present])
    problem = _Problem([chunk for block in blocks for chunk in block.split(_CHUNK)], task)
    best = problem.solve(decays[0])
    for decay in decays[1:]:
        fitted = problem.solve(decay)
        if not to_the_end and task.loss(fitted.held_out) >= task.loss(best.held_out):
            break
        best = fitted

    def widened(values: Tensor, handicap: float) -> Tensor:
        """A class with no images stays below the others' mean, and so is never the answer."""
        absent = values.mean(dim=-1, keepdim=True) - handicap
        return absent.expand(*values.shape[:-1], num_classes).index_copy(-1, present, values)

    weight, bias = widened(best.weight.T, 0).T, widened(best.bias, _HANDICAP)
    return Fitted(weight, bias, widened(best.held_out, _HANDICAP), best.decay)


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
        self._scale = (width * _spread(variance)).clamp(min=1e-12).rsqrt()
        shares = task.weights[:, None] * (task.folds[:, None] != torch.arange(FOLDS + 1))
        self._shares = shares / shares.sum(dim=0).clamp(min=1e-12)
        self._unknowns = torch.zeros(width + 1, FOLDS + 1, task.offsets.shape[1])

    def solve(self, decay: float) -> Fitted:
        """Starts from the last solution."""
        torch.optim.LBFGS(
            [self._unknowns],
            max_iter=_ITERATIONS,
            history_size=8,
            tolerance_grad=1e-5,
            tolerance_change=1e-6,
            line_search_fn="strong_wolfe",
        ).step(lambda: self._loss(decay))
        held_out = [
            logits[torch.arange(len(rows)), self._task.folds[rows]]
            for rows, logits in zip(self._rows, map(self._logits, self._chunks), strict=True)
        ]
        weight, bias = self._layers()
        return Fitted(weight[:, -1].T.clone(), bias[-1].clone(), torch.cat(held_out), decay)

    def _layers(self) -> tuple[Tensor, Tensor]:
        """For the features as they are: standardising them would copy them."""
        weight = self._unknowns[:-1] * self._scale[:, None, None]
        return weight, _BIAS_SCALE * self._unknowns[-1] - torch.tensordot(self._mean, weight, 1)

    def _logits(self, chunk: Tensor) -> Tensor:
        weight, bias = self._layers()
        return torch.tensordot(chunk, weight, 1) + bias

    def _loss(self, decay: float) -> Tensor:
        """Sets the gradient too, by hand, so that no chunk's graph is kept."""
        task, scaled = self._task, self._unknowns[:-1]
        loss = decay / 2 * scaled.square().sum()
        by_weight, by_bias = torch.zeros_like(scaled), torch.zeros_like(scaled[0])
        for rows, chunk in zip(self._rows, self._chunks, strict=True):
            log_scores = (self._logits(chunk) + task.offsets[rows, None]).log_softmax(dim=2)
            target = F.one_hot(task.labels[rows], log_scores.shape[2])[:, None]
            shares = self._shares[rows, :, None]
            loss -= (shares * target * log_scores).sum()
            errors = shares * (log_scores.clamp(min=-50).exp() - target)  # subnormals are slow
            by_weight += torch.tensordot(chunk.T, errors, 1)
            by_bias += errors.sum(dim=0)
        by_weight = (by_weight - self._mean[:, None, None] * by_bias) * self._scale[:, None, None]
        self._unknowns.grad = torch.cat([by_weight + decay * scaled, _BIAS_SCALE * by_bias[None]])
        return loss


def _spread(variance: Tensor) -> Tensor:
    return (variance + variance.mean()) / 2
