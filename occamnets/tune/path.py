"""Order sets of thresholds from cautious to bold, blind to the answers that will test them."""

from __future__ import annotations

import torch
from torch import Tensor

from occamnets.tune.costs import Costs
from occamnets.tune.frontier import Search
from occamnets.tune.observations import Observations

_NEWTON_STEPS = 12
# Of the logit of the chance that a step changes an answer: at its least sure image, and its slope.
_PRIOR = (0.0, -8.0)
_RIDGE = (0.5, 0.05)


def cautious_to_bold(
    seen: Observations, fitted: int, costs: Costs, floors: Tensor, parts: Tensor | None
) -> Tensor:
    """`(K, E)`: for each amount of time, the set that is expected to change the fewest answers.

    Only the first `fitted` images' answers are read. With `parts`, a change in a small part of
    the images counts for more.
    """
    changed = ~seen.agrees[:fitted]
    risk = _chance_of_change(seen.probability, changed)
    if parts is not None:
        sizes = (parts[:fitted] + 1).bincount()[parts[:fitted] + 1]
        risk[:fitted] += changed * (len(parts) / sizes).where(parts[:fitted] >= 0, 0)[:, None]
    allowed = seen.probability.where(seen.probability >= floors, torch.nan)
    return Search(allowed, -risk, costs).frontier().maximum(floors)


def _chance_of_change(probability: Tensor, changed: Tensor) -> Tensor:
    """`(N, E)`: for each step, a logistic fit on an image's rank by that step's gate."""
    gates = probability.nan_to_num(-1).T.contiguous()
    ranks = torch.searchsorted(gates.sort().values, gates).double() / len(probability)
    features = torch.stack([torch.ones_like(ranks), ranks], dim=2)
    known, outcomes = features[:, : len(changed)], changed.T[..., None].double()
    prior, ridge = features.new_tensor(_PRIOR)[:, None], features.new_tensor(_RIDGE).diag()
    weights = features.new_zeros(len(features), 2, 1)
    for _ in range(_NEWTON_STEPS):
        chance = (known @ weights).sigmoid()
        slope = known.mT @ (chance - outcomes) + ridge @ (weights - prior)
        weights -= torch.linalg.solve(known.mT @ (known * chance * (1 - chance)) + ridge, slope)
    chance = (features @ weights)[..., 0].sigmoid().T
    chance[:, -1] = 0
    return chance
