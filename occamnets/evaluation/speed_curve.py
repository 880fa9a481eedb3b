"""What other thresholds would have scored, and how fast they would have run."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from occamnets.backbone.probe import placement
from occamnets.evaluation.outcomes import Outcomes
from occamnets.inference.runtimes.runner import Options
from occamnets.inference.runtimes.tuning import tuned_copy
from occamnets.inference.search.choice import points
from occamnets.inference.search.costs import stage_costs
from occamnets.inference.search.frontier import NEVER, Search
from occamnets.inference.search.operating_point import CurvePoint
from occamnets.inference.search.timing import describe_device
from occamnets.model.net import OccamNet

_STEPS = 41


class SpeedCurve(NamedTuple):
    sweep: list[CurvePoint]  # one threshold for every gate: from 0, where all leave, to never
    own: CurvePoint
    timed_on: str


def speed_curve(model: OccamNet, outcomes: Outcomes, batch: Tensor) -> SpeedCurve:
    """No label chooses a point, so unlike calibration's curve this one is fair on test images."""
    device, options = placement(model)[0], Options()
    costs = stage_costs(tuned_copy(model), options, batch.to(*placement(model)), progress=True)
    gates = outcomes.gate.index_fill(1, torch.tensor(0), torch.nan)  # nobody leaves at exit 0
    search = Search(gates, outcomes.right, costs)
    ranked = outcomes.gate[:, 1:-1].flatten().sort().values
    spread = ranked[torch.linspace(0, len(ranked) - 1, _STEPS if len(ranked) else 0).long()]
    common = torch.cat([spread, torch.tensor([0.0, NEVER])]).unique()
    *sweep, own = points(
        search,
        torch.cat([common[:, None].expand(-1, outcomes.num_exits), model.thresholds[None].cpu()]),
    )
    return SpeedCurve(sweep, own, f"batches of {len(batch)} on {describe_device(device, options)}")
