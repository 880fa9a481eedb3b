"""Train for one epoch at a time, on one process or many."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, set_seed
from torch import Tensor, nn

from occamnets._common.progress import with_progress
from occamnets.training.batches import Batches, TrainingBatch
from occamnets.training.objective import Objective
from occamnets.training.schedule import Schedule


class Trainer:
    """Each epoch seeds itself, so a run that is resumed between epochs equals an unbroken one.

    With `compile`, the model and its loss are compiled together. On CUDA they are then replayed as
    graphs, since a small model's step is otherwise spent launching kernels.

    With `last_layers`, the batches hold rows of a `Replay`, and those run in the model's place.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        batches: Batches,
        schedule: Schedule,
        accelerator: Accelerator,
        *,
        seed: int,
        channels_last: bool = True,
        compile: bool = False,
        last_layers: nn.Module | None = None,
    ) -> None:
        self.epochs_done = 0
        self._memory_format = torch.channels_last if channels_last else torch.preserve_format
        self._model = model.to(accelerator.device, memory_format=self._memory_format)  # type: ignore[call-overload]
        if last_layers is not None:
            self._memory_format = torch.preserve_format
        self._objective = objective.to(accelerator.device)
        self._batches = batches
        self._schedule = schedule
        self._accelerator = accelerator
        self._seed = seed
        self._optimizer = schedule.make_optimizer(model.parameters(), accelerator.device)
        self._prepared = accelerator.prepare(last_layers or model, self._optimizer)
        mode = "reduce-overhead" if accelerator.device.type == "cuda" else None
        loss_of = torch.compile(_loss_of, mode=mode, dynamic=False) if compile else _loss_of
        self._loss = partial(loss_of, self._prepared[0], self._objective)

    def train_epoch(self, title: str = "Epoch") -> float:
        """The epoch's mean loss, which is the one number that it reads from the device."""
        accelerator, epoch, steps = self._accelerator, self.epochs_done, len(self._batches)
        set_seed(hash((self._seed, epoch, accelerator.process_index)) % 2**32)
        scheduler = self._schedule.start_epoch(self._optimizer, epoch, steps)
        self._prepared[0].train()
        total = torch.zeros((), device=accelerator.device)
        for batch in with_progress(
            self._batches.of_epoch(epoch),
            f"{title} {epoch + 1}/{self._schedule.epochs}",
            show=accelerator.is_local_main_process,
            total=steps,
        ):
            total += self._step(batch)
            scheduler.step()
        self.epochs_done += 1
        # Every process validates the statistics that the first one saves.
        broadcast(list(self._model.buffers()))
        return float(accelerator.reduce(total, "mean")) / steps

    def _step(self, batch: TrainingBatch) -> Tensor:
        optimizer, device = self._prepared[1], self._accelerator.device
        early = device.type == "cuda"  # on MPS, a copy that does not block can corrupt data
        images = batch.images.to(device, memory_format=self._memory_format, non_blocking=early)
        labels = batch.labels.to(device, non_blocking=early)
        loss = self._loss(images, labels, batch.positions)
        self._accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        scaler = self._accelerator.scaler
        return {
            "epochs_done": self.epochs_done,
            "model": self._model.state_dict(),
            "objective": self._objective.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epochs_done = state["epochs_done"]
        self._model.load_state_dict(state["model"])
        if "objective" in state:
            self._objective.load_state_dict(state["objective"])
        self._optimizer.load_state_dict(state["optimizer"])
        if self._accelerator.scaler and state["scaler"]:
            self._accelerator.scaler.load_state_dict(state["scaler"])


def _loss_of(
    model: nn.Module, objective: Objective, images: Tensor, labels: Tensor, positions: Tensor
) -> Tensor:
    return objective(model(images), labels, positions)
