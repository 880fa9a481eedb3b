"""Refit a model's last layers on frozen features, so that a shortcut no longer pays."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, partial
from typing import cast

import torch
from torch import Tensor, nn

from occamnets._common.batches import check_in_order
from occamnets._common.groups import Column
from occamnets.debias.refitting.adjustment import adjusted_for, cue_of, is_unrelated
from occamnets.debias.refitting.choice import Plan, WorstGroup, best_plan
from occamnets.debias.refitting.frozen import FrozenFeatures, Images, labelled
from occamnets.debias.refitting.layers import LastLayers, can_focus, inputs_of
from occamnets.debias.refitting.linear import Fitted, fit_linear
from occamnets.debias.refitting.restyling import restyled
from occamnets.debias.refitting.result import Accuracies, Refitted
from occamnets.debias.refitting.shortcut import FoundGroups, find_groups
from occamnets.debias.refitting.task import Task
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
    place, and its backbone is not. Held-out images choose the decay by the group that does worst,
    and drop whichever of that adjustment, restyling and focused pooling does not help it.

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
    if groups is not None:
        check_in_order(batches)
    features = labelled(model, batches)
    inputs_of(model, features)  # refuses the wrong model before any work
    # Found for these very rows, so their order does not matter.
    find = partial(find_groups, model, replace(features, in_order=True), seed=seed)
    groups = find() if groups is None else groups
    found, cue = groups if isinstance(groups, FoundGroups) else None, cue_of(groups, features)
    against = cue.minority if cue else cast(FoundGroups, found).against
    real = [features] if balanced is None else [features, labelled(model, balanced)]
    labels = torch.cat([each.labels for each in real])
    ordinary, *extra = tasks = _tasks(real, seed)
    shortcut = cue is not None or balanced is not None
    cue = None if cue is None or is_unrelated(cue, ordinary) else cue
    score = WorstGroup.of(labels, against) if cue or extra else None
    adjusts, copies = bool(cue and strength), None
    if restyle and adjusts and _is_a_style(against, found or find()):
        copies = restyled(model, features, against, seed)

    def inputs_and_task(plan: Plan) -> tuple[list[tuple[Tensor, ...]], Task]:
        shares, rows = [(task, 1.0) for task in tasks], list(real)
        if cue and plan.adjusted:
            adjusted = adjusted_for(cue, ordinary, strength)
            shares = [(task, 1.0) for task in (adjusted, *map(Task.with_equal_classes, extra))]
        if copies and plan.restyled:
            rows.append(copies.features)
            shares.append((copies.task(ordinary, shares[0][0].weights), _RESTYLED_SHARE * strength))
        inputs = (inputs_of(model, each, plan.focused) for each in rows)
        return list(zip(*inputs, strict=True)), Task.joined(shares)

    @cache
    def fit_last(plan: Plan) -> Fitted:
        inputs, task = inputs_and_task(plan)
        return fit_linear(inputs[-1], task, score=score)

    focuses = (adjusts or bool(extra)) and all(can_focus(model, each) for each in real)
    plan = best_plan(Plan(adjusts, copies is not None, focuses), fit_last, score)
    last, (inputs, task) = fit_last(plan), inputs_and_task(plan)
    classifiers = [*(fit_linear(blocks, task, [last.decay]) for blocks in inputs[:-1]), last]
    layers = LastLayers.gated(classifiers, model, features, shortcut)._replace(focused=plan.focused)

    if extra:  # which an ordinary fit has not seen
        own, other = (inputs_of(model, each)[-1] for each in real)
        before = torch.cat([(fitted := fit_linear([own], ordinary)).held_out, fitted(other)])
    else:
        before = fit_last(Plan()).held_out
    layers.write_to(model, features)
    answers = layers.route([each.held_out[: len(labels)] for each in classifiers])
    return Refitted(
        model,
        found,
        int(against.sum()),
        Accuracies.of(before.argmax(dim=1) == labels, against),
        Accuracies.of(answers.classes == labels, against),
        exit_rates(answers.exits[: len(against)], len(classifiers)) if len(classifiers) > 1 else (),
        any(plan) or bool(extra),
        plan.restyled,
        layers,
    )


def _tasks(sets: list[FrozenFeatures], seed: int) -> list[Task]:
    """One for each, dealt into folds together, since one may hold copies of the other's images."""
    if len(sets) == 1:
        return [sets[0].task(seed)]
    rows, labels = (
        torch.cat([s.classifier_input for s in sets]),
        torch.cat([s.labels for s in sets]),
    )
    parts = vars(Task.of(rows, labels, sets[0].num_classes, seed)).values()
    sizes = [len(each.labels) for each in sets]
    return [Task(*each) for each in zip(*(part.split(sizes) for part in parts), strict=True)]


def _is_a_style(against: Tensor, found: FoundGroups) -> bool:
    """Restyling costs where the cue is deeper, or where given groups are of something else."""
    is_shallow = found.likely and found.strength >= _STYLE
    return is_shallow and bool(2 * found.against[against].sum() >= against.sum())
