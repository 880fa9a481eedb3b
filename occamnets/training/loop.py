"""The training loop, with its batches, learning-rate schedule and loss."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, set_seed
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from occamnets import debias
from occamnets._common.display import with_progress
from occamnets._common.inputs import Groups
from occamnets.model.loss import OccamLoss
from occamnets.model.output import OccamOutput

MethodName = Literal["erm", "sd", "upweight", "gdro", "pgi"]

_OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


class Trainer:
    """Trains a model for one epoch at a time, on one process or many.

    Each epoch seeds itself, so a run that is resumed between epochs equals an unbroken one.
    `last_layers` run in the model's place, where the batches hold a frozen backbone's features.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        batches: LoadedBatches,
        schedule: Schedule,
        accelerator: Accelerator,
        *,
        seed: int,
        channels_last: bool = True,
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
        self._prepared_model, self._prepared_optimizer = accelerator.prepare(
            last_layers or model, self._optimizer
        )

    def train_epoch(self, title: str = "Epoch") -> float:
        """Train for one epoch and return its mean loss, the only value read from the device."""
        accelerator, epoch, steps = self._accelerator, self.epochs_done, len(self._batches)
        set_seed(hash((self._seed, epoch, accelerator.process_index)) % 2**32)
        scheduler = self._schedule.start_epoch(self._optimizer, epoch, steps)
        self._prepared_model.train()
        total = torch.zeros((), device=accelerator.device)
        title = f"{title} {epoch + 1}/{self._schedule.epochs}"
        show = accelerator.is_local_main_process
        for batch in with_progress(self._batches.of_epoch(epoch), title, show, total=steps):
            total += self._step(*batch)
            scheduler.step()
        self.epochs_done += 1
        # So that every process validates with the BatchNorm statistics that the first one saves.
        broadcast(list(self._model.buffers()))
        return float(accelerator.reduce(total, "mean")) / steps

    def loss(self, images: Tensor, labels: Tensor, positions: Tensor) -> Tensor:
        return self._objective(self._prepared_model(images), labels, positions)

    def _step(self, images: Tensor, labels: Tensor, positions: Tensor) -> Tensor:
        device = self._accelerator.device
        is_cuda = device.type == "cuda"  # on MPS, a copy that does not block can corrupt data
        images = images.to(device, memory_format=self._memory_format, non_blocking=is_cuda)
        # The positions stay on the CPU, where reading them stalls no device.
        loss = self.loss(images, labels.to(device, non_blocking=is_cuda), positions)
        self._accelerator.backward(loss)
        self._prepared_optimizer.step()
        self._prepared_optimizer.zero_grad()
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


class LoadedBatches:
    """Loads this process's share of a data set of `(image, label)`, with persistent workers.

    A last, short batch is dropped, since it would spoil BatchNorm's statistics.
    """

    def __init__(
        self, dataset: Any, batch_size: int, seed: int, accelerator: Accelerator, workers: int = 0
    ) -> None:
        self._sampler: DistributedSampler[Any] = DistributedSampler(
            dataset, accelerator.num_processes, accelerator.process_index, seed=seed
        )
        self._batch_size = min(batch_size, len(self._sampler))
        self._order: list[tuple[int, int]] = []  # the epoch's positions, each with a seed
        self._loader = DataLoader(
            _Seeded(dataset),
            self._batch_size,
            sampler=self._order,
            drop_last=True,
            num_workers=workers,
            pin_memory=accelerator.device.type == "cuda",
            persistent_workers=workers > 0,
            # Starting workers would draw from the global generator, and change a resumed epoch.
            generator=torch.Generator() if workers else None,
        )

    def __len__(self) -> int:
        return len(self._sampler) // self._batch_size

    def of_epoch(self, epoch: int) -> Iterator[Sequence[Tensor]]:
        """Give batches of images, their labels, and their positions in the data set."""
        self._sampler.set_epoch(epoch)
        seeds = np.random.default_rng(torch.initial_seed()).integers(2**32, size=len(self._sampler))
        self._order[:] = zip(self._sampler, seeds.tolist(), strict=True)
        return iter(self._loader)


class _Seeded(Dataset[Any]):
    """Seeds a worker before each sample, since the trainer's seeding does not reach workers."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, position_and_seed: tuple[int, int]) -> tuple[Any, ...]:
        position, seed = position_and_seed
        if get_worker_info() is not None:
            for seed_with in (torch.default_generator.manual_seed, np.random.seed, random.seed):
                seed_with(seed)
        return *self._dataset[position], position


@dataclass(frozen=True)
class Schedule:
    """An optimiser, and how its learning rate changes over the epochs."""

    epochs: int
    lr: float
    weight_decay: float = 0.0
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    # The shares of training after which the rate falls tenfold. None is one cycle up and down.
    milestones: Sequence[float] | None = None

    def make_optimizer(self, parameters: Iterable[nn.Parameter], device: torch.device) -> Optimizer:
        fused = device.type == "cuda" or None
        return _OPTIMIZERS[self.optimizer](
            parameters, self.lr, weight_decay=self.weight_decay, fused=fused
        )

    def start_epoch(self, optimizer: Optimizer, epoch: int, steps: int) -> lr_scheduler.LRScheduler:
        """Set the rate for the start of `epoch`, and return a scheduler to step after a batch."""
        total, last = self.epochs * steps, epoch * steps - 1
        if self.milestones is None:
            return lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=total, last_epoch=last)
        ends = [round(share * total) for share in self.milestones]
        return lr_scheduler.LambdaLR(
            optimizer, lambda step: 0.1 ** sum(step >= e for e in ends), last
        )


@dataclass(frozen=True)
class MethodChoice:
    """A debiasing loss, by name, with its settings."""

    name: MethodName = "erm"
    # SD's decay, or its majority's and minority's; upweighting's gamma; Group DRO's step size;
    # PGI's weight.
    strength: float | Sequence[float] = 0.0
    group_adjustment: float = 0.0

    @property
    def needs_groups(self) -> bool:
        return self.name not in ("erm", "sd") or isinstance(self.strength, Sequence)


class Objective(nn.Module):
    """A loss that looks up each sample's group or weight by its position in the training set.

    `columns` are keyword arguments of the criterion, each with a row for every training image.
    """

    def __init__(
        self, criterion: nn.Module, record_gate_targets: bool = False, **columns: Tensor | None
    ) -> None:
        super().__init__()
        self.criterion = criterion
        self.record_gate_targets = record_gate_targets
        for name, column in columns.items():
            self.register_buffer(name, column, persistent=False)

    def forward(self, output: OccamOutput | Tensor, labels: Tensor, positions: Tensor) -> Tensor:
        extras = {"index": positions} if self.record_gate_targets else {}
        for name, column in self.named_buffers(recurse=False):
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
    """Build a method's loss on top of `loss`, which is None for a plain model.

    `weights` holds one weight for each training image, for a method that takes no groups.
    """
    record = record_gate_targets and loss is not None
    name, strength = method.name, method.strength
    if name == "erm" and weights is None:
        return Objective(nn.CrossEntropyLoss() if loss is None else loss, record)
    criterion: debias.Method
    if not method.needs_groups:  # weighted ERM is SD with no decay
        criterion = debias.SpectralDecoupling(strength, loss=loss)
        return Objective(criterion, record, sample_weight=weights)
    assert groups is not None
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
    numbers = groups.minority.long() if name in ("sd", "pgi") else groups.numbers
    return Objective(criterion, record, groups=numbers)
