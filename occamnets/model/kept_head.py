"""The last exit of a model that keeps its own classifier."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.modules import classifier_of
from occamnets.backbone.dataflow import tensors_in
from occamnets.backbone.probe import agree, noise, placement, probing
from occamnets.backbone.pruning import Dropped
from occamnets.backbone.stage import Carried, Cut
from occamnets.backbone.trained import exceeds_torchs_start
from occamnets.model.focus import Focusing, cell_weights
from occamnets.model.head import HeadOptions, HeadOutput, head_output, make_gate

_FOCUS = 1  # more gains little against a background, and costs on ordinary photos


class MovedLayer(nn.Identity):
    """Stands in the backbone where the last exit's `classifier` was."""

    __getattr__ = Dropped.__getattr__


class KeptHead(Focusing):
    """A gate beside the model's own classifier, whose result the last stage carries.

    The classifier's last layer may have moved here, where freezing the backbone does not reach it
    and an optimiser of the exits does.
    """

    classifier: nn.Linear
    moved_from: str | None = None
    moved_type: type | None = None

    def __init__(self, channels: int, options: HeadOptions, linear_layer: str | None) -> None:
        super().__init__()
        self.gate = make_gate(channels, options)
        self.linear_layer = linear_layer

    def forward(self, feature_map: Tensor, carried: Carried, backbone: nn.Module) -> HeadOutput:
        layer = None
        if self.linear_layer is not None:
            layer = (
                self.classifier if self.moved_from else backbone.get_submodule(self.linear_layer)
            )
        features = self._focused(feature_map)
        return head_output(*self._gated(feature_map, features, carried), features, layer)

    def predict(self, feature_map: Tensor, carried: Carried) -> tuple[Tensor, Tensor]:
        return self._gated(feature_map, self._focused(feature_map), carried)

    def logits(self, carried: Carried) -> Tensor:
        return self.classifier(carried[0]) if self.moved_from else carried[0]

    @torch.no_grad()
    def focus_if_untrained(self, is_first_step: Tensor) -> None:
        """A last layer that has learnt from plain means, here or before `wrap`, keeps those."""
        if self._can_focus and (weight := self.classifier.weight).requires_grad:
            is_untrained = is_first_step & ~exceeds_torchs_start(weight)
            self.focus.data.masked_fill_(is_untrained, _FOCUS)

    @property
    def _can_focus(self) -> bool:
        return self.moved_from is not None and self.linear_layer is not None

    def _focused(self, feature_map: Tensor) -> Tensor:
        if not self._can_focus:
            return feature_map
        return feature_map * cell_weights(feature_map, self.focus).to(feature_map)

    def _gated(
        self, feature_map: Tensor, features: Tensor, carried: Carried
    ) -> tuple[Tensor, Tensor]:
        if self._can_focus:  # as a change to what the model pooled, which keeps its dropout
            carried = (carried[0] + (features - feature_map).mean(dim=(2, 3)),)
        return self.logits(carried), self.gate(feature_map.mean(dim=(2, 3))).squeeze(1)

    def take_last_layer(self, backbone: nn.Module) -> None:
        self.moved_from, layer = classifier_of(backbone)
        assert isinstance(layer, nn.Linear)
        self.classifier, self.moved_type = layer.requires_grad_(), type(layer)
        backbone.set_submodule(self.moved_from, MovedLayer().train(layer.training))


def resize_classifier(backbone: nn.Module, num_classes: int) -> None:
    """Gives it a fresh last layer."""
    name, old = classifier_of(backbone)
    new: nn.Module
    if isinstance(old, nn.Conv2d):
        new = nn.Conv2d(old.in_channels, num_classes, 1)
    else:
        new = nn.Linear(old.in_features, num_classes, bias=old.bias is not None)
    backbone.set_submodule(name, new.to(*placement(old)))
    for count in vars(backbone).keys() & {"num_classes", "num_labels"}:
        setattr(backbone, count, num_classes)


def find_linear_layer(backbone: nn.Module, cut: Cut) -> str | None:
    """The layer that is the whole classifier but for average pooling. Only that has class maps."""
    try:
        name, layer = classifier_of(backbone)
    except ValueError:
        return None
    calls: list[tuple[Tensor, Tensor]] = []

    def keep(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        calls.append((tensors_in((args, kwargs))[0], output.clone()))

    with probing(backbone), layer.register_forward_hook(keep, with_kwargs=True):
        carried: Carried = (noise(backbone, cut.image_shape),)
        for stage in cut.eval:
            feature_map, carried = stage(backbone, carried, cut.image_shape[1:])
    expected = (feature_map.mean(dim=(2, 3)), carried[0])
    return name if calls and all(map(agree, calls[-1], expected)) else None
