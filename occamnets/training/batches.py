"""An epoch's shuffled batches: read by a DataLoader, or cut from images held on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, StackDataset


class TrainingBatch(NamedTuple):
    images: Tensor
    labels: Tensor
    positions: Tensor  # in the data set; on the CPU, where reading them stalls no device


class Batches(Protocol):
    """Only whole batches: a last one of a few rows would spoil BatchNorm's statistics."""

    def __len__(self) -> int: ...

    def of_epoch(self, epoch: int) -> Iterator[TrainingBatch]: ...


class LoadedBatches:
    """This process's share of a data set of `(image, label)`."""

    def __init__(
        self, dataset: Any, batch_size: int, seed: int, accelerator: Accelerator, workers: int = 0
    ) -> None:
        self._sampler: DistributedSampler[Any] = DistributedSampler(
            dataset, accelerator.num_processes, accelerator.process_index, seed=seed
        )
        self._loader = DataLoader(
            StackDataset(dataset, range(len(dataset))),  # type: ignore[arg-type]
            min(batch_size, len(self._sampler)),
            sampler=self._sampler,
            drop_last=True,
            num_workers=workers,
            pin_memory=accelerator.device.type == "cuda",
        )

    def __len__(self) -> int:
        return len(self._loader)

    def of_epoch(self, epoch: int) -> Iterator[TrainingBatch]:
        self._sampler.set_epoch(epoch)
        return (
            TrainingBatch(images, labels, positions) for (images, labels), positions in self._loader
        )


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
