"""Enter a training batch in a model's ledger, and open its exits as far as that allows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from occamnets._common.labels import Labels
from occamnets.model.head import margin_logit
from occamnets.model.net import OccamNet
from occamnets.model.routing import exits_taken, gate_probability

_COMMON, _MOST_RARITY = 0.25, 30


@torch.no_grad()
def enter_batch(model: OccamNet, logits: Tensor, labels: Labels, ranks: Any = None) -> None:
    """`logits` are `(B, E, C)`. With mixed labels, an answer is worth its share of the label."""
    answers, probability = logits.argmax(dim=2), gate_probability(margin_logit(logits))
    if labels.soft:
        mistaken = labels.target.amax(dim=1, keepdim=True) - labels.target.gather(1, answers)
    else:
        mistaken = (answers != labels.target[:, None]).float()
    lost = mistaken - mistaken[:, -1:]
    if model.cut.keeps_classifier:
        # A new head can memorise faster than that classifier, so its corrections prove nothing.
        lost = lost.clamp(min=0) * (1 + mistaken[:, :1] * (_rarity(model) - 1))
    exits = torch.arange(logits.shape[1], device=logits.device)
    left = exits_taken(probability, model.thresholds)[:, None] == exits
    counted = (labels.counted & logits.sum(dim=(1, 2)).isfinite())[:, None]
    amounts = torch.stack([torch.ones_like(lost), mistaken, left, lost]).where(counted, 0)
    model.ledger.record(probability, amounts, ranks)
    model.set_gates(model.ledger.thresholds()[1:-1], read_margin=True)


def _rarity(model: OccamNet) -> Tensor:
    """How many answers one counts for, if it is lost on an image that exit 0 gets wrong.

    Where so shallow an exit seldom errs, the data has a shortcut. The few images that go against it
    are then the ones that early exits lose, and a budget for all images would give them all away.
    """
    visits, mistakes = model.ledger.recent[:2, 0].sum(dim=1)
    return (_COMMON * (visits + 1) / (mistakes + 1)).square().clamp(1, _MOST_RARITY)
