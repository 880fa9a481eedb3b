"""An epoch's shuffled batches: read by a DataLoader, or cut from images held on the device."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info


class TrainingBatch(NamedTuple):
    images: Tensor
    labels: Tensor
    positions: Tensor  # in the data set; on the CPU, where reading them stalls no device


class Batches(Protocol):
    """Only whole batches: a last one of a few rows would spoil BatchNorm's statistics."""

    def __len__(self) -> int: ...

    def of_epoch(self, epoch: int) -> Iterator[TrainingBatch]: ...


class LoadedBatches:
    """This process's share of a data set of `(image, label)`. Its workers last for all epochs."""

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
            # Starting the workers draws a number, which would set a resumed epoch apart.
            generator=torch.Generator() if workers else None,
        )

    def __len__(self) -> int:
        return len(self._sampler) // self._batch_size

    def of_epoch(self, epoch: int) -> Iterator[TrainingBatch]:
        self._sampler.set_epoch(epoch)
        seeds = np.random.default_rng(torch.initial_seed()).integers(2**32, size=len(self._sampler))
        self._order[:] = zip(self._sampler, seeds.tolist(), strict=True)
        return (
            TrainingBatch(images, labels, positions) for (images, labels), positions in self._loader
        )


class _Seeded(Dataset[Any]):
    """Each sample brings its own seed, since the trainer's seeding does not reach a live worker."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, position_and_seed: tuple[int, int]) -> tuple[Any, int]:
        position, seed = position_and_seed
        if get_worker_info() is not None:
            for seed_with in (torch.default_generator.manual_seed, np.random.seed, random.seed):
                seed_with(seed)
        return self._dataset[position], position


class HeldBatches:
    """For one process: uint8 images that stay on the device, served as floats from 0 to 1."""

    def __init__(
        self,
        images: Tensor,
        labels: Tensor,
        batch_size: int,
        device: torch.device,
        augment: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._images = images.to(device, memory_format=torch.channels_last)
        self._labels = labels.to(device)
        self._batch_size = min(batch_size, len(labels))
        self._augment = augment

    def __len__(self) -> int:
        return len(self._labels) // self._batch_size

    def of_epoch(self, epoch: int) -> Iterator[TrainingBatch]:
        """In an order that the trainer's seed for this epoch decides."""
        order = torch.randperm(len(self._labels))[: len(self) * self._batch_size].view(
            len(self), -1
        )
        for positions, rows in zip(order, order.to(self._labels.device), strict=True):
            images = self._images[rows].float().div_(255)
            yield TrainingBatch(
                self._augment(images) if self._augment else images, self._labels[rows], positions
            )
