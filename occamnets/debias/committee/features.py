"""A frozen backbone's features."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.batches import check_batches, check_in_order, images_and_labels
from occamnets._common.modules import classifier_of
from occamnets.backbone.copying import private_copy
from occamnets.backbone.probe import evaluating, placement
from occamnets.model.net import OccamNet


def without_classifier(model: nn.Module) -> nn.Module:
    """A copy of a timm or torchvision model, in eval mode, that gives pooled features."""
    if isinstance(model, OccamNet):
        raise TypeError("Give without_classifier a model that is not wrapped.")
    model = private_copy(model).eval()
    if reset := getattr(model, "reset_classifier", None):
        reset(0)
        return model
    with suppress(ValueError):  # it has none
        model.set_submodule(classifier_of(model)[0], nn.Identity())
    return model


@torch.no_grad()
def extract_features(backbone: nn.Module, batches: Iterable[Any]) -> Tensor:
    """`(N, width)` in float32, on the backbone's device.

    Args:
        backbone: one that gives features, as `without_classifier` returns. It runs in eval mode.
        batches: of images or `(images, labels)`, in order, with no augmentation.
    """
    check_batches(batches)
    check_in_order(batches)
    with evaluating(backbone):
        parts = [
            backbone(images.to(*placement(backbone))).flatten(1).float()
            for images, _ in map(images_and_labels, batches)
        ]
    if not parts:
        raise ValueError("There are no images to take features from. A generator serves only once.")
    return torch.cat(parts)
