"""The optimiser and its learning rate."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

OptimizerName = Literal["adamw", "adam", "sgd"]

_OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


@dataclass(frozen=True)
class Schedule:
    epochs: int
    lr: float
    weight_decay: float = 0.0
    optimizer: OptimizerName = "adamw"
    # The shares of training after which the rate falls tenfold. None is one cycle up and down.
    milestones: Sequence[float] | None = None

    def make_optimizer(self, parameters: Iterable[nn.Parameter], device: torch.device) -> Optimizer:
        fused = device.type == "cuda" or None
        return _OPTIMIZERS[self.optimizer](
            parameters, self.lr, weight_decay=self.weight_decay, fused=fused
        )

    def start_epoch(self, optimizer: Optimizer, epoch: int, steps: int) -> lr_scheduler.LRScheduler:
        """Sets the rate, wherever the optimiser was before. Step the result after each batch."""
        total, last = self.epochs * steps, epoch * steps - 1
        if self.milestones is None:
            return lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=total, last_epoch=last)
        ends = [round(share * total) for share in self.milestones]
        return lr_scheduler.LambdaLR(
            optimizer, lambda step: 0.1 ** sum(step >= e for e in ends), last
        )
