"""Tell bias-conflicting images from the shallow classifier's own errors.

A classifier errs on images that it is unsure of, whereas a conflicting image shows another class's
cue as clearly as any. So the labels are fitted as a mixture, like noisy labels: the cue follows
the classifier's probabilities at some temperature, and at some rate the label is another class.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from occamnets.debias.refitting.task import FEW

_INVERSE_TEMPERATURES = torch.logspace(-1, 5, 37, base=2).tolist()
_EM_STEPS = 50
_INTERVAL = 1.92  # of log-likelihood below the maximum, for a 95% confidence interval
_LEAST_GAIN = 6.0  # of log-likelihood, over a fit with no conflicting images
_LEAST_RATE = 0.02  # a little above the share of wrong labels in ordinary data sets


class Conflicts(NamedTuple):
    probabilities: Tensor
    """`(N,)`: that an image's cue is another class's."""
    significant: bool
    """Whether there are more confident errors than an imperfect classifier would make."""


def estimate_conflicts(scores: Tensor, labels: Tensor) -> Conflicts:
    """From a classifier's held-out probabilities, `(N, C)`, in which the classes weigh alike."""
    sizes, logits = labels.bincount(), scores.clamp(min=1e-30).log()
    weights = 1 / sizes.clamp(min=FEW)[labels].double()
    weights *= weights.sum() / weights.square().sum()  # they add up to the effective sample size
    # A row for each temperature: each label's likelihood if it agrees with the cue, and if not.
    own = torch.arange(len(labels)), labels
    agreeing = torch.stack([(each * logits).softmax(dim=1)[own] for each in _INVERSE_TEMPERATURES])
    agreeing = agreeing.double().clamp(min=1e-30)
    conflicting = (1 - agreeing) / max(int(sizes.count_nonzero()) - 1, 1)
    rates = torch.full_like(agreeing[:, 0], 0.1)
    for _ in range(_EM_STEPS):
        likelihoods = torch.lerp(agreeing, conflicting, rates[:, None])
        posteriors = rates[:, None] * conflicting / likelihoods
        rates = posteriors @ weights / weights.sum()
    fits = likelihoods.log() @ weights
    gain = fits.max() - (agreeing.log() @ weights).max()
    # Where the classifier is equally sure of every image, all temperatures fit. Its errors are then
    # taken for conflicts, by choosing the lowest temperature that the labels allow.
    coldest = (fits >= fits.max() - _INTERVAL).nonzero().max()
    significant = gain >= _LEAST_GAIN and rates[fits.argmax()] >= _LEAST_RATE
    return Conflicts(posteriors[coldest].float(), bool(significant))
