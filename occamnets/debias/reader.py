"""Read a model's feature maps and last layers in one way, whether or not it has exits."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from occamnets._common.answers import log_probabilities
from occamnets._common.copying import tuned_copy
from occamnets._common.probe import (
    agree,
    check_one_logit,
    classifier_of,
    logits_of,
    noise,
    placement,
    probing,
)
from occamnets.backbone.stage import Carried, feature_map
from occamnets.backbone.survey import Survey, default_sites, is_trained, private_copy
from occamnets.model.head import ExitHead, KeptHead, PooledHead, cell_weights, mean_and_deviation
from occamnets.model.net import OccamNet

FOCUS = 4  # in activation-weighted pooling, a cell's weight is its activation to this power

Edit = Callable[[Tensor], object]  # changes a feature map in place


class FeatureReader(nn.Module):
    """Reads an OccamNet where its exits are, and a plain model where `wrap` would put them.

    Attributes:
        channels: the width of each layer that is read, by name, from the shallowest.
        reads_classifier: whether the logits come from one last linear layer with a bias.
        only_pools: whether only average pooling lies between the last map and that layer.
    """

    def __init__(self, model: Any, image_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.model = model
        self.image_shape, self.channels_last, parts = image_shape, False, parts_of(model)
        self._layers = parts.find_layers(image_shape)
        with probing(model):
            maps, pooled, logits = self.read(noise(model, image_shape))
            self.reads_classifier = _gives_logits(parts.classifier, pooled, logits)
            if logits is not None and logits.shape[1:] == (1,) and not parts.exit_names:
                check_one_logit(model, noise(model, image_shape))
        self.only_pools = self.reads_classifier and agree(pooled, maps[-1].mean(dim=(2, 3)))
        self.map_shapes = [each.shape[1:] for each in maps]
        self.channels = {name: each.shape[1] for name, each in zip(self._layers, maps, strict=True)}
        self.head_widths = tuple(head.widths[1] for head in parts.trained_heads)
        self.num_classes = model.num_classes if parts.exit_names else logits.shape[1]

    @classmethod
    def tuned(cls, model: nn.Module, image_shape: tuple[int, ...]) -> FeatureReader:
        """Build a reader on a frozen copy of the model, in eval mode and tuned for speed."""
        tuned = tuned_copy(cls(model, image_shape), image_shape=image_shape)
        tuned.model.channels_last = tuned.channels_last
        return tuned.model

    def forward(self, images: Tensor, edit: Edit | None = None) -> Tensor:
        """Pool what `read` gives into one row for each image, laid out as `FrozenFeatures.rows`."""
        maps, pooled, _ = self.read(images, edit)
        blocks = [block for each in maps for block in mean_and_deviation(each)]
        blocks += mean_and_deviation(maps[-1], cell_weights(maps[-1], FOCUS))
        if self.head_widths:
            for head, each in zip(self.model.exits, maps, strict=True):
                blocks.append(head(each).features.mean(dim=(2, 3)))
        if self.reads_classifier:
            blocks.append(pooled)
        return torch.cat([block.flatten(1).float() for block in blocks], dim=1)

    def read(self, images: Tensor, edit: Edit | None = None) -> tuple[list[Tensor], Any, Any]:
        """Give the layers' maps, and the input and logits of the model's own classifier, if any.

        `edit` may change the first map before the later layers see it.
        """
        images, parts, inputs = images.to(*placement(self.model)), parts_of(self.model), []
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)

        def keep_input(_: nn.Module, args: Any) -> None:
            inputs.append(args[0].mean(dim=(2, 3)) if args[0].ndim == 4 else args[0])

        with ExitStack() as hook:
            if (layer := parts.classifier) is not None:
                hook.enter_context(layer.register_forward_pre_hook(keep_input))
            maps, logits = parts.run(images, self._layers, edit)
        return maps, inputs[-1] if inputs else None, logits

    def first_map(self, images: Tensor) -> Tensor:
        """Give the first layer's map, without running the layers after it."""
        maps = []

        def stop(first: Tensor) -> NoReturn:
            maps.append(first)
            raise _StopReadingError

        with suppress(_StopReadingError):
            self.read(images, stop)
        return maps[0]


class _StopReadingError(Exception):
    pass


def _gives_logits(layer: Any, pooled: Tensor | None, logits: Tensor) -> bool:
    """Whether the layer has a bias, and the logits are its output or the log-softmax of that."""
    if pooled is None or layer.bias is None or pooled.shape[1:] != layer.weight.shape[1:2]:
        return False
    expected = nn.functional.linear(pooled, layer.weight.flatten(1), layer.bias)
    return agree(logits, expected) or agree(logits, log_probabilities(expected))


def parts_of(model: nn.Module) -> PlainParts | OccamNetParts:
    """Give the debiasing methods one interface to both kinds of model."""
    return OccamNetParts(model) if isinstance(model, OccamNet) else PlainParts(model)


class PlainParts:
    """A plain model is all backbone: it has no exits, and keeps its own classifier."""

    exit_names = heads = trained_heads = ()
    keeps_classifier = True
    backbone_frozen = False
    moved_layer = None

    def __init__(self, model: nn.Module) -> None:
        self.backbone = model

    @property
    def classifier(self) -> nn.Linear | nn.Conv2d | None:
        with suppress(ValueError):  # it has none
            return classifier_of(self.backbone)[1]
        return None

    def find_layers(self, image_shape: tuple[int, ...]) -> dict[str, Any]:
        """Name the layers to read, each with the layout of its output."""
        survey = Survey(private_copy(self.backbone), noise(self.backbone, image_shape))
        return {site.endpoint.name: site.layouts for site in default_sites(survey)}

    def run(self, images: Tensor, layers: dict[str, Any], edit: Edit | None) -> tuple[Any, Any]:
        """Give the maps of these layers, and the logits."""
        maps: list[Tensor] = []

        def keep(layouts: Any, _: nn.Module, args: Any, output: Any) -> None:
            view = feature_map(output, layouts, images.shape[2:])
            if edit and not maps:
                edit(view)
            maps.append(view.clone())  # the next layer may work in place

        with ExitStack() as hooks:
            for name, layouts in layers.items():
                layer = self.backbone.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(keep, layouts)))
            return maps, logits_of(self.backbone(images))


class OccamNetParts:
    """An OccamNet has a head at each exit, or at the last the classifier that `wrap` kept."""

    def __init__(self, model: OccamNet) -> None:
        self._model, self.backbone, self.exit_names = model, model.backbone, model.exit_names
        self.heads = [head for head in model.exits if isinstance(head, PooledHead)]
        self.keeps_classifier, self.moved_layer = model.cut.keeps_classifier, model.moved_layer
        self.backbone_frozen = model.backbone_frozen

    @property
    def classifier(self) -> nn.Linear | nn.Conv2d | None:
        if not self.keeps_classifier:
            return None
        return self.moved_layer or PlainParts(self.backbone).classifier

    @property
    def trained_heads(self) -> list[ExitHead]:
        """The convolutional heads if the last exit has a trained one too, and otherwise none."""
        heads = [head for head in self.heads if isinstance(head, ExitHead)]
        is_last = heads and heads[-1] is self._model.exits[-1]
        return heads if is_last and is_trained(heads[-1]) else []

    def find_layers(self, image_shape: tuple[int, ...]) -> dict[str, Any]:
        return dict.fromkeys(self.exit_names)

    def run(self, images: Tensor, layers: dict[str, Any], edit: Edit | None) -> tuple[Any, Any]:
        """Give the map at each exit, and the logits of a kept classifier. No other head runs."""
        maps: list[Tensor] = []
        carried: Carried = (images,)
        for stage in self._model.cut.eval:
            view, carried = stage(self.backbone, carried, images.shape[2:])
            if edit and not maps:
                edit(view)
            maps.append(view)
        last = self._model.exits[-1]
        return maps, last.logits(carried) if isinstance(last, KeptHead) else None


def without_classifier(model: nn.Module) -> nn.Module:
    """Return a copy of a model, in eval mode, that gives pooled features instead of logits.

    Args:
        model: A timm or torchvision model that is not wrapped.
    """
    if parts_of(model).exit_names:
        raise TypeError("Give without_classifier a model that is not wrapped.")
    model = private_copy(model).eval()
    if reset := getattr(model, "reset_classifier", None):
        reset(0)
    else:
        with suppress(ValueError):  # it has none
            model.set_submodule(classifier_of(model)[0], nn.Identity())
    return model
