"""Fit a linear probe: logistic regression on frozen features, with cross-validation folds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets._common.answers import log_probabilities
from occamnets._common.display import with_progress
from occamnets.risk.duplicates import Links, first_of_family, nearest_earlier

FOLDS = 5
FEW = 30  # images, below which an accuracy is mostly noise
DECAYS = (3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6)

_CHUNK = 4096  # rows at a time, so that features on disk are never all in memory
_ABSENT = 20.0  # how far below the mean logit a class with no images is put
_MOST_LOGITS = 5_000_000  # rows times classes, beyond which the regression is too slow
_BIAS_SCALE = 0.3  # the constant feature, beside standardised rows of length 1
_SHRINKAGE = 0.5  # the share of each feature's variance that is added to the covariance

# Shares of the median distance in a class. Most mirrored, cropped or recompressed copies are near.
_NEAR, _SAME = 0.55, 0.005
_CROWD = 6  # a cluster over this many times the median size is not one of copies
_WIDE = 32  # with fewer features, unrelated images are near by chance

_Chunks = list[tuple[Tensor, Tensor]]  # the numbers of some rows, and their features


class LinearProbe(NamedTuple):
    weight: Tensor  # (C, width)
    bias: Tensor  # (C,)
    held_out: Tensor  # (N, C): each row's logits from the fit that did not see its fold
    decay: float

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class Targets(NamedTuple):
    """A probe minimises the mean, by `weights`, of `cross_entropy(logits + offsets, labels)`."""

    labels: Tensor  # (N,)
    weights: Tensor  # (N,)
    offsets: Tensor  # (N, C), for logit adjustment
    folds: Tensor  # (N,)

    @classmethod
    def of(cls, originals: Tensor, labels: Tensor, num_classes: int, seed: int) -> Targets:
        """Make stratified folds, in which each row goes with its entry of `find_originals`."""
        distinct, family = originals.unique(return_inverse=True)
        shuffled = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))
        order = shuffled[labels[distinct][shuffled].argsort(stable=True)]
        offsets = torch.zeros(1, 1).expand(len(labels), num_classes)
        return cls(labels, torch.ones(len(labels)), offsets, order.argsort()[family] % FOLDS)

    def take(self, rows: Tensor | slice) -> Targets:
        return Targets._make(column[rows] for column in self)

    def class_balanced(self) -> Targets:
        """Weight the classes alike, except tiny ones, or a stray file would count as a class."""
        return self._replace(weights=1 / self.labels.bincount().clamp(min=FEW)[self.labels])

    def loss(self, logits: Tensor) -> float:
        losses = F.cross_entropy(logits + self.offsets, self.labels, reduction="none")
        return float(losses @ self.weights / self.weights.sum())


def find_originals(features: Tensor, labels: Tensor) -> Tensor:
    """For each row, find the first row of its class that it is a near copy of, or else itself."""

    def first_within(links: Links, distance: Tensor) -> Tensor:
        limit = float(distance)
        return first_of_family(links, lambda _rows, inner, _outer: inner < limit)

    first, nearness = torch.arange(len(labels)), _NEAR if features.shape[1] >= _WIDE else _SAME
    for rows in labels.argsort(stable=True).split(labels.bincount().tolist()):
        if len(rows) < 2:
            continue
        centred = features[rows] - features[rows].mean(dim=0)
        points = centred / _smoothed(centred.square().mean(dim=0)).sqrt()
        median = torch.cdist(points[:: 1 + len(rows) // 256], points).median()
        links = nearest_earlier(points)
        near = first_within(links, nearness * median)
        # Images that share a strong cue, such as a blur, are near too, but in far larger clusters.
        sizes = near.bincount()[near]
        if (in_crowd := sizes > min(_CROWD * int(sizes.median()), len(rows) // 2)).any():
            near = first_within(links, _SAME * median).where(in_crowd, near)
        first[rows] = rows[near]
    return first


def fit_probe(
    blocks: Sequence[Tensor],
    targets: Targets,
    decays: Sequence[float] = DECAYS,
    score: Callable[[Tensor], float] | None = None,
) -> LinearProbe:
    """Fit with each weight decay in turn, for as long as the held-out loss falls.

    Args:
        blocks: `(n, width)` features, whose rows, joined, are those of `targets`.
        score: rates held-out logits. The best of those fits is then taken, and not the last.
    """
    present, labels = targets.labels.unique(return_inverse=True)
    if len(present) < 2:
        raise ValueError("The images are all of one class. Give at least two classes.")
    parts = [chunk for block in blocks for chunk in block.split(_CHUNK)]
    chunks = list(zip(torch.arange(len(labels)).split([*map(len, parts)]), parts, strict=True))
    mean = torch.stack([part.sum(dim=0) for part in parts]).sum(dim=0) / len(labels)
    squares = torch.stack([(part - mean).square().sum(dim=0) for part in parts])
    if not (variance := squares.sum(dim=0) / len(labels)).isfinite().all():
        raise ValueError("The features hold NaN or infinity. Check the model and its input.")
    narrowed = targets._replace(labels=labels, offsets=targets.offsets[:, present])
    if narrowed.offsets.numel() > _MOST_LOGITS:
        solutions = iter([_discriminant(chunks, narrowed, decays[0])])
    else:
        solutions = _regressions(chunks, narrowed, decays, mean, variance)

    def widened(values: Tensor, below: float) -> Tensor:
        absent = values.mean(dim=-1, keepdim=True) - below
        shape = *values.shape[:-1], targets.offsets.shape[1]
        return absent.expand(shape).index_copy(-1, present, values)

    fits: list[LinearProbe] = []
    for weight, bias, held_out, decay in solutions:
        held_out = widened(held_out, _ABSENT)
        if fits and targets.loss(held_out) >= targets.loss(fits[-1].held_out):
            break
        fits.append(LinearProbe(widened(weight.T, 0).T, widened(bias, _ABSENT), held_out, decay))
    return max(fits, key=lambda each: score(each.held_out)) if score else fits[-1]


def _regressions(
    chunks: _Chunks, targets: Targets, decays: Sequence[float], mean: Tensor, variance: Tensor
) -> Iterator[LinearProbe]:
    """For each decay, fit without each fold and with all the rows, as one L-BFGS problem."""
    scale = (len(mean) * _smoothed(variance)).rsqrt()[:, None, None]
    shares = targets.weights[:, None] * (targets.folds[:, None] != torch.arange(FOLDS + 1))
    shares = (shares / shares.sum(dim=0).clamp(min=1e-12))[..., None]
    unknowns = torch.zeros(len(mean) + 1, FOLDS + 1, targets.offsets.shape[1])

    def layers() -> tuple[Tensor, Tensor]:
        weight = unknowns[:-1] * scale  # standardising the features instead would copy them
        return weight, _BIAS_SCALE * unknowns[-1] - torch.tensordot(mean, weight, 1)

    def loss_and_gradient(decay: float) -> Tensor:  # by hand, so that no chunk's graph is kept
        scaled, (weight, bias) = unknowns[:-1], layers()
        loss = decay / 2 * scaled.square().sum()
        by_weight, by_bias = torch.zeros_like(scaled), torch.zeros_like(scaled[0])
        for rows, chunk in chunks:
            logits = torch.tensordot(chunk, weight, 1) + bias
            log_scores = log_probabilities(logits + targets.offsets[rows, None])
            label = F.one_hot(targets.labels[rows], log_scores.shape[2])[:, None]
            loss -= (shares[rows] * label * log_scores).sum()
            errors = shares[rows] * (log_scores.clamp(min=-50).exp() - label)  # subnormals are slow
            by_weight += torch.tensordot(chunk.T, errors, 1)
            by_bias += errors.sum(dim=0)
        by_weight = (by_weight - mean[:, None, None] * by_bias) * scale
        unknowns.grad = torch.cat([by_weight + decay * scaled, _BIAS_SCALE * by_bias[None]])
        return loss

    for decay in with_progress(decays, "Fitting", if_slow=True):
        torch.optim.LBFGS(  # starts from the previous decay's solution
            [unknowns],
            max_iter=60,
            history_size=8,
            tolerance_grad=1e-5,
            tolerance_change=1e-6,
            line_search_fn="strong_wolfe",
        ).step(partial(loss_and_gradient, decay))
        yield LinearProbe(*_cross_validated(chunks, targets, *layers()), decay)


def _discriminant(chunks: _Chunks, targets: Targets, decay: float) -> LinearProbe:
    """Linear discriminant analysis, which reads the rows once where regression would be slow."""
    classes, centre = targets.offsets.shape[1], chunks[0][1].mean(dim=0)
    # It cannot take logit offsets, so equivalent sample weights stand in for them.
    shares = targets.weights / targets.offsets.gather(1, targets.labels[:, None])[:, 0].exp()
    cells, width = targets.folds * classes + targets.labels, len(centre)
    sizes = cells.bincount(shares, (FOLDS + 1) * classes).view(-1, classes, 1)
    sums, scatter = torch.zeros(len(sizes) * classes, width), torch.zeros(len(sizes), width, width)
    for rows, chunk in chunks:
        centred = chunk - centre
        weighted = centred * shares[rows, None]
        sums.index_add_(0, cells[rows], weighted)
        for fold in range(FOLDS):
            own = targets.folds[rows] == fold
            scatter[fold].addmm_(weighted[own].T, centred[own])

    parts, weights, biases = (sizes, sums.view(-1, classes, width), scatter), [], []
    for fold in with_progress(range(FOLDS + 1), "Fitting", if_slow=True):
        size, total, squares = (each.sum(dim=0) - each[fold] for each in parts)
        size = size.clamp(min=1e-9 * shares.max())
        means = total / size
        covariance = (squares - means.T @ total) / size.sum()
        covariance.diagonal().add_(_SHRINKAGE * _smoothed(covariance.diagonal()))
        weights.append(weight := torch.linalg.solve(covariance, means.T))
        biases.append(size[:, 0].log() - ((means / 2 + centre).T * weight).sum(dim=0))
    fits = torch.stack(weights, dim=1), torch.stack(biases)
    weight, bias, held_out = _cross_validated(chunks, targets, *fits)
    # It is overconfident, so its logits are scaled to the least held-out loss.
    scale = min((0.5**i for i in range(5)), key=lambda s: targets.loss(s * held_out))
    return LinearProbe(scale * weight, scale * bias, scale * held_out, decay)


def _cross_validated(
    chunks: _Chunks, targets: Targets, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From `(width, FOLDS + 1, C)` weights, give the fit to all rows and the held-out logits."""
    held_out = torch.empty(targets.offsets.shape)
    for rows, chunk in chunks:
        for fold in range(FOLDS):
            own = targets.folds[rows] == fold
            held_out[rows[own]] = torch.addmm(bias[fold], chunk[own], weight[:, fold])
    return weight[:, -1].T.clone(), bias[-1].clone(), held_out


def _smoothed(variance: Tensor) -> Tensor:
    """Move each variance halfway to the mean, so that dividing by a tiny one amplifies no noise."""
    return ((variance + variance.mean()) / 2).clamp(min=1e-12)
