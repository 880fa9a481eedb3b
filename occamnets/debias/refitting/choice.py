"""Let held-out images say which parts of a refit stay."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from occamnets.debias.refitting.linear import Fitted
from occamnets.debias.refitting.task import FEW

_SHARPNESS = 8
# The lead by which the fit without each part must win. Few images judge, and the last two gain
# on nearly every shortcut.
_LEADS = {"focused": 0.0, "restyled": 0.03, "adjusted": 0.03}


class Plan(NamedTuple):
    adjusted: bool = False
    restyled: bool = False
    focused: bool = False


class WorstGroup(NamedTuple):
    """Scores held-out logits by the group that does worst. These images are their first rows."""

    labels: Tensor
    groups: Tensor

    @classmethod
    def of(cls, labels: Tensor, against: Tensor) -> WorstGroup | None:
        """None if too few images show what the shortcut costs. Balanced ones follow the others."""
        sides = torch.cat([against.long(), torch.full((len(labels) - len(against),), 2)])
        if int((sides > 0).sum()) < FEW:
            return None
        groups = 3 * (1 + labels) + sides
        for pooled in (sides, sides.clamp(max=1)):
            groups = groups.where(groups.bincount()[groups] >= FEW, pooled)
        return cls(labels, groups)

    def __call__(self, logits: Tensor) -> float:
        """A near miss counts in part, which steadies the choice, whatever the logits' scale."""
        logits, own = logits[: len(self.labels)], self.labels[:, None]
        leads = logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).amax(dim=1)
        right = (_SHARPNESS * leads / leads.abs().mean().clamp(min=1e-12)).sigmoid()
        sizes = self.groups.bincount()
        # As if each had some more images, all right, so that a leftover few cannot be the worst.
        extra = (FEW - sizes).clamp(min=0)
        return float(((self.groups.bincount(right) + extra) / (sizes + extra)).min())


def best_plan(plan: Plan, fit: Callable[[Plan], Fitted], score: WorstGroup | None) -> Plan:
    """`plan`, less each part that the worst group does better without."""
    if score is None:
        return plan._replace(focused=False)
    for part, lead in _LEADS.items():
        without = plan._replace(**{part: False})
        if score(fit(without).held_out) > score(fit(plan).held_out) + lead:
            plan = without
    return plan
