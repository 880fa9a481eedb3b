"""How to build a backbone again from its name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import timm
import torchvision
from torch import nn

from occamnets.model import paper_backbones

_OWN: dict[str, Callable[..., nn.Module]] = {
    "narrow_resnet": paper_backbones.NarrowResNet,
    "narrow_efficientnet_b2": paper_backbones.narrow_efficientnet_b2,
    "narrow_mobilenet_v3": paper_backbones.narrow_mobilenet_v3,
}
# A blueprint comes from a file, so it may not pass arguments that read or download anything.
_ARGUMENTS = {
    "timm": {
        "act_layer",
        "drop_path_rate",
        "drop_rate",
        "dynamic_img_size",
        "img_size",
        "in_chans",
        "num_classes",
        "output_stride",
    },
    "torchvision": {
        "aux_logits",
        "dropout",
        "image_size",
        "init_weights",
        "num_classes",
        "replace_stride_with_dilation",
        "stochastic_depth_prob",
        "transform_input",
    },
    "occamnets": {"blocks", "num_classes", "stem", "width"},
}


@dataclass(frozen=True)
class Blueprint:
    library: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def build(self) -> nn.Module:
        """With fresh weights, and nothing downloaded."""
        if unknown := set(self.arguments) - _ARGUMENTS.get(self.library, set()):
            raise ValueError(f"{sorted(unknown)} are not arguments that a blueprint may pass")
        if self.library == "timm" and timm.is_model(self.name) and ":" not in self.name:
            return timm.create_model(self.name, **self.arguments)
        if self.library == "torchvision" and self.name in torchvision_names():
            return torchvision.models.get_model(self.name, **self.arguments)
        if self.library == "occamnets" and self.name in _OWN:
            model = _OWN[self.name](**self.arguments)
            vars(model)["_occamnets_recipe"] = self  # no registry knows it; pickles hold this name
            return model
        raise ValueError(f"the installed {self.library} has no model {self.name!r}")


def torchvision_names() -> list[str]:
    return list(torchvision.models.list_models(torchvision.models))
