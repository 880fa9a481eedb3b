"""Open a gate only as far as its exit gives the last exit's answers."""

from __future__ import annotations

import torch
from torch import Tensor

from occamnets.model.head import lead_of

_MAY_CHANGE = 0.01  # of the answers, over all the gates
# An exit that leans on a shortcut is surer of its mistakes on shifted images than on familiar ones.
_SAFETY = 2.0


def least_leads(exit_logits: list[Tensor], shortcut: bool) -> list[float]:
    """For each exit, the lead of its top logit from which an image may leave; infinity for never.

    Args:
        exit_logits: `(N, C)` for each exit, from fits that did not see those images.
    """
    early, answers, leads = exit_logits[1:-1], exit_logits[-1].argmax(dim=1), []
    for logits in early:
        lead = lead_of(logits)
        changed = lead[logits.argmax(dim=1) != answers].sort(descending=True).values
        if shortcut:  # if no image shows where the exit goes wrong, it cannot be trusted at all
            least = _SAFETY * float(changed[0]) if len(changed) else torch.inf
        else:
            allowed = int(_MAY_CHANGE / len(early) * len(lead))
            least = float(changed[allowed]) + 1e-3 if allowed < len(changed) else 0.0
        leads.append(least if (lead >= least).any() else torch.inf)
    return [torch.inf, *leads, 0.0][-len(exit_logits) :]  # exit 0 never answers, unless alone
