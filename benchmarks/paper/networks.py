"""Each experiment's model and loss."""

import math
from functools import partial

import torch
from torch import nn

import occamnets
from occamnets.model.paper_backbones import NarrowResNet
from occamnets.sources.names import PRESETS, build_occamnet, build_plain
from paper.experiment import Experiment, Scale

_EXITS = ["layer1", "layer2", "layer3", "layer4"]
# Exit 0 is detached and no image leaves there. With equal weights, then, it affects nothing.
_ONE_EXIT = ["layer3", "layer4"]


def build_network(experiment: Experiment, scale: Scale, classes: int, size: int) -> nn.Module:
    name, plain = experiment.network, experiment.plain
    if "resnet" not in name:
        return build_plain(f"occam_{name}", classes)[0] if plain else PRESETS[name](classes)
    if scale.name != "paper" and experiment.data == "bar":
        return _pretrained(experiment, classes, size)
    if scale.name != "paper":
        width = 10 if name.endswith("w58") else 8
        backbone, heads = NarrowResNet(classes, width, 1, "light"), {"min_head_width": 16}
    else:
        width = 64 if plain else 58 if name.endswith("w58") else 48
        stem = "small_images" if experiment.data == "coco_on_places" else "imagenet"
        backbone, heads = NarrowResNet(classes, width, 2, stem), {"wide_heads": True}
    if plain:
        return backbone
    exits = _ONE_EXIT if experiment.ablation == "one_exit" else _EXITS
    example = torch.empty(1, 3, size, size)
    return occamnets.wrap(backbone, exits, example_input=example, keep_head=False, **heads)


def _pretrained(experiment: Experiment, classes: int, size: int) -> nn.Module:
    build = build_plain if experiment.plain else partial(build_occamnet, keep_head=False)
    return build("resnet18.a1_in1k", classes, pretrained=True, size=size)[0]


def build_loss(experiment: Experiment, tau: float | None) -> occamnets.OccamLoss | None:
    if experiment.plain:
        return None
    if experiment.ablation in ("one_exit", "equal_weights"):
        return occamnets.OccamLoss(tau_0=tau, weight_eps=math.inf, weight_offset=1.0)
    return occamnets.OccamLoss(tau_0=tau, cam_weight=0.1 * (experiment.ablation != "no_cam"))
