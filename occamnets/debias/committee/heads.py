"""Two-layer classifiers on unit-length features: many at once, or one."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Heads(nn.Module):
    """`(members, B, classes)` logits from `(B, width)` features, by one product for each layer."""

    def __init__(
        self,
        members: int,
        width: int,
        classes: int,
        scale: float,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        hidden = max(width // 2, 1)
        self.scale = scale
        self.first = _as_in_linear((members, hidden, width), generator)
        self.second = _as_in_linear((members, classes, hidden), generator)

    def forward(self, features: Tensor) -> Tensor:
        # Samples run along the last axis, so that only the small input is copied to transpose it.
        hidden = (self.first.flatten(0, 1) @ F.normalize(features).T.contiguous()).relu_()
        return self.scale * (self.second @ hidden.unflatten(0, self.first.shape[:2])).mT


class Head(Heads):
    """The main classifier: `(B, classes)` logits."""

    def __init__(
        self, width: int, classes: int, scale: float, generator: torch.Generator | None = None
    ) -> None:
        super().__init__(1, width, classes, scale, generator)
        self.arguments = {"width": width, "classes": classes, "scale": scale}

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features)[0].contiguous()


def _as_in_linear(shape: tuple[int, ...], generator: torch.Generator | None) -> nn.Parameter:
    bound = shape[-1] ** -0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound, generator=generator))


class OnFeatures(nn.Module):
    """LWBC's main classifier, on the backbone whose features it learned from."""

    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images).flatten(1))
