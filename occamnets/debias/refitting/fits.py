"""Fit a model's classifiers with or without each part of a refit, and keep the parts that help."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from occamnets._common.inputs import Column, Groups, group_names, numbered
from occamnets.debias.refitting.frozen import FrozenFeatures
from occamnets.debias.refitting.layers import LastLayers, inputs_of
from occamnets.debias.refitting.linear import Fitted, fit_linear
from occamnets.debias.refitting.restyling import Copies
from occamnets.debias.refitting.shortcut import FoundGroups, cell_counts
from occamnets.debias.refitting.task import FEW, Task, WorstGroup, worth

_MANY = 200  # images, without which the worst group tells decays apart less well than the loss

_PSEUDO_COUNT = 0.5


class Plan(NamedTuple):
    """With no part, it is an ordinary fit."""

    adjusted: bool = False
    balanced: bool = False
    restyled: bool = False
    focused: bool = False


@dataclass(frozen=True)
class Fits:
    model: nn.Module
    real: list[FrozenFeatures]
    """The training images, and then any balanced ones."""
    tasks: list[Task]
    adjusted: Task
    """In place of the first."""
    copies: Copies | None
    copies_share: float
    score: WorstGroup | None
    decays: Sequence[float]
    _last_fits: dict[Plan, Fitted] = field(default_factory=dict)

    def best(self, plan: Plan, cue: Groups | None, against: Tensor) -> Plan:
        """`plan`, less each part that held-out images do better without.

        Args:
            against: `(N,)`, the bias-conflicting images among the cue's minority.
        """

        def kept(without: Plan, score: Callable[[Tensor], float], lead: float) -> Plan:
            scores = [score(self._last(each).held_out) for each in (without, plan)]
            return without if scores[0] > scores[1] + lead else plan

        if cue and plan.adjusted and not self._shows_a_shortcut(cue):
            return Plan(balanced=plan.balanced)
        score = self.score
        if cue and score and against.sum() >= FEW:
            # The rest of the minority have their own class's cue, so they favour the shortcut.
            cue, score = cue._replace(minority=against), WorstGroup.of(score.labels, against)
        if score:
            # A style covers the object too, so against one, focus must earn its place clearly.
            lead = -_clear_lead(score.judges) * plan.restyled
            plan = kept(plan._replace(focused=False), score, lead)
        if cue and plan.adjusted and (judges := int(cue.minority.sum())):
            # These two gain on nearly every shortcut, so chance should not drop them.
            lead, overall = _clear_lead(judges), partial(worth, task=self.tasks[0], cue=cue)
            plan = kept(plan._replace(restyled=False), overall, lead)
            plan = kept(Plan(balanced=plan.balanced), overall, lead)
        return plan

    def layers(self, plan: Plan, shortcut: bool) -> LastLayers:
        """The early exits take the last one's decay."""
        (*early, _), task = self._problem(plan)
        last = self._last(plan)
        classifiers = [*(fit_linear(blocks, task, [last.decay]) for blocks in early), last]
        layers = LastLayers.gated(classifiers, self.model, self.real[0], shortcut)
        return layers._replace(focused=plan.focused)

    def _shows_a_shortcut(self, cue: Groups) -> bool:
        """Groups that do not tell the class do if an ordinary fit fails their minority."""
        task, against = self.tasks[0], cue.minority
        if tells_the_class(cue, task):
            return True
        right = (self._last(Plan()).held_out[: len(against)].argmax(dim=1) == task.labels).float()
        gap = right[~against].mean() - right[against].mean()
        return bool(gap > 2 * _clear_lead(int(against.sum())))

    def _last(self, plan: Plan) -> Fitted:
        if plan not in self._last_fits:
            inputs, task = self._problem(plan)
            score = self.score if self.score and self.score.judges >= _MANY else None
            self._last_fits[plan] = fit_linear(inputs[-1], task, self.decays, score)
        return self._last_fits[plan]

    def _problem(self, plan: Plan) -> tuple[list[tuple[Tensor, ...]], Task]:
        """Each exit's blocks of features, and their task. Balanced images are always scored."""
        (training, *balanced), sets = self.tasks, list(self.real)
        if plan.adjusted:
            training, balanced = self.adjusted, [each.with_equal_classes() for each in balanced]
        shares = [(training, 1.0), *((each, float(plan.balanced)) for each in balanced)]
        if self.copies and plan.restyled:
            sets.append(self.copies.features)
            shares.append((self.copies.task(self.tasks[0], training.weights), self.copies_share))
        inputs = (inputs_of(self.model, each, plan.focused) for each in sets)
        return list(zip(*inputs, strict=True)), Task.joined(shares)


def _clear_lead(judges: int) -> float:
    """In accuracy: about a standard error on so many images, and no trifle."""
    return max(0.25 / math.sqrt(judges), 0.03)


def cue_of(given: Column | FoundGroups, features: FrozenFeatures) -> Groups | None:
    """The groups to work against. None if they were looked for, and no shortcut is likely."""
    labels = features.labels
    if isinstance(given, FoundGroups):
        if not given.labels.equal(labels):
            raise ValueError("These groups were found on other images, or in another order.")
        return Groups(given.groups, given.groups != labels) if given.likely else None
    numbers, names = numbered(group_names(given))
    if len(numbers) != len(labels) or (numbers < 0).any() or len(names) == len(labels) > 1:
        raise ValueError(
            f"groups must hold a name or a whole number for each of the {len(labels):,} images, "
            f"which several share. It has {int((numbers >= 0).sum()):,}, such as {names[:3]}."
        )
    counts = cell_counts(labels, numbers, features.num_classes, len(names))
    return Groups(numbers, 2 * counts[labels, numbers] <= counts.amax(dim=1)[labels])


def is_unrelated(cue: Groups, task: Task) -> bool:
    """Whether no class leans to any group, so that there is no shortcut in them."""
    return not (cue.minority.any() or tells_the_class(cue, task))


def tells_the_class(cue: Groups, task: Task) -> bool:
    """Groups such as "majority" and "minority" do not, and nor do those of something else."""
    counts = cell_counts(task.labels, cue.numbers, task.offsets.shape[1], len(cue.counts))
    guessed, guessed_blind = counts.amax(dim=0).sum(), counts.sum(dim=1).max()
    return bool(guessed - guessed_blind > 0.1 * (counts.sum() - guessed_blind))


def adjusted_for(cue: Groups, task: Task, strength: float) -> Task:
    labels, groups = task.labels, cue.numbers
    counts = cell_counts(labels, groups, task.offsets.shape[1], len(cue.counts))
    sizes = counts[labels, groups].float()
    is_shared = ((counts > 0).sum(dim=0) > 1).any()
    if not (is_shared and tells_the_class(cue, task)):
        return replace(task, weights=sizes**-strength)
    # Half each way. Weights alone leave the fit to a few images, and offsets alone cost more
    # on familiar images for the same gain.
    offsets = (counts + _PSEUDO_COUNT).log().log_softmax(dim=0).T[groups]
    return replace(task, weights=sizes ** (-strength / 2), offsets=strength / 2 * offsets)
