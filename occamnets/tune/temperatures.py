"""Find what to divide each step's logits by, so that their softmax tells how often it is right.

A step answers the images on which its margin is widest, so left alone it is too sure of them.
"""

from __future__ import annotations

import numpy as np
from torch import Tensor

from occamnets.tune.observations import TEMPERATURES, Observations

_PRIOR_IMAGES = 2  # so that a few right answers do not make a step certain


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
