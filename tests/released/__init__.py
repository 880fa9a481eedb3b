"""What each release saved, which every later one must still open.

A release's folder here is written once, by `freeze.py` under that release, and never again.
"""

from pathlib import Path

import timm
from timm.models import BasicBlock, ResNet, build_model_with_cfg

RELEASES = [Path(__file__).with_name(name) for name in ("0.1.0", "c1da7d2", "a3e7392")]
TRAINING = ["--size", "32", "--batch-size", "6", "--workers", "0"]
# The command that made each folder, between DATA and --epochs 2.
COMMANDS = {
    "occamnet-run": [
        *("train", "--model", "frozen_resnet", "--exits", "layer1,layer2,layer3"),
        *("--max-head-width", "8", "--recipe", "bar", "--method", "gdro", "--jtt"),
    ],
    "plain-run": ["train", "--model", "frozen_resnet", "--plain"],
    "backbone": ["pretrain", "--model", "frozen_resnet"],
}


@timm.models.register_model
def frozen_resnet(pretrained=False, **arguments):
    """A few thousand weights, where the smallest of timm's own has 1.4 MB."""
    arguments["pretrained_cfg"] = {"architecture": "frozen_resnet", "input_size": (3, 32, 32)}
    shape = {"block": BasicBlock, "layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}
    stem = {"stem_width": 8, "stem_type": "deep"}
    return build_model_with_cfg(ResNet, "frozen_resnet", pretrained, **shape, **stem, **arguments)
