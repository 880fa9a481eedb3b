"""The head that sits at each exit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from occamnets.backbone.stage import Carried


@dataclass(frozen=True)
class HeadOptions:
    min_width: int = 32
    wide: bool = False
    gate_width: int = 16
    max_width: int | None = None


class HeadOutput(NamedTuple):
    logits: Tensor
    gate_logit: Tensor
    features: Tensor
    class_weight: Tensor
    class_bias: Tensor


def make_gate(width: int, options: HeadOptions) -> nn.Module:
    return nn.Sequential(
        nn.Linear(width, options.gate_width), nn.ReLU(), nn.Linear(options.gate_width, 1)
    )


class ExitHead(nn.Module):
    """Two 3x3 convolutions, then a classifier and a gate on their pooled output.

    The classifier is the paper's 1x1 convolution. That commutes with pooling, so the logits
    need no class map.
    """

    def __init__(self, channels: int, num_classes: int, options: HeadOptions) -> None:
        super().__init__()
        hidden = max(channels // 4, options.min_width)
        hidden = min(hidden, options.max_width or hidden)
        width = channels if options.wide else hidden
        self.conv1 = nn.Conv2d(channels, hidden, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(hidden)
        self.conv2 = nn.Conv2d(hidden, width, 3, padding=1)
        self.classifier = nn.Linear(width, num_classes)
        self.gate = make_gate(width, options)

    def forward(self, feature_map: Tensor) -> HeadOutput:
        features = self._features(feature_map)
        logits, gate_logit = self._decide(features)
        # Copies, so that a map read after an optimiser step still matches these logits. The
        # leading axis is what DataParallel gathers along.
        weight, bias = self.classifier.weight[None].clone(), self.classifier.bias[None].clone()
        return HeadOutput(logits, gate_logit, features, weight, bias)

    def predict(self, feature_map: Tensor, carried: Carried) -> tuple[Tensor, Tensor]:
        """Only the logits and the gate's logit."""
        return self._decide(self._features(feature_map))

    def _features(self, feature_map: Tensor) -> Tensor:
        hidden = self._normalize(self.conv1(feature_map)).relu()
        return F.relu(self.conv2(hidden))

    def _normalize(self, hidden: Tensor) -> Tensor:
        norm = self.norm
        if type(norm) is nn.BatchNorm2d and norm.training and hidden.numel() == hidden.shape[1]:
            # One cell of one image has no batch statistics.
            return F.batch_norm(hidden, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        return norm(hidden)

    def _decide(self, features: Tensor) -> tuple[Tensor, Tensor]:
        pooled = features.mean(dim=(2, 3))
        return self.classifier(pooled), self.gate(pooled).squeeze(1)
