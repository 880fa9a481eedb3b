"""Find the images that go against a shortcut, by a shallow layer's errors or by a high loss."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.answers import class_logits, probabilities, top_class
from occamnets._common.inputs import (
    check_batches,
    check_in_order,
    check_probabilities,
    images_and_labels,
    read_labels,
    read_shallow,
)
from occamnets._common.probe import evaluating, logits_of, placement
from occamnets.debias.features import FrozenFeatures, Images, features_of
from occamnets.debias.linear_probe import FEW, LinearProbe, Targets, find_originals, fit_probe
from occamnets.risk.observations import share_interval

# Divided by the number of classes. It is high, so that the shallow probe takes the plainest cue.
_SHALLOW_DECAY = 0.01
_TIED = 0.85  # the share of the last layer's F1 score for a class that the shallow one must reach
# Colour alone tells a few classes of many ordinary sets fairly well, such as ships.
_LEAST_SCORE, _LEAST_SCORE_ALONE = 0.82, 0.9
# Conflicting images lower the score, and ordinary sets have none, so with them less is enough.
_LEAST_SCORE_WITH_CONFLICTS = 0.7
# Under a half, since the shallow layer sees a little of the object, which hides some conflicts.
_LEAST_CONFLICT_PROBABILITY = 0.25
_LEAST_IMAGES, _LEAST_ORIGINALS = 10, 5  # in a class

_INVERSE_TEMPERATURES = torch.logspace(-1, 5, 37, base=2).tolist()
_EM_STEPS = 50
_INTERVAL = 1.92  # of log-likelihood below the maximum, for a 95% confidence interval
_LEAST_GAIN = 6.0  # of log-likelihood, over a fit with no conflicting images
_LEAST_RATE = 0.02  # a little above the share of wrong labels in ordinary data sets


@dataclass(frozen=True)
class FoundGroups:
    """The groups that `find_groups` inferred for N images in C classes. It prints as a summary.

    Every figure is from held-out folds.

    Attributes:
        layer: The shallow layer that was probed.
        labels: The `(N,)` labels.
        scores: The `(N, C)` class probabilities from the shallow probe.
        tied: For each class, whether the shallow probe predicts it nearly as well as the deep one.
        shallow_accuracy: The shallow probe's class-balanced accuracy, without any tiny classes.
        deep_accuracy: The same for a probe on the last layer.
    """

    layer: str
    labels: Tensor
    scores: Tensor
    tied: Tensor
    shallow_accuracy: float
    deep_accuracy: float
    _model: nn.Module | None = field(repr=False)
    _classifier: LinearProbe = field(repr=False)

    @property
    def groups(self) -> Tensor:
        """`(N,)`: the class that each image looks like to the shallow layer."""
        return top_class(self.scores)

    @cached_property
    def against(self) -> Tensor:
        """`(N,)`: whether each image is bias-conflicting, by clearly looking like another class."""
        conflicting, _ = _estimate_conflicts(self.scores, self.labels)
        return (self.groups != self.labels) & (conflicting > _LEAST_CONFLICT_PROBABILITY)

    @property
    def counts(self) -> Tensor:
        """`(C, C)`: the number of images of each class in each group."""
        return _confusion(self.labels, self.scores)

    @property
    def likely(self) -> bool:
        """Whether a shortcut is likely. A shallow cue can be legitimate, so look at the images."""
        return bool(self.tied.any())

    @property
    def strength(self) -> float:
        """From 0 to 1: the shallow probe's accuracy above chance, over the deep probe's."""
        chance = 1 / max(int(_scored_classes(self.labels.bincount()).sum()), 2)
        share = (self.shallow_accuracy - chance) / max(self.deep_accuracy - chance, 1e-6)
        return min(max(share, 0.0), 1.0)

    def assign(self, batches: Images) -> Tensor:
        """The groups of other `batches`, or of shallow features if these came from arrays."""
        if self._model is None:
            rows = read_shallow(batches, self._classifier.weight.shape[1])
        else:
            check_in_order(batches)
            rows = features_of(self._model, batches).up_to(self.layer)
        return top_class(self._classifier(rows))

    def __str__(self) -> str:
        accuracies = (
            f"a linear probe on {self.layer} has an accuracy of {self.shallow_accuracy:.1%}, and "
            f"one on the last layer has {self.deep_accuracy:.1%}."
        )
        if not self.likely:
            return f"No shortcut was found: {accuracies}"
        return (
            f"A shortcut is likely, in {int(self.tied.sum())} of the {len(self.labels.unique())} "
            f"classes: {accuracies} {int(self.against.sum()):,} image(s) go against it."
        )


def find_groups(
    model: nn.Module, batches: Images, *, layer: str | None = None, seed: int = 0
) -> FoundGroups:
    """Look for a shortcut, and infer each image's group, without any group labels.

    ```python
    found = debias.find_groups(model, training_loader)
    print(found.likely, found.against.sum())
    ```

    An image's group is the class that a linear probe on a shallow layer predicts for it. Such a
    layer sees colour, texture and style, but not objects. If it still predicts a class well, the
    class is correlated with such a cue, and the probe's confident errors go against the shortcut.

    Args:
        model: An OccamNet or a plain classifier, ideally with pretrained weights. Only its backbone
            is read, and it is not changed.
        batches: The training set as batches of `(images, labels)`, unshuffled and not augmented, or
            its `FrozenFeatures`.
        layer: The module to probe: one that an exit follows, or would after `wrap`. By default the
            second, or the first if there are only two.
        seed: The seed for the folds.
    """
    check_in_order(batches)
    features = features_of(model, batches, labelled=True)
    early = list(features.channels)[:-1]
    if layer is not None and layer not in early:
        raise ValueError(
            f"layer must be one of the early exits {early}, not {layer!r}. To read another, wrap "
            "the model with exits=."
        )
    layer = layer or early[:2][-1]
    return _compare_probes(features.up_to(layer), features, seed, layer, model)


def find_groups_from_arrays(
    features: Any, labels: Any, shallow: Any, *, seed: int = 0
) -> FoundGroups:
    """Look for a shortcut as `find_groups` does, in features that you already have.

    Examples:
        >>> labels = torch.arange(200) % 2
        >>> place = labels.where(torch.arange(200) % 25 > 0, 1 - labels)
        >>> features = torch.stack([labels, place], dim=1) + 0.3 * torch.randn(200, 2)
        >>> found = find_groups_from_arrays(features, labels, shallow=place)
        >>> found.likely, int(found.against.sum())
        (True, 8)

    Args:
        features: `(N, width)` features from a deep layer, or a good model's probabilities.
        labels: `(N,)` classes, numbered from 0.
        shallow: `(N, width)` features from a layer that sees only colour and texture, or a weak
            model's held-out probabilities or `(N,)` predicted classes.
        seed: The seed for the folds.
    """
    deep = FrozenFeatures.from_arrays(features, labels)
    if len(rows := read_shallow(shallow)) != len(deep.labels):
        raise ValueError(f"shallow has {len(rows):,} rows, and features {len(deep.labels):,}.")
    return _compare_probes(rows, deep, seed, "shallow", None)


def jtt_groups(model: nn.Module, batches: Iterable[Any], *, share: float = 0.2) -> Tensor:
    """Infer two groups as Just Train Twice does: 1 for the samples with the highest loss, else 0.

    Args:
        model: A model trained with plain cross-entropy for about one epoch. It is not changed.
        batches: The whole training set as batches of `(images, labels)`, unshuffled and not
            augmented.
        share: The share of the samples that go into group 1. It is rounded, perhaps to none.
    """
    check_batches(batches)
    if not 0 <= share <= 1:
        raise ValueError(f"share must be between 0 and 1, not {share}.")
    check_in_order(batches)
    losses = [torch.zeros(0, device="cpu")]
    with evaluating(model), torch.no_grad():
        for images, target in map(images_and_labels, batches):
            if target is None:
                raise TypeError("jtt_groups needs batches of (images, labels), not images alone.")
            logits = logits_of(model(images.to(*placement(model)))).float().cpu()
            labels = read_labels(target, logits)
            check_probabilities(labels)
            loss = F.cross_entropy(class_logits(logits), labels.target, reduction="none")
            losses.append(labels.only_counted(loss, fill=-torch.inf))
    loss = torch.cat(losses)
    if len(loss) == 0 or loss.isnan().any():
        raise ValueError("jtt_groups needs at least one image, and a model whose loss is not NaN.")
    hard = loss.argsort(descending=True, stable=True)[: round(share * int(loss.isfinite().sum()))]
    return torch.zeros_like(loss, dtype=torch.long).index_fill(0, hard, 1)


def cell_counts(labels: Tensor, groups: Tensor, num_classes: int, num_groups: int) -> Tensor:
    """Count the images of each class in each group."""
    cells = labels * num_groups + groups
    return cells.bincount(minlength=num_classes * num_groups).view(num_classes, num_groups)


def _compare_probes(
    shallow_rows: Tensor, features: FrozenFeatures, seed: int, layer: str, model: nn.Module | None
) -> FoundGroups:
    """Probe the shallow and the last layer, and find the classes that both tell nearly as well."""
    labels, sizes = features.labels, features.labels.bincount(minlength=features.num_classes)
    originals = find_originals(features.classifier_input, labels)
    # Unbalanced, the shallow probe would take a doubtful image for the largest class.
    targets = Targets.of(originals, labels, features.num_classes, seed).class_balanced()
    shallow = fit_probe([shallow_rows], targets, [_SHALLOW_DECAY / len(labels.unique())])
    deep = fit_probe([features.classifier_input], targets)
    scored = _scored_classes(sizes)
    (shallow_accuracy, shallow_f1), (deep_accuracy, deep_f1) = (
        _accuracy_and_f1(labels, each.held_out, scored) for each in (shallow, deep)
    )
    tied = shallow_f1 >= (_TIED * deep_f1).clamp(min=_LEAST_SCORE_WITH_CONFLICTS)

    distinct = originals == torch.arange(len(labels))  # copies add nothing to a significance test
    counts = _confusion(labels[distinct], shallow.held_out[distinct])
    tied &= (sizes >= _LEAST_IMAGES) & (counts.sum(dim=1) >= _LEAST_ORIGINALS)
    tied &= _beyond_chance(counts)
    scores = probabilities(shallow.held_out)
    if tied.any() and not _estimate_conflicts(scores[distinct], labels[distinct])[1]:
        tied &= shallow_f1 >= _LEAST_SCORE
        if 2 * tied.sum() <= scored.sum():
            tied &= shallow_f1 >= _LEAST_SCORE_ALONE
    return FoundGroups(layer, labels, scores, tied, shallow_accuracy, deep_accuracy, model, shallow)


def _scored_classes(sizes: Tensor) -> Tensor:
    """Leave out tiny classes, such as a stray file makes, provided that two others remain."""
    return sizes >= (_LEAST_IMAGES if (sizes >= _LEAST_IMAGES).sum() > 1 else 1)


def _confusion(labels: Tensor, logits: Tensor) -> Tensor:
    return cell_counts(labels, top_class(logits), logits.shape[1], logits.shape[1])


def _accuracy_and_f1(labels: Tensor, logits: Tensor, scored: Tensor) -> tuple[float, Tensor]:
    """Give the accuracy and each class's F1, as if the `scored` classes were all of one size."""
    counts = _confusion(labels, logits) * scored[:, None]
    shares = counts / counts.sum(dim=1, keepdim=True).clamp(min=1)
    return float(shares.diag()[scored].mean()), 2 * shares.diag() / (1 + shares.sum(dim=0))


def _beyond_chance(confusion: Tensor) -> Tensor:
    """Whether each class is predicted significantly more often for its own images than others."""
    total = int(confusion.sum())
    by_class = torch.stack([confusion.diag(), confusion.sum(dim=1), confusion.sum(dim=0)], dim=1)
    return torch.tensor(
        [
            share_interval(right, size)[0] > share_interval(taken - right, total - size)[1]
            for right, size, taken in by_class.tolist()
        ]
    )


def _estimate_conflicts(scores: Tensor, labels: Tensor) -> tuple[Tensor, bool]:
    """Give each image's probability of being bias-conflicting, and whether significantly many are.

    A probe errs on images that it is unsure of, whereas a conflicting image shows another class's
    cue as clearly as any. So the labels are fitted as a mixture, like noisy labels: the cue follows
    the probe's `scores` at some temperature, and at some rate the label is another class.
    """
    sizes, logits = labels.bincount(), scores.clamp(min=1e-30).log()
    weights = 1 / sizes.clamp(min=FEW)[labels].double()
    weights *= weights.sum() / weights.square().sum()  # they add up to the effective sample size
    # A row for each temperature: each label's likelihood if it agrees with the cue, and if not.
    own = torch.arange(len(labels)), labels
    agreeing = torch.stack([probabilities(each * logits)[own] for each in _INVERSE_TEMPERATURES])
    agreeing = agreeing.double().clamp(min=1e-30)
    conflicting = (1 - agreeing) / max(int(sizes.count_nonzero()) - 1, 1)
    rates = torch.full_like(agreeing[:, 0], 0.1)
    for _ in range(_EM_STEPS):
        likelihoods = torch.lerp(agreeing, conflicting, rates[:, None])
        posteriors = rates[:, None] * conflicting / likelihoods
        rates = posteriors @ weights / weights.sum()
    fits = likelihoods.log() @ weights
    gain = fits.max() - (agreeing.log() @ weights).max()
    # Where the probe is equally sure of every image, all temperatures fit. Its errors are then
    # taken for conflicts, by choosing the lowest temperature that the labels allow.
    coldest = (fits >= fits.max() - _INTERVAL).nonzero().max()
    significant = gain >= _LEAST_GAIN and rates[fits.argmax()] >= _LEAST_RATE
    return posteriors[coldest].float(), bool(significant)
