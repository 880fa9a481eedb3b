"""The loss that the ready-made loops train on: a named method, with the training set's groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from occamnets import debias
from occamnets._common.inputs import Groups
from occamnets.model.loss import OccamLoss
from occamnets.model.output import OccamOutput

MethodName = Literal["erm", "sd", "upweight", "gdro", "pgi"]


@dataclass(frozen=True)
class MethodChoice:
    name: MethodName = "erm"
    # SD's decay, or its majority's and minority's; upweighting's gamma; Group DRO's step size;
    # PGI's weight.
    strength: float | Sequence[float] = 0.0
    group_adjustment: float = 0.0

    @property
    def needs_groups(self) -> bool:
        return self.name not in ("erm", "sd") or isinstance(self.strength, Sequence)


class Objective(nn.Module):
    """Takes a model's output, the labels, and the samples' positions in the training set."""

    groups: Tensor | None
    weights: Tensor | None

    def __init__(
        self,
        criterion: nn.Module,
        groups: Tensor | None = None,
        record_gate_targets: bool = False,
        weights: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.criterion = criterion
        self.record_gate_targets = record_gate_targets
        self.register_buffer("groups", groups, persistent=False)
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, output: OccamOutput | Tensor, labels: Tensor, positions: Tensor) -> Tensor:
        extras = {"index": positions} if self.record_gate_targets else {}
        for name, column in (("groups", self.groups), ("sample_weight", self.weights)):
            if column is not None:
                extras[name] = column[positions.to(column.device, non_blocking=column.is_cuda)]
        return self.criterion(output, labels, **extras)


def build_objective(
    method: MethodChoice,
    model: nn.Module,
    loss: OccamLoss | None,
    groups: Groups | None,
    *,
    total_steps: int,
    record_gate_targets: bool,
    weights: Tensor | None = None,
) -> Objective:
    """`loss` is None for a plain model. `weights` are for a method that takes no groups."""
    record = record_gate_targets and loss is not None
    name, strength = method.name, method.strength
    if name == "erm" and weights is None:
        return Objective(nn.CrossEntropyLoss() if loss is None else loss, None, record)
    if not method.needs_groups:  # ERM is this with no decay
        return Objective(debias.SpectralDecoupling(strength, loss=loss), None, record, weights)
    assert groups is not None
    criterion: debias.Method
    if isinstance(strength, Sequence):
        criterion = debias.SpectralDecoupling(strength, loss=loss)
    elif name == "pgi":
        criterion = debias.PGI(model, total_steps, weight=strength, loss=loss)
    elif name == "upweight":
        criterion = debias.Upweighting(groups.counts, gamma=strength, loss=loss)
    else:
        criterion = debias.GroupDRO(
            groups.counts, step_size=strength, adjustment=method.group_adjustment, loss=loss
        )
    two_sided = name in ("sd", "pgi")
    return Objective(criterion, groups.minority.long() if two_sided else groups.numbers, record)
