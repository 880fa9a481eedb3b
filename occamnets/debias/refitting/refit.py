"""Refit a model's last layers on frozen features, so that a shortcut no longer pays."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from occamnets._common.batches import check_in_order
from occamnets._common.groups import Column
from occamnets.debias.refitting.adjustment import adjusted_for, cue_of, is_unrelated, joined
from occamnets.debias.refitting.frozen import FrozenFeatures, Images, labelled
from occamnets.debias.refitting.layers import LastLayers, inputs_of
from occamnets.debias.refitting.linear import Fitted, Task, fit_linear
from occamnets.debias.refitting.restyling import restyled
from occamnets.debias.refitting.result import Accuracies, Refitted
from occamnets.debias.refitting.shortcut import FoundGroups, find_groups, judged_classes
from occamnets.model.routing import exit_rates

_RESTYLED_SHARE = 0.75  # at a strength of 1


class _Part(NamedTuple):
    features: FrozenFeatures
    task: Task
    share: float  # of the weight, against the training images' 1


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
    place, and its backbone is not. An OccamNet's heads give way to linear ones, whose gates let
    an image leave only where the last exit would nearly always agree, and never if there is a
    shortcut.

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
        restyle: where a shallow layer tells most classes, also fit each image in the colours,
            texture and marks of another class. That reads the batches again, which a generator
            does not allow.
        seed: deals the images into folds, and chooses their new styles.
    """
    if not 0 <= strength < math.inf:
        raise ValueError(f"strength must be 0 or more, not {strength}.")
    if groups is not None:
        check_in_order(batches)
    features = labelled(model, batches)
    last_input = inputs_of(model, features)[-1]
    # Found for these very rows, so their order does not matter.
    find = partial(find_groups, model, replace(features, in_order=True), seed=seed)
    groups = find() if groups is None else groups
    found, cue = groups if isinstance(groups, FoundGroups) else None, cue_of(groups, features)
    against = cue.minority if cue else cast(FoundGroups, found).against
    ordinary = Task.of(features.labels, features.num_classes, seed)
    shortcut = cue is not None or balanced is not None
    cue = None if cue is None or is_unrelated(cue, ordinary) else cue
    # Decay favours the plainest cue, and familiar folds do not show what that costs.
    unadjusted = fit_linear([last_input], ordinary, to_the_end=cue is not None)
    adjusted = adjusted_for(cue, ordinary, strength) if cue and strength else ordinary
    before = [unadjusted.held_out]

    parts = [_Part(features, adjusted, 1.0)]
    if balanced is not None:
        extra = labelled(model, balanced)
        parts.append(_Part(extra, Task.of(extra.labels, features.num_classes, seed), 1.0))
        before.append(unadjusted(inputs_of(model, extra)[-1]))
    copies = None
    if restyle and adjusted is not ordinary and _is_a_style(against, found or find()):
        copies = restyled(model, features, against, seed)
    if copies is not None:
        task = copies.task(ordinary, adjusted.weights)
        parts.append(_Part(copies.features, task, _RESTYLED_SHARE * strength))

    is_ordinary = len(parts) == 1 and adjusted is ordinary
    classifiers = _fit_exits(model, parts, unadjusted if is_ordinary else None)
    held_out = [each.held_out for each in classifiers]
    layers = LastLayers.gated(classifiers, len(features.labels), shortcut)
    layers.write_to(model, features)

    ordinary_answers, answers = torch.cat(before).argmax(dim=1), layers.route(held_out)
    real, training = slice(len(ordinary_answers)), slice(len(features.labels))
    labels = torch.cat([part.task.labels for part in parts])[real]
    return Refitted(
        model,
        found,
        int(against.sum()),
        Accuracies.of(ordinary_answers == labels, against),
        Accuracies.of(answers.classes[real] == labels, against),
        exit_rates(answers.exits[training], len(classifiers)) if len(classifiers) > 1 else (),
        not is_ordinary,
        copies is not None,
        layers,
    )


def _is_a_style(against: Tensor, found: FoundGroups) -> bool:
    """Restyling costs where the cue is deeper, or where given groups are of something else."""
    tells_most_classes = 2 * found.tied.sum() > judged_classes(found.labels.bincount()).sum()
    return bool(tells_most_classes and 2 * found.against[against].sum() >= against.sum())


def _fit_exits(model: nn.Module, parts: list[_Part], last: Fitted | None) -> list[Fitted]:
    """The last exit, unless it is given, and then the others with its decay."""
    task = joined([(part.task, part.share) for part in parts])
    *early, final = zip(*(inputs_of(model, part.features) for part in parts), strict=True)
    last = last or fit_linear(final, task)
    return [*(fit_linear(blocks, task, [last.decay]) for blocks in early), last]
