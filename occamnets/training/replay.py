"""Train on what a frozen backbone gave each image, so that it need not run in every epoch."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from occamnets._common.display import with_progress
from occamnets._common.probe import noise, placement
from occamnets.debias.features import MEMORY_LIMIT, LayerReader, extract_features, own_classifier
from occamnets.model.net import OccamNet
from occamnets.sources.names import ends_in_linear


class Replay(NamedTuple):
    rows: TensorDataset
    """Of `(row, label)`, in the images' order."""
    last_layers: nn.Module
    """Gives from a batch of rows what the model gives from those images."""

    @classmethod
    def of(
        cls, model: nn.Module, images: DataLoader[Any], labels: Tensor, size: int
    ) -> Replay | None:
        """None if a plain model ends in more than a linear layer, or the rows would not fit."""
        if not (isinstance(model, OccamNet) or ends_in_linear(model, size)):
            return None
        reader = LayerReader.of(model, (3, size, size))
        read = _LastLayersInput(reader)
        if not _fits(len(labels) * read(noise(model, (3, size, size)))[0].nbytes, model):
            return None
        rows = extract_features(read, with_progress(images, "Features"), device="cpu")
        return cls(TensorDataset(rows, labels), _LastLayers(model, reader.map_shapes))


def _fits(size: int, model: nn.Module) -> bool:
    """Only a CPU takes longer to compute a map than to read it from a disk."""
    on_cpu = placement(model)[0].type == "cpu"
    room = shutil.disk_usage(tempfile.gettempdir()).free // 2 if on_cpu else 0
    return size <= max(MEMORY_LIMIT, room)


class _LastLayersInput(nn.Module):
    def __init__(self, reader: LayerReader) -> None:
        super().__init__()
        self.reader = reader

    def forward(self, images: Tensor) -> Tensor:
        maps, pooled, _ = self.reader.read(images)
        if self.reader.reads_classifier:
            return pooled
        return torch.cat([each.permute(0, 2, 3, 1).flatten(1) for each in maps], dim=1)


class _LastLayers(nn.Module):
    def __init__(self, model: nn.Module, map_shapes: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.model, self.map_shapes = model, map_shapes

    def forward(self, rows: Tensor) -> Any:
        if not isinstance(self.model, OccamNet):
            layer = own_classifier(self.model)
            assert layer is not None
            return F.linear(rows, layer.weight.flatten(1), layer.bias)
        blocks = rows.split([math.prod(shape) for shape in self.map_shapes], dim=1)
        maps = [
            block.reshape(-1, height, width, channels).permute(0, 3, 1, 2)
            for block, (channels, height, width) in zip(blocks, self.map_shapes, strict=True)
        ]
        heads = [head(each) for head, each in zip(self.model.exits, maps, strict=True)]
        return self.model.routed(heads)
