"""Training batches from images that stay on the device."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


class HeldBatches:
    """Keeps uint8 images on the device, and gives batches of floats from 0 to 1, to one process."""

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

    def of_epoch(self, epoch: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The order comes from the global generator, which the trainer seeds for each epoch."""
        order = torch.randperm(len(self._labels))[: len(self) * self._batch_size].view(
            len(self), -1
        )
        for positions, rows in zip(order, order.to(self._labels.device), strict=True):
            images = self._images[rows].float().div_(255)
            yield self._augment(images) if self._augment else images, self._labels[rows], positions
