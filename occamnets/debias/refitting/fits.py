"""Fit a model's classifiers with or without each part of a refit, and keep the parts that help."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from occamnets.debias.refitting.frozen import FrozenFeatures
from occamnets.debias.refitting.layers import LastLayers, inputs_of
from occamnets.debias.refitting.linear import Fitted, fit_linear
from occamnets.debias.refitting.restyling import Copies
from occamnets.debias.refitting.task import Task
from occamnets.debias.refitting.worst_group import WorstGroup

# By how much the fit without each part must win. Few images judge, and the last two gain on nearly
# every shortcut.
_LEADS = {"focused": 0.0, "restyled": 0.03, "adjusted": 0.03}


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
    _last_fits: dict[Plan, Fitted] = field(default_factory=dict)

    def best(self, plan: Plan) -> Plan:
        """`plan`, less each part that the worst group of held-out images does better without."""
        if (score := self.score) is None:
            return plan._replace(focused=False)
        for part, lead in _LEADS.items():
            without = plan._replace(**{part: False})
            if score(self._last(without).held_out) > score(self._last(plan).held_out) + lead:
                plan = without
        return plan

    def layers(self, plan: Plan, shortcut: bool) -> LastLayers:
        """The early exits take the last one's decay."""
        (*early, _), task = self._problem(plan)
        last = self._last(plan)
        classifiers = [*(fit_linear(blocks, task, [last.decay]) for blocks in early), last]
        layers = LastLayers.gated(classifiers, self.model, self.real[0], shortcut)
        return layers._replace(focused=plan.focused)

    def _last(self, plan: Plan) -> Fitted:
        if plan not in self._last_fits:
            inputs, task = self._problem(plan)
            self._last_fits[plan] = fit_linear(inputs[-1], task, score=self.score)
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
