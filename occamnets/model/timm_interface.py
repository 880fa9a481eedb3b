"""What code written for timm's models asks of one, such as its training script and optimisers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from timm.models import group_parameters
from torch import nn

from occamnets.backbone.probe import placement
from occamnets.backbone.stage import Cut
from occamnets.model.edits import FOR_FEATURES, remove_strays
from occamnets.model.head import check_class_count
from occamnets.model.kept_head import KeptHead, resize_classifier

_PARAMETERS_PER_GROUP = 12  # as timm groups a model that has no matcher


class TimmInterface:
    """Answers for the backbone and the exits, under the names that their parameters now have."""

    backbone: Any
    cut: Cut
    exits: Any
    shut_exits: Callable[[], None]
    grad_checkpointing = False

    @property
    def num_classes(self) -> int:
        layers = self.exits[0].classifier.modules()  # quantised ones too
        return [layer.out_features for layer in layers if hasattr(layer, "out_features")][-1]

    @num_classes.setter
    def num_classes(self, count: int) -> None:
        if count != self.num_classes:
            warnings.warn(
                f"num_classes follows the classifiers, which have {self.num_classes} classes. To "
                f"change them, call model.reset_classifier({count}).",
                stacklevel=4,
            )

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Give every exit a fresh classifier for this many classes, and shut the early ones.

        Build the optimiser afterwards.
        """
        if num_classes == 0 or global_pool is not None:
            raise ValueError(
                "An OccamNet needs at least two classes, and its pooling is fixed. Call "
                f"reset_classifier(num_classes) with no global_pool. {FOR_FEATURES}"
            )
        check_class_count(num_classes)
        remove_strays(self)  # type: ignore[arg-type]
        for head in self.exits:
            if hasattr(head, "classifier"):
                width = (
                    head.classifier.in_features if isinstance(head, KeptHead) else head.widths[1]
                )
                head.classifier = nn.Linear(width, num_classes).to(*placement(head))
            else:
                resize_classifier(self.backbone, num_classes)
        self.shut_exits()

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
