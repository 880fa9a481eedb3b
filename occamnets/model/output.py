"""What an OccamNet returns in training mode."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class OccamOutput(NamedTuple):
    """Every exit's result for a batch of B images, with E exits and C classes.

    Only the first three fields are public. The others let `cam` build class maps on demand,
    which at many classes would take more memory than the rest of the model.
    """

    logits: Tensor
    """`(B, C)`, each row from the exit that its gates chose."""
    exit_logits: Tensor
    """`(B, E, C)`."""
    gate_logits: Tensor
    """`(B, E)`."""
    features: tuple[Tensor, ...]
    class_weights: tuple[Tensor, ...]
    class_biases: tuple[Tensor, ...]

    def cam(self, exit: int, classes: Tensor | int | None = None) -> Tensor:
        """The class maps of one exit, whose means over space are that exit's logits.

        Gives `(B, C, H, W)`, or `(B, H, W)` given one class, or one for each image.
        """
        features = self.features[exit]
        weight, bias = self.class_weights[exit][0], self.class_biases[exit][0]
        if weight.shape[0] == 0:
            raise ValueError(
                "The last exit is the model's own classifier, which is more than average pooling "
                "and a linear layer, so it has no class maps. Take an earlier exit's."
            )
        if classes is None:
            return class_maps(features, weight, bias)
        classes = torch.as_tensor(classes, device=features.device).expand(features.shape[0])
        weight, bias = weight[classes].to(features.dtype), bias[classes].to(features.dtype)
        return torch.einsum("bkhw,bk->bhw", features, weight) + bias[:, None, None]


def class_maps(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(features, weight[:, :, None, None].to(features.dtype), bias.to(features.dtype))
