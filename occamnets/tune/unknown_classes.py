"""Keep an exit shut if neither training nor the calibration images show it some class."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from occamnets.model.net import OccamNet
from occamnets.model.policy import named_classes
from occamnets.risk.observations import Observations


def without_untested_exits(
    seen: Observations, model: nn.Module, exits: Sequence[int | None]
) -> tuple[Observations, str | None]:
    """`seen` with NaN for the gates of those exits, which never opens them, and what to tell users.

    Args:
        exits: the model's exit at which each of `seen`'s steps ends.
    """
    if not isinstance(model, OccamNet):
        return seen, None
    unknown = model.exit_policy.unknown_classes().cpu()
    unknown[:, seen.classes] = unknown[0] = unknown[-1] = False
    if not unknown.any():
        return seen, None
    is_shut = torch.tensor([j is not None and bool(unknown[j].any()) for j in exits], device="cpu")
    return seen._replace(probability=seen.probability.masked_fill(is_shut, torch.nan)), (
        f"Training seldom showed {named_classes(unknown.any(dim=0))}, and these images never do, "
        "so the exits that may not know them stay shut. Give images of every class that the model "
        "can answer, or build it with only the classes that you need."
    )
