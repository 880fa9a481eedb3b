"""The paper's learned gates: their targets and their loss."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.inputs import Labels

_UNSEEN = -1


class GateRecord(nn.Module):
    """Whether each exit was right on each sample, frozen while the exit is more accurate than tau.

    An exit's accuracy is the mean per class over every sample's latest visit. That is a
    sliding epoch, so no one has to say when an epoch ends.
    """

    classes: Tensor  # (N,)
    right: Tensor  # (N, E), at the latest visit
    leave: Tensor  # (N, E), the gate targets

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("classes", torch.zeros(0, dtype=torch.long))
        self.register_buffer("right", torch.zeros(0, 0, dtype=torch.bool))
        self.register_buffer("leave", torch.zeros(0, 0, dtype=torch.bool))

    @torch.compiler.disable
    def forward(
        self, index: Any, right: Tensor, labels: Labels, taus: Tensor, num_classes: int
    ) -> Tensor:
        """The batch's targets. In training mode the batches of all ranks go on record.

        On one process, with `index` on the CPU, nothing is read back from the device.
        """
        index = _checked(index, rows=len(right))
        self.to(right.device)
        self._make_room(index, num_exits=right.shape[1])
        index = index.to(right.device, non_blocking=right.is_cuda)  # which is unsafe on MPS
        frozen = self._accuracy(num_classes) > taus
        targets = self._targets(index, right, frozen)
        if self.training:
            visits = torch.column_stack(
                [index, labels.classes.where(labels.counted, _UNSEEN), right]
            )
            if dist.is_available() and dist.is_initialized():
                visits = _from_all_ranks(visits)
                self._make_room(visits[:, 0], num_exits=right.shape[1])
            self._write(visits[:, 0], visits[:, 1], visits[:, 2:].bool(), frozen)
        return targets

    def _targets(self, index: Tensor, right: Tensor, frozen: Tensor) -> Tensor:
        seen = self.classes[index, None] != _UNSEEN
        return torch.where(seen & frozen, self.leave[index], right)

    def _write(self, index: Tensor, classes: Tensor, right: Tensor, frozen: Tensor) -> None:
        counted = classes != _UNSEEN
        leave = self._targets(index, right, frozen)
        self.leave[index] = leave.where(counted[:, None], self.leave[index])
        self.right[index] = right.where(counted[:, None], self.right[index])
        self.classes[index] = classes.where(counted, self.classes[index])

    def _accuracy(self, num_classes: int) -> Tensor:
        """Unseen samples are summed in a first column, which is then dropped."""
        rows = F.pad(self.right.T.float(), (0, 0, 1, 0), value=1.0)
        totals = rows.new_zeros(len(rows), 1 + num_classes)
        totals = totals.scatter_add(1, (self.classes + 1).expand_as(rows), rows)[:, 1:]
        counts, hits = totals[0], totals[1:]
        return (hits / counts.clamp(min=1)).sum(dim=1) / (counts > 0).sum().clamp(min=1)

    def _make_room(self, index: Tensor, num_exits: int) -> None:
        rows, recorded_exits = self.right.shape
        if rows and recorded_exits != num_exits:
            raise ValueError(
                f"This loss has a record for {recorded_exits} exits, but the model has "
                f"{num_exits}. Give each model its own OccamLoss."
            )
        missing = max(0, int(index.max()) + 1 - rows) if len(index) else 0
        if missing or not rows:
            blank = self.right.new_zeros(missing, num_exits)
            self.classes = F.pad(self.classes, (0, missing), value=_UNSEEN)
            self.right = torch.cat([self.right.reshape(rows, num_exits), blank])
            self.leave = torch.cat([self.leave.reshape(rows, num_exits), blank])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, buffer in self.named_buffers():
            if prefix + name in state_dict:
                setattr(self, name, buffer.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args)


def _checked(index: Any, rows: int) -> Tensor:
    index = torch.as_tensor(index)
    if index.shape != (rows,) or (rows and (index.is_floating_point() or index.min() < 0)):
        raise ValueError(
            f"index must hold each sample's position in the data set: {rows} integers from 0 up."
        )
    return index.long()


def _from_all_ranks(visits: Tensor) -> Tensor:
    # As objects, because ranks may hold different numbers of rows.
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, visits.cpu())
    return torch.cat(gathered).to(visits.device)


def quantile_targets(right: Tensor, label_scores: Tensor, labels: Labels, taus: Tensor) -> Tensor:
    """Leave where the exit is right, and among the batch's `tau` most confident."""
    ascending = labels.only_counted(label_scores, fill=torch.inf).sort(dim=0).values
    position = (1 - taus) * (labels.counted.sum() - 1).clamp(min=0)
    # A score reaches the interpolated quantile when it reaches the next score up. The slack
    # keeps 0.3 * 10 from rounding up to 4.
    rank = (position * (1 - 1e-5)).ceil().long()
    return right & (label_scores >= ascending.gather(0, rank[None]))


def balanced_gate_loss(gate_logits: Tensor, targets: Tensor, labels: Labels, beta: float) -> Tensor:
    """`(B, E)` binary cross-entropy, with the rarer of leaving and staying weighted up."""
    leave = targets > 0
    leaving = labels.only_counted(leave.to(gate_logits.dtype)).sum(dim=0)
    staying = labels.counted.sum() - leaving
    own_count = torch.where(leave, leaving, staying).clamp(min=1)
    balance = (torch.maximum(leaving, staying) / own_count) ** beta
    return balance * F.binary_cross_entropy_with_logits(
        gate_logits, targets.to(gate_logits.dtype), reduction="none"
    )
