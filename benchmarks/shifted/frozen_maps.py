"""Train and score a frozen backbone's exits on feature maps that are computed only once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from filelock import FileLock
from torch import Tensor
from torch.utils.data import DataLoader

from occamnets import OccamNet
from occamnets._common.files import replacing


def cached_maps(model: OccamNet, images: Any, file: Path) -> list[Tensor]:
    """For each exit, what it reads of every image. They are kept on disk, in 16 bits."""
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            with replacing(file) as partial:
                torch.save(_compute(model, images), partial)
    return torch.load(file, mmap=True)


@torch.no_grad()
def _compute(model: OccamNet, images: Any) -> list[Tensor]:
    maps: list[list[Tensor]] = [[] for _ in model.exits]
    model.eval().to(memory_format=torch.channels_last)
    for batch, _ in DataLoader(images, 4):
        carried = (batch.contiguous(memory_format=torch.channels_last),)
        for stage, kept in zip(model.cut.stages(model.backbone), maps, strict=True):
            feature_map, carried = stage(model.backbone, carried, batch.shape[2:])
            kept.append(feature_map.half())
    return [torch.cat(each) for each in maps]


def stand_ins(rows: Tensor) -> Tensor:
    """One-pixel images that hold row numbers."""
    return rows.float().view(-1, 1, 1, 1)


@contextmanager
def reading(model: OccamNet, maps: Sequence[Tensor]) -> Iterator[None]:
    """Meanwhile, `model` takes `stand_ins` and its exits read those rows of the maps."""

    def run_exits(images: Tensor) -> list[Any]:
        rows = images.flatten().long()
        return [head(each[rows].float()) for head, each in zip(model.exits, maps, strict=True)]

    with patch.object(model, "_run_exits", run_exits):
        yield
