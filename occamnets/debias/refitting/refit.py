"""Refit a model's last layers on frozen features, so that a shortcut no longer pays."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from occamnets._common.batches import check_in_order
from occamnets.debias.refitting.adjustment import Cue, with_balanced
from occamnets.debias.refitting.frozen import Images, labelled
from occamnets.debias.refitting.gates import least_leads
from occamnets.debias.refitting.layers import LastLayers, inputs_of
from occamnets.debias.refitting.linear import Task, fit_linear
from occamnets.debias.refitting.result import Accuracies, Refitted
from occamnets.debias.refitting.shortcut import FoundGroups, find_groups
from occamnets.model.routing import exit_rates


def refit(
    model: nn.Module,
    batches: Images,
    *,
    groups: Tensor | Sequence[Hashable] | FoundGroups | None = None,
    balanced: Images | None = None,
    strength: float = 1.0,
    seed: int = 0,
) -> Refitted:
    """Fit new last layers that do not lean on a shortcut, and say what that gained and cost.

    Each classifier is fitted with a head start for the class that an image's group suggests, and
    answers without it, so it must learn what the group does not tell. The model is changed in
    place, and its backbone is not. An OccamNet's heads give way to linear ones, whose gates let
    an image leave only where the last exit would nearly always agree.

    Args:
        model: a plain classifier or an OccamNet, best with pretrained weights. Its last layers
            need no training.
        batches: `(images, labels)` of the training set, with no augmentation, or their
            `FrozenFeatures`.
        groups: for each image in order, a name or number for its cue, such as its background. By
            default `find_groups` looks for them, and if it sees no shortcut nothing is adjusted.
        balanced: more labelled images, in which the cue tells nothing of the class. A few for each
            class and group help.
        strength: more gives up familiar accuracy for shifted. 0 is an ordinary fit.
        seed: deals the images into folds.
    """
    if not 0 <= strength < math.inf:
        raise ValueError(f"strength must be 0 or more, not {strength}.")
    if groups is not None:
        check_in_order(batches)
    features = labelled(model, batches)
    inputs = [[each] for each in inputs_of(model, features)]
    if groups is None:  # found for these very rows, so their order does not matter
        groups = find_groups(model, replace(features, in_order=True), seed=seed)
    cue = Cue.of(groups, features)
    ordinary = Task.of(features.labels, features.num_classes, seed)
    task = cue.adjust(ordinary, strength)
    # Decay favours the plainest cue, and familiar folds do not show what that costs.
    unadjusted = fit_linear(inputs[-1], ordinary, to_the_end=cue.groups is not None)
    if balanced is not None:
        extra = labelled(model, balanced)
        task = with_balanced(task, Task.of(extra.labels, features.num_classes, seed))
        for blocks, more in zip(inputs, inputs_of(model, extra), strict=True):
            blocks.append(more)

    last = unadjusted if task is ordinary else fit_linear(inputs[-1], task)
    classifiers = [*(fit_linear(blocks, task, [last.decay]) for blocks in inputs[:-1]), last]
    held_out, count = [each.held_out for each in classifiers], len(features.labels)
    shortcut = cue.groups is not None or balanced is not None
    layers = LastLayers(classifiers, least_leads(held_out, shortcut))
    layers.write_to(model)

    answers, before = layers.route(held_out), unadjusted.held_out
    if balanced is not None:
        before = torch.cat([before, unadjusted(inputs[-1][1])])
    return Refitted(
        model,
        groups if isinstance(groups, FoundGroups) else None,
        int(cue.against.sum()),
        Accuracies.of(before.argmax(dim=1) == task.labels, cue.against),
        Accuracies.of(answers.classes == task.labels, cue.against),
        exit_rates(answers.exits[:count], len(classifiers)) if len(classifiers) > 1 else (),
        task is not ordinary,
        layers,
    )
