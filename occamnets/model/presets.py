"""The paper's three OccamNets, with its exit points (appendix A.7)."""

import torch

from occamnets.model.blueprint import Blueprint
from occamnets.model.net import OccamNet
from occamnets.model.wrap import wrap


def occam_resnet18(
    num_classes: int = 1000, *, width: int = 48, small_images: bool = False, wide_heads: bool = True
) -> OccamNet:
    """Build the paper's OccamResNet-18, with fresh weights.

    Args:
        num_classes: The number of classes.
        width: The channels of the first stage. At 58 it has about ResNet-18's parameter count.
        small_images: Use the stem for 64 px images: a 3x3 convolution, with no stride or pooling.
        wide_heads: As in `wrap`. The default gives the paper's parameter count.
    """
    stem, size = ("small_images", 64) if small_images else ("imagenet", 224)
    return wrap(
        Blueprint("occamnets", "narrow_resnet", {"width": width, "stem": stem}).build(),
        ["layer1", "layer2", "layer3", "layer4"],
        num_classes=num_classes,
        keep_head=False,
        example_input=torch.empty(1, 3, size, size),
        wide_heads=wide_heads,
    )


def occam_efficientnet_b2(num_classes: int = 1000, *, wide_heads: bool = False) -> OccamNet:
    """Build the paper's OccamEfficientNet-B2, at a width multiplier of 0.88, with fresh weights.

    Args:
        num_classes: The number of classes.
        wide_heads: As in `wrap`. The default gives the paper's parameter count.
    """
    return wrap(
        Blueprint("occamnets", "narrow_efficientnet_b2").build(),
        ["features.2", "features.4", "features.6", "features.8"],
        num_classes=num_classes,
        keep_head=False,
        min_head_width=16,
        wide_heads=wide_heads,
    )


def occam_mobilenet_v3(num_classes: int = 1000, *, wide_heads: bool = False) -> OccamNet:
    """Build the paper's OccamMobileNet-v3, at a width multiplier of 0.95, with fresh weights.

    Args:
        num_classes: The number of classes.
        wide_heads: As in `wrap`. The default gives the paper's parameter count.
    """
    return wrap(
        Blueprint("occamnets", "narrow_mobilenet_v3").build(),
        ["features.1", "features.6", "features.12", "features.16"],
        num_classes=num_classes,
        keep_head=False,
        wide_heads=wide_heads,
    )
