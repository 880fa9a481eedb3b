"""Each step's outputs on the calibration set, and the accuracy that early answers lose."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Z = 1.96

Interval = tuple[float, float]

# Confidences at these take the place of the logits, which would fill memory at many classes.
TEMPERATURES = [2 ** (i / 4) for i in range(-12, 25)]

_PRIOR_IMAGES = 2  # so that a few right answers do not make a step certain


class Observations(NamedTuple):
    """The outputs of E steps on N images, on the host. The last step is the reference."""

    probability: Tensor  # (N, E), from the gates
    answers: Tensor  # (N, E)
    labels: Tensor | None  # (N,)
    positions: Tensor  # (N,), among all the images that were given
    groups: Tensor | None = None  # (N,), from 0, of a class in a group; -1 where that is unknown
    confidences: Tensor | None = None  # (N, E, T): the answer's probability at each temperature
    backing: Tensor | None = None  # (N, E): the last step's probability for the answer
    sources: Tensor | None = None  # (N,), ascending: images with one number are not independent

    @property
    def agrees(self) -> Tensor:
        """`(N, E)`: whether each answer is the last step's."""
        return self.answers == self.answers[:, -1:]

    @property
    def right(self) -> Tensor:
        """`(N, E)`: whether each answer is the label or, without labels, the last step's."""
        return self.agrees if self.labels is None else self.answers == self.labels[:, None]

    @property
    def classes(self) -> Tensor:
        """`(N,)`: the labels or, without any, the last step's answers."""
        return self.answers[:, -1] if self.labels is None else self.labels

    @property
    def class_numbers(self) -> Tensor:
        """`(N,)`: the classes that occur, numbered from 0 with no gaps."""
        return self.classes.unique(return_inverse=True)[1]

    @property
    def parts(self) -> Tensor:
        """`(N,)`, from 0: a number for each class or, with groups, each class in each group."""
        return self.class_numbers if self.groups is None else self.groups

    @property
    def source_numbers(self) -> Tensor:
        """`(N,)`: each image's source. Without sources, every image is its own."""
        if self.sources is None:
            return torch.arange(len(self.answers), device="cpu")
        return self.sources

    def by_source(self, sources: Tensor) -> Observations:
        """Sorted by these `(N,)` sources, and without the images whose source is -1."""
        order = sources.argsort(stable=True)
        return self._replace(sources=sources).take(order[sources[order] >= 0])

    def take(self, rows: Tensor | slice) -> Observations:
        return Observations._make(None if field is None else field[rows] for field in self)


def at_exits(by_step: Tensor, exits: Tensor) -> Tensor:
    """From `(N, E)`, each image's entry at the step where it left."""
    return by_step.take_along_dim(exits[:, None], dim=1)[:, 0]


def harmed_and_helped(right: Tensor, exits: Tensor) -> tuple[Tensor, Tensor]:
    """`(N,)` each: whether leaving at `exits` spoils the last step's answer, or corrects it."""
    was, now = right[:, -1], at_exits(right, exits)
    return was & ~now, ~was & now


def fit_temperatures(seen: Observations, exits: Tensor) -> list[float]:
    """For each step, the temperature at which its mean confidence equals its accuracy.

    Both are taken on the images that the step answers. Those have its widest margins, so without a
    temperature it is overconfident. Without labels, the last step's probabilities estimate the
    accuracy. The last step's own temperature stays 1.
    """
    assert seen.confidences is not None
    assert seen.backing is not None
    temperatures = [1.0] * seen.answers.shape[1]
    for step in set(exits.tolist()) - {len(temperatures) - 1}:
        rows = exits == step
        accuracy = seen.backing[rows, step].mean()
        if seen.labels is not None:
            right = seen.right[rows, step]
            accuracy = (right.sum() + _PRIOR_IMAGES * accuracy) / (len(right) + _PRIOR_IMAGES)
        falling = seen.confidences[rows, step].mean(dim=0)
        temperatures[step] = float(np.interp(-float(accuracy), (-falling).tolist(), TEMPERATURES))
    return temperatures


def share_interval(count: float, total: float) -> Interval:
    """Wilson's 95% interval, which stays right when the count is near 0 or near the total."""
    centre = (count + Z**2 / 2) / (total + Z**2)
    half = Z * math.sqrt(count * (total - count) / max(total, 1) + Z**2 / 4) / (total + Z**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def difference_interval(first: float, second: float, total: float) -> Interval:
    """A 95% interval for the difference of two shares, from each share's own interval."""
    (a_low, a_high), (b_low, b_high) = share_interval(first, total), share_interval(second, total)
    a, b = first / total, second / total
    return a - b - math.hypot(a - a_low, b_high - b), a - b + math.hypot(a_high - a, b - b_low)


class Tally:
    """Counts within each part of the images, scaled to the part's effective sample size.

    Every image weighs the same, so shares are those of the images that will be served. But the
    images of a source may all go wrong together, so a part is worth only Kish's effective size:
    the number of its sources if they are equally large, and fewer if they are not.

    >>> Tally(torch.tensor([5, 5, 8, 8])).sizes.tolist(), Tally(torch.arange(4) // 3).sizes.tolist()
    ([2.0], [1.6])

    Args:
        sources: `(N,)`: a number for each image's source.
        parts: `(N,)`, from 0, or -1 for an image that is in none. By default all are in one.
        rows: those to count.

    Attributes:
        images, sizes: `(P,)`: each part's number of images, and its effective size.
    """

    def __init__(
        self, sources: Tensor, parts: Tensor | None = None, rows: slice = slice(None)
    ) -> None:
        parts = torch.zeros_like(sources) if parts is None else parts
        self._bins, self._length, self._rows = parts[rows] + 1, int(parts.max()) + 2, rows
        cells = sources * self._length + parts + 1
        _, cell, counts = cells.unique(return_inverse=True, return_counts=True)
        self.images = self.plain(torch.ones_like(sources))
        self._squares = self.plain(counts[cell]).clamp(min=1)
        self.sizes = self(torch.ones_like(sources))

    def __call__(self, amounts: Tensor) -> Tensor:
        """`(P,)`: each part's sum of these `(N,)` amounts, scaled to its effective size."""
        return self.plain(amounts) * self.images / self._squares

    def plain(self, amounts: Tensor) -> Tensor:
        """`(P,)`: each part's plain sum of these `(N,)` amounts."""
        return self._bins.bincount(amounts[self._rows].double(), self._length)[1:].double()


def effective_size(sources: Tensor) -> int:
    """The number of independent images that those of these `(N,)` sources are worth."""
    return int(Tally(sources).sizes)


@dataclass(frozen=True)
class GroupLoss:
    """The accuracy that a class, or its images in one group, loses by early answers.

    Without labels, an image's class is the last step's answer.
    """

    label: str
    group: str
    """Empty for the whole class."""
    images: int
    before: float | None
    """The accuracy with no early answers."""
    after: float | None
    loss_interval: Interval | None
    """A 95% confidence interval for `before - after`."""
    too_small: bool
    """Whether it has too few images to test `max_group_drop` on."""

    @property
    def loss(self) -> float | None:
        return None if self.before is None or self.after is None else self.before - self.after


def group_losses(
    seen: Observations, exits: Tensor, names: Sequence[tuple[str, str]], too_small: Sequence[bool]
) -> tuple[GroupLoss, ...]:
    """What each of `seen.parts` loses at `exits`, worst first. `names` are labels and groups."""
    tally, right = Tally(seen.source_numbers, seen.parts), seen.right
    harmed, helped = harmed_and_helped(right, exits)
    shares = (tally.plain(each) / tally.images for each in (right[:, -1], at_exits(right, exits)))
    columns = (tally.images.long(), *shares, tally(harmed), tally(helped), tally.sizes)
    return worst_first(
        GroupLoss(label, group, images, before, after, difference_interval(*counts), is_small)
        for (label, group), is_small, images, before, after, *counts in zip(
            names, too_small, *(column.tolist() for column in columns), strict=True
        )
    )


def worst_first(losses: Iterable[GroupLoss]) -> tuple[GroupLoss, ...]:
    by_name = sorted(losses, key=lambda each: (each.label, each.group))
    return tuple(sorted(by_name, key=lambda each: math.inf if each.loss is None else -each.loss))
