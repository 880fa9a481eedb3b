"""Refit a model's last layers on frozen features, so that a shortcut no longer pays."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from occamnets._common.answers import exit_rates
from occamnets._common.inputs import (
    IGNORED,
    Column,
    check_in_order,
    read_classes,
    read_evidence,
    read_rows,
)
from occamnets._common.probe import check_single_label
from occamnets.debias.refitting.fits import Fits, Plan, adjusted_for, cue_of, is_unrelated
from occamnets.debias.refitting.frozen import FrozenFeatures, Images, labelled
from occamnets.debias.refitting.layers import can_focus, inputs_of
from occamnets.debias.refitting.linear import DECAYS
from occamnets.debias.refitting.restyling import restyled
from occamnets.debias.refitting.result import Accuracies, Refitted
from occamnets.debias.refitting.shortcut import FoundGroups, find_groups, groups_in
from occamnets.debias.refitting.task import Task, WorstGroup

_RESTYLED_SHARE = 0.75  # at a strength of 1
_STYLE = 0.93  # the strength of a shortcut that the shallow layer holds nearly all of


def refit(
    model: nn.Module,
    batches: Images,
    *,
    groups: Column | FoundGroups | None = None,
    balanced: Images | None = None,
    strength: float = 1.0,
    restyle: bool = True,
    seed: int = 0,
) -> Refitted:
    """Fit new last layers that do not lean on a shortcut, and say what that gained and cost.

    Each classifier is fitted with a head start for the class that an image's group suggests, and
    answers without it, so it must learn what the group does not tell. The model is changed in
    place, and its backbone is not. Held-out images choose the decay, and drop whichever of that
    adjustment, restyling and focused pooling they do better without.

    An OccamNet that was trained with a new last head keeps its heads, and lets as many images leave
    as before. Any other gets linear ones, whose gates let an image leave only where the last exit
    would nearly always agree, and never if there is a shortcut.

    Args:
        model: a plain classifier or an OccamNet, best with pretrained weights. Its last layers
            need no training.
        batches: `(images, labels)` of the training set, with no augmentation, or their
            `FrozenFeatures`.
        groups: for each image in order, a name or number for its cue, such as its background. By
            default `find_groups` looks for them, and if it sees no shortcut nothing is adjusted.
        balanced: more labelled images, in which the cue tells nothing of the class. A few for each
            class and group help.
        strength: more gains on images that go against the shortcut, and loses on the others. 0 is
            an ordinary fit.
        restyle: where a shallow layer holds the whole shortcut, also fit each image in the colours,
            texture and marks of another class. That reads the batches again, which a generator
            does not allow.
        seed: deals the images into folds, and chooses their new styles.
    """
    if not 0 <= strength < math.inf:
        raise ValueError(f"strength must be 0 or more, not {strength}.")
    check_single_label(model)
    if groups is not None:
        check_in_order(batches)
    features = labelled(model, batches)
    inputs_of(model, features)  # refuses the wrong model before any work
    # Found for these very rows, so their order does not matter.
    find = partial(find_groups, model, replace(features, in_order=True), seed=seed)
    groups = find() if groups is None else groups
    found, cue = groups if isinstance(groups, FoundGroups) else None, cue_of(groups, features)
    # The fit gains from every image whose group is not its class, conflicting or only ambiguous.
    minority = cue.minority if cue else cast(FoundGroups, found).groups != features.labels
    against = found.against if found else minority
    real = [features] if balanced is None else [features, labelled(model, balanced)]
    tasks, labels = _tasks(real, seed), torch.cat([each.labels for each in real])
    has_balanced = balanced is not None
    cue = None if cue is None or is_unrelated(cue, tasks[0]) else cue
    shortcut = cue is not None or has_balanced
    adjusts, copies = bool(cue and strength), None
    if restyle and adjusts and _is_a_style(minority, found or find()):
        copies = restyled(model, features, minority, seed)

    adjusted = adjusted_for(cue, tasks[0], strength) if cue else tasks[0]
    score = WorstGroup.of(labels, minority) if cue or has_balanced else None
    # Decay favours the plainest cue. With nothing against that, the folds do not show the cost.
    decays = DECAYS[-1:] if cue and not (strength or has_balanced) else DECAYS
    fits = Fits(model, real, tasks, adjusted, copies, _RESTYLED_SHARE * strength, score, decays)
    focuses = bool(score) and (adjusts or has_balanced)
    focuses &= all(can_focus(model, each) for each in real)
    plan = fits.best(Plan(adjusts, has_balanced, copies is not None, focuses), cue, against)
    layers = fits.layers(plan, shortcut)
    ordinary = fits.layers(Plan(), shortcut) if any(plan) else layers
    layers.write_to(model, features)
    if absent := features.num_classes - len(labels.unique()):
        warnings.warn(
            f"{absent:,} of the model's {features.num_classes:,} classes have no images here, and "
            "it will no longer answer with those. To keep them, give images of every class.",
            stacklevel=2,
        )

    before, after = (each.held_out(len(labels)) for each in (ordinary, layers))
    num_exits = len(layers.classifiers)
    return Refitted(
        model,
        found,
        int(against.sum()),
        Accuracies.of(before.classes == labels, against),
        Accuracies.of(after.classes == labels, against),
        exit_rates(after.exits[: len(against)], num_exits) if num_exits > 1 else (),
        any(plan),
        plan.restyled,
        layers,
    )


def _tasks(sets: list[FrozenFeatures], seed: int) -> list[Task]:
    """One for each, dealt into folds together, since one may hold copies of the other's images."""
    if len(sets) == 1:
        return [sets[0].task(seed)]
    rows = torch.cat([each.classifier_input for each in sets])
    labels = torch.cat([each.labels for each in sets])
    parts = vars(Task.of(rows, labels, sets[0].num_classes, seed)).values()
    sizes = [len(each.labels) for each in sets]
    return [Task(*each) for each in zip(*(part.split(sizes) for part in parts), strict=True)]


def _is_a_style(minority: Tensor, found: FoundGroups) -> bool:
    """Restyling costs where the cue is deeper, or where given groups are of something else."""
    is_shallow = found.likely and found.strength >= _STYLE
    return is_shallow and bool(2 * (found.groups != found.labels)[minority].sum() >= minority.sum())


def find_groups_from_arrays(
    features: Any, labels: Any, shallow: Any, *, seed: int = 0
) -> FoundGroups:
    """Give each image a group: the class that `shallow` suggests. It says if that is a shortcut.

    >>> import torch
    >>> labels = torch.arange(200) % 2
    >>> place = labels.where(torch.arange(200) % 25 > 0, 1 - labels)
    >>> features = torch.stack([labels, place], dim=1) + 0.3 * torch.randn(200, 2)
    >>> found = find_groups_from_arrays(features, labels, shallow=place)
    >>> found.likely, int(found.against.sum())
    (True, 8)

    Args:
        features: `(N, width)`, from a layer that sees objects, or a good model's probabilities.
        labels: `(N,)` classes, numbered from 0.
        shallow: `(N, width)`, from a layer that sees only colour and texture, or the probabilities
            or `(N,)` classes that a weak model predicts for images that it was not trained on.
        seed: deals the images into folds.
    """
    deep = _frozen(features, labels)
    if len(rows := read_evidence(shallow)) != len(deep.labels):
        raise ValueError(f"shallow has {len(rows):,} rows, and features {len(deep.labels):,}.")
    return groups_in(rows, deep, "shallow", seed)


def refit_from_arrays(
    features: Any,
    labels: Any,
    groups: Column | FoundGroups,
    *,
    balanced: tuple[Any, Any] | None = None,
    strength: float = 1.0,
    seed: int = 0,
) -> Refitted:
    """Fit a linear layer that does not lean on a shortcut. It is the result's `model`.

    >>> import torch
    >>> features, labels, groups = torch.randn(60, 8), torch.arange(60) % 2, ["a", "b", "c"] * 20
    >>> refit_from_arrays(features, labels, groups).model
    Linear(in_features=8, out_features=2, bias=True)

    Args:
        features: `(N, width)`, of the training images.
        labels: `(N,)` classes, numbered from 0.
        groups: for each image, a name or number for its cue, such as its background; or what
            `find_groups_from_arrays` gave.
        balanced: the `(features, labels)` of more images, in which the cue tells nothing.
        strength: more gains on images that go against the shortcut, and loses on the others.
        seed: deals the images into folds.
    """
    if groups is None:
        raise ValueError("Give each image's group, or what find_groups_from_arrays gives.")
    if not (balanced is None or (isinstance(balanced, tuple | list) and len(balanced) == 2)):
        raise ValueError("balanced must be a pair: (features, labels).")
    training = _frozen(features, labels)
    with torch.inference_mode(False):
        layer = nn.utils.skip_init(nn.Linear, training.rows.shape[1], training.num_classes)
    extra = None if balanced is None else _frozen(*balanced, *layer.weight.shape)
    return refit(
        layer, training, groups=groups, balanced=extra, strength=strength, restyle=False, seed=seed
    )


def _frozen(
    features: Any, labels: Any, num_classes: int | None = None, width: int | None = None
) -> FrozenFeatures:
    rows = read_rows(features, "features", width)
    labels = read_classes(
        labels.tolist() if hasattr(labels, "tolist") else labels, len(rows), num_classes
    )
    if (labels == IGNORED).any():
        raise ValueError(f"Every row needs a label. Leave out those labelled {IGNORED}.")
    return FrozenFeatures(rows, labels, {}, num_classes or int(labels.max()) + 1)
