"""What timm's training script and optimiser factory ask of a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from timm.models import group_parameters

_PARAMETERS_PER_GROUP = 12  # as timm groups a model that has no matcher


class TimmInterface:
    """Answers for the backbone, under the names that its parameters now have."""

    backbone: Any
    grad_checkpointing = False

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        return dict(self.backbone.pretrained_cfg)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each stage in the backward pass, to save memory. Works on any backbone."""
        self.grad_checkpointing = enable

    def no_weight_decay(self) -> set[str]:
        return {f"backbone.{name}" for name in getattr(self.backbone, "no_weight_decay", set)()}

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Each parameter's depth, for layer-wise rate decay. The exits are new, and come last."""
        if hasattr(self.backbone, "group_matcher"):
            depths = group_parameters(
                self.backbone, self.backbone.group_matcher(coarse), reverse=True
            )
        else:
            names = dict(self.backbone.named_parameters())
            depths = {name: i // _PARAMETERS_PER_GROUP for i, name in enumerate(names)}
        depths = {f"backbone.{name}": depth for name, depth in depths.items()}
        return lambda name: depths.get(name, len(depths))
