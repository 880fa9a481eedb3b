"""Train for one epoch at a time, on one process or many."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, set_seed
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from occamnets.progress import with_progress


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int  # for each process
    learning_rate: float
    weight_decay: float
    seed: int


class Trainer:
    """AdamW on a one-cycle schedule.

    Each epoch seeds itself, so a run that is resumed between epochs equals an unbroken one.
    """

    def __init__(
        self,
        model: nn.Module,
        criterion: nn.Module,
        dataset: Any,
        schedule: Schedule,
        accelerator: Accelerator,
        workers: int = 0,
        channels_last: bool = True,
    ) -> None:
        self.epochs_done = 0
        self._memory_format = torch.channels_last if channels_last else torch.preserve_format
        self._model = model.to(accelerator.device, memory_format=self._memory_format)  # type: ignore[call-overload]
        self._criterion = criterion
        self._schedule = schedule
        self._accelerator = accelerator
        self._sampler: DistributedSampler[Any] = DistributedSampler(
            dataset, accelerator.num_processes, accelerator.process_index, seed=schedule.seed
        )
        self._loader = DataLoader(
            dataset,
            min(schedule.batch_size, len(self._sampler)),
            sampler=self._sampler,
            drop_last=True,  # a last batch of a few rows would spoil BatchNorm's statistics
            num_workers=workers,
            pin_memory=accelerator.device.type == "cuda",
        )
        self._optimizer = torch.optim.AdamW(
            model.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay
        )
        self._prepared = accelerator.prepare(model, self._optimizer)

    def train_epoch(self, title: str = "Epoch") -> float:
        """The epoch's mean loss."""
        accelerator, schedule, epoch = self._accelerator, self._schedule, self.epochs_done
        model, optimizer = self._prepared
        set_seed(hash((schedule.seed, epoch, accelerator.process_index)) % 2**32)
        self._sampler.set_epoch(epoch)
        steps = len(self._loader)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            self._optimizer,
            schedule.learning_rate,
            total_steps=schedule.epochs * steps,
            last_epoch=epoch * steps - 1,
        )
        model.train()
        total = torch.zeros((), device=accelerator.device)
        title = f"{title} {epoch + 1}/{schedule.epochs}"
        for images, labels in with_progress(
            self._loader, title, show=accelerator.is_local_main_process
        ):
            images = images.to(
                accelerator.device, memory_format=self._memory_format, non_blocking=True
            )
            loss = self._criterion(model(images), labels.to(accelerator.device, non_blocking=True))
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            total += loss.detach()
        self.epochs_done += 1
        # Every process validates the statistics that the first one saves.
        broadcast(list(self._model.buffers()))
        return float(accelerator.reduce(total, "mean")) / steps

    def state_dict(self) -> dict[str, Any]:
        scaler = self._accelerator.scaler
        return {
            "epochs_done": self.epochs_done,
            "model": self._model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epochs_done = state["epochs_done"]
        self._model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        if self._accelerator.scaler and state["scaler"]:
            self._accelerator.scaler.load_state_dict(state["scaler"])
