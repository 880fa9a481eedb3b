"""Refit a model's last layers on frozen features, so that a shortcut no longer pays."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from occamnets._common.batches import check_in_order
from occamnets._common.groups import Column
from occamnets._common.modules import check_single_label
from occamnets.debias.refitting.adjustment import adjusted_for, cue_of, is_unrelated
from occamnets.debias.refitting.fits import Fits, Plan
from occamnets.debias.refitting.frozen import FrozenFeatures, Images, labelled
from occamnets.debias.refitting.layers import can_focus, inputs_of
from occamnets.debias.refitting.linear import DECAYS
from occamnets.debias.refitting.restyling import restyled
from occamnets.debias.refitting.result import Accuracies, Refitted
from occamnets.debias.refitting.shortcut import FoundGroups, find_groups
from occamnets.debias.refitting.task import Task
from occamnets.debias.refitting.worst_group import WorstGroup
from occamnets.model.routing import exit_rates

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
