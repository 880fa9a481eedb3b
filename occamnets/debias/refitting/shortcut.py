"""Find a shortcut: a cue that lets a shallow layer tell the classes as well as the last.

A classifier errs on images that it is unsure of, whereas a conflicting image shows another class's
cue as clearly as any. So the labels are fitted as a mixture, like noisy labels: the cue follows
the classifier's probabilities at some temperature, and at some rate the label is another class.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.inputs import check_in_order, read_evidence
from occamnets.debias.refitting.frozen import FrozenFeatures, Images, frozen, labelled
from occamnets.debias.refitting.linear import Fitted, fit_linear
from occamnets.debias.refitting.task import FEW, Task, originals_of
from occamnets.risk.bounds import share_interval

# Over the number of classes. Fixed and high, so that the shallow fit takes only the plainest cue.
_SHALLOW_DECAY = 0.01
_TIED = 0.85  # of the last layer's score for a class
# Colour alone tells a few classes of many ordinary sets fairly well, such as ships.
_LEAST_SCORE, _LEAST_SCORE_ALONE = 0.82, 0.9
# Conflicting images lower the score, and ordinary sets have none, so with them less is enough.
_LEAST_SCORE_WITH_CONFLICTS = 0.7
# Under a half, since the shallow layer sees a little of the object, which hides some conflicts.
_LEAST_CONFLICT_PROBABILITY = 0.25
_LEAST_IMAGES, _LEAST_ORIGINALS = 10, 5

_INVERSE_TEMPERATURES = torch.logspace(-1, 5, 37, base=2).tolist()
_EM_STEPS = 50
_INTERVAL = 1.92  # of log-likelihood below the maximum, for a 95% confidence interval
_LEAST_GAIN = 6.0  # of log-likelihood, over a fit with no conflicting images
_LEAST_RATE = 0.02  # a little above the share of wrong labels in ordinary data sets


@dataclass(frozen=True)
class FoundGroups:
    """What `find_groups` made of N images in C classes. Every figure is from held-out folds."""

    layer: str
    """The shallow one."""
    labels: Tensor
    scores: Tensor
    """`(N, C)`: the probabilities that the shallow layer gives the classes."""
    tied: Tensor
    """`(C,)`: whether the shallow layer tells each class nearly as well as the last does."""
    shallow_accuracy: float
    """The mean over the classes, less any very small ones."""
    deep_accuracy: float
    _model: nn.Module | None = field(repr=False)
    _classifier: Fitted = field(repr=False)

    @property
    def groups(self) -> Tensor:
        """`(N,)`: the class that each image looks like to the shallow layer."""
        return self.scores.argmax(dim=1)

    @cached_property
    def against(self) -> Tensor:
        """`(N,)`: whether it is bias-conflicting, by clearly looking like another class.

        An image that the shallow layer gets wrong because it is unsure does not count.
        """
        probabilities = estimate_conflicts(self.scores, self.labels).probabilities
        return (self.groups != self.labels) & (probabilities > _LEAST_CONFLICT_PROBABILITY)

    @property
    def counts(self) -> Tensor:
        """`(C, C)`: the images of each class, in each group."""
        return cell_counts(self.labels, self.groups, *[len(self.tied)] * 2)

    @property
    def likely(self) -> bool:
        """Whether a shortcut is. A shallow cue can be legitimate, so look at the images too."""
        return bool(self.tied.any())

    @property
    def strength(self) -> float:
        """From 0 to 1: the share of the last layer's lead over chance that the shallow one has."""
        chance = 1 / max(int(judged_classes(self.labels.bincount()).sum()), 2)
        share = (self.shallow_accuracy - chance) / max(self.deep_accuracy - chance, 1e-6)
        return min(max(share, 0.0), 1.0)

    def assign(self, batches: Images) -> Tensor:
        """The groups of other images, or of their shallow features if these came from arrays."""
        if self._model is None:
            rows = read_evidence(batches, self._classifier.weight.shape[1])
            return self._classifier(rows).argmax(dim=1)
        check_in_order(batches)
        return self._classifier(frozen(self._model, batches).up_to(self.layer)).argmax(dim=1)

    def __str__(self) -> str:
        evidence = (
            f"{self.layer} alone tells the class of {self.shallow_accuracy:.1%} of the images, and "
            f"the last layer of {self.deep_accuracy:.1%}."
        )
        if not self.likely:
            return f"No shortcut was found: {evidence}"
        return (
            f"A shortcut is likely, in {int(self.tied.sum())} of the {len(self.labels.unique())} "
            f"classes: {evidence} {int(self.against.sum()):,} image(s) go against it."
        )


def find_groups(
    model: nn.Module, batches: Images, *, layer: str | None = None, seed: int = 0
) -> FoundGroups:
    """Give each image a group: the class that a linear classifier on a shallow layer takes it for.

    A shallow layer sees colour, texture and style, but not objects. Where it tells the classes
    all the same, those are tied to such a cue, and its confident errors go against it.

    Args:
        model: an OccamNet or a plain classifier, best with pretrained weights. Only its backbone
            is read, and it is left as it is.
        batches: `(images, labels)` of the training set, in order, with no augmentation.
        layer: one of the model's exits, or of those that `wrap` would give it. By default the
            second, or the first of only two.
        seed: deals the images into folds.
    """
    check_in_order(batches)
    features = labelled(model, batches)
    layer = _shallow_layer(features, layer)
    found = groups_in(features.up_to(layer), features, layer, seed)
    return replace(found, _model=model)


def groups_in(shallow_rows: Tensor, features: FrozenFeatures, layer: str, seed: int) -> FoundGroups:
    deep_rows, labels = features.classifier_input, features.labels
    original_of_row = originals_of(deep_rows, labels)
    # Or the shallow fit would take a doubtful image for the largest class.
    task = Task.dealt(original_of_row, labels, features.num_classes, seed).with_equal_classes()
    shallow = fit_linear([shallow_rows], task, [_SHALLOW_DECAY / len(labels.unique())])
    deep = fit_linear([deep_rows], task)
    is_original = original_of_row == torch.arange(len(labels))
    sizes = labels.bincount(minlength=features.num_classes)
    judged = judged_classes(sizes)
    (shallow_recall, shallow_score), (deep_recall, deep_score) = (
        _by_class(labels[judged[labels]], each.held_out[judged[labels]]) for each in (shallow, deep)
    )
    tied = shallow_score >= (_TIED * deep_score).clamp(min=_LEAST_SCORE_WITH_CONFLICTS)
    originals = labels[is_original].bincount(minlength=len(sizes))  # copies are no more evidence
    tied &= (sizes >= _LEAST_IMAGES) & (originals >= _LEAST_ORIGINALS)
    tied &= _beyond_chance(labels[is_original], shallow.held_out[is_original])
    scores = shallow.held_out.softmax(dim=1)
    if tied.any() and not estimate_conflicts(scores[is_original], labels[is_original]).significant:
        tied &= shallow_score >= _LEAST_SCORE
        if 2 * tied.sum() <= judged.sum():
            tied &= shallow_score >= _LEAST_SCORE_ALONE
    return FoundGroups(
        layer,
        labels,
        scores,
        tied,
        float(shallow_recall[judged].mean()),
        float(deep_recall[judged].mean()),
        None,
        shallow,
    )


def judged_classes(sizes: Tensor) -> Tensor:
    """Those with enough images to go by, if two have. A stray file would count as a whole class."""
    return sizes >= (_LEAST_IMAGES if (sizes >= _LEAST_IMAGES).sum() > 1 else 1)


def cell_counts(labels: Tensor, groups: Tensor, num_classes: int, num_groups: int) -> Tensor:
    cells = labels * num_groups + groups
    return cells.bincount(minlength=num_classes * num_groups).view(num_classes, num_groups)


def _shallow_layer(features: FrozenFeatures, layer: str | None) -> str:
    early = list(features.channels)[:-1]
    if layer is not None and layer not in early:
        raise ValueError(
            f"layer must be one of the early exits {early}, not {layer!r}. To read another, wrap "
            "the model with exits=."
        )
    return layer or early[:2][-1]


def _confusion(labels: Tensor, logits: Tensor) -> Tensor:
    """`(C, C)`: the images of each class that are taken for each class."""
    return cell_counts(labels, logits.argmax(dim=1), *[logits.shape[1]] * 2)


def _beyond_chance(labels: Tensor, logits: Tensor) -> Tensor:
    """Whether a class's images are surely taken for it more often than the other images are."""
    counts = _confusion(labels, logits)
    by_class = torch.stack([counts.diag(), counts.sum(dim=1), counts.sum(dim=0)], dim=1)
    return torch.tensor(
        [
            share_interval(right, size)[0] > share_interval(taken - right, len(labels) - size)[1]
            for right, size, taken in by_class.tolist()
        ]
    )


def _by_class(labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Recall, and the F1 score as it would be if the classes were of one size."""
    counts = _confusion(labels, logits)
    shares = counts / counts.sum(dim=1, keepdim=True).clamp(min=1)
    return shares.diag(), 2 * shares.diag() / (1 + shares.sum(dim=0))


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
