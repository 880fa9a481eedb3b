"""What each step made of each calibration image, as arrays.

A step answers the images on which its margin is widest, so left alone it is too sure of them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Confidences at these take the place of the logits, which would fill memory at many classes.
TEMPERATURES = [2 ** (i / 4) for i in range(-12, 25)]

_PRIOR_IMAGES = 2  # so that a few right answers do not make a step certain


class Observations(NamedTuple):
    """Of N images at an engine's E steps, on the host."""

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
        """`(N, E)`: with the last step."""
        return self.answers == self.answers[:, -1:]

    @property
    def right(self) -> Tensor:
        """`(N, E)`. Without labels, the last step's answers are the truth."""
        return self.agrees if self.labels is None else self.answers == self.labels[:, None]

    @property
    def classes(self) -> Tensor:
        """`(N,)`. Without labels, the last step's answers."""
        return self.answers[:, -1] if self.labels is None else self.labels

    @property
    def class_numbers(self) -> Tensor:
        """`(N,)`, from 0 and with no gaps."""
        return self.classes.unique(return_inverse=True)[1]

    @property
    def parts(self) -> Tensor:
        """`(N,)`, from 0: a number for each class or, with groups, each class in each group."""
        return self.class_numbers if self.groups is None else self.groups

    @property
    def source_numbers(self) -> Tensor:
        """`(N,)`. Without sources, every image is its own."""
        if self.sources is None:
            return torch.arange(len(self.answers), device="cpu")
        return self.sources

    def by_source(self, sources: Tensor) -> Observations:
        """With these `(N,)` sources, in their order, and without the images that have -1."""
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
    """For each step, the one at which its mean confidence in its own answers is their accuracy.

    Without labels, that accuracy is what the last step expects it to be. The last step is the
    original, whose logits stay as they are.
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
