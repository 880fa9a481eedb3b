"""Read a model's layers: where an OccamNet's exits are, or where `wrap` would put them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.modules import classifier_of, logits_of
from occamnets.backbone.copying import private_copy
from occamnets.backbone.defaults import default_sites
from occamnets.backbone.layout import feature_map
from occamnets.backbone.probe import agree, noise, probing
from occamnets.backbone.stage import Carried
from occamnets.backbone.survey import Survey
from occamnets.backbone.trained import is_trained
from occamnets.model.focus import cell_weights, mean_and_deviation
from occamnets.model.head import ExitHead
from occamnets.model.kept_head import KeptHead
from occamnets.model.net import OccamNet
from occamnets.serve.runtimes.tuning import tuned_copy

FOCUS = 4  # of a refitted last exit, where held-out images favour one


def own_classifier(model: nn.Module) -> nn.Linear | nn.Conv2d | None:
    """The last layer of a plain model, or of the classifier that `wrap` kept."""
    if isinstance(model, OccamNet):
        kept = model.cut.keeps_classifier
        return (model.moved_layer or own_classifier(model.backbone)) if kept else None
    with suppress(ValueError):
        return classifier_of(model)[1]
    return None


def trained_heads(model: nn.Module) -> list[ExitHead]:
    """An OccamNet's, if its last was trained too. Their convolutions then hold its accuracy."""
    exits = model.exits if isinstance(model, OccamNet) else []
    heads = [head for head in exits if isinstance(head, ExitHead)]
    return heads if heads and heads[-1] is exits[-1] and is_trained(heads[-1]) else []


class LayerReader(nn.Module):
    """Gives the rows of `FrozenFeatures`. Build it with `of`."""

    channels: dict[str, int]
    num_classes: int
    channels_last = False
    edit_first_map: Callable[[Tensor], Tensor] | None = None
    """Gives the map that the later layers get in its place."""

    def __init__(self, model: nn.Module, image_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.model, self.reads_classifier = model, False
        if isinstance(model, OccamNet):
            names = model.exit_names
        else:
            sites = default_sites(Survey(private_copy(model), noise(model, image_shape)))
            self._layouts = {site.endpoint.name: site.layouts for site in sites}
            names = list(self._layouts)
        with probing(model):
            maps, pooled, logits = self.read(noise(model, image_shape))
            layer = own_classifier(model)
            self.reads_classifier = layer is not None and _gives(layer, pooled, logits)
        self.only_pools = self.reads_classifier and agree(pooled, maps[-1].mean(dim=(2, 3)))
        """Whether nothing but average pooling lies between the last map and the classifier."""
        self.channels = {name: each.shape[1] for name, each in zip(names, maps, strict=True)}
        self.head_widths = tuple(head.widths[1] for head in trained_heads(model))
        self.map_shapes = [each.shape[1:] for each in maps]
        self.num_classes = model.num_classes if isinstance(model, OccamNet) else logits.shape[1]

    @classmethod
    def of(cls, model: nn.Module, image_shape: tuple[int, ...]) -> LayerReader:
        """On a copy of the model, tuned for speed."""
        tuned = tuned_copy(cls(model, image_shape), image_shape=image_shape)
        tuned.model.channels_last = tuned.channels_last
        return tuned.model

    def forward(self, images: Tensor) -> Tensor:
        maps, pooled, _ = self.read(images)
        parts = [value for each in maps for value in mean_and_deviation(each)]
        parts += mean_and_deviation(maps[-1], cell_weights(maps[-1], FOCUS))
        if self.head_widths:
            heads: Any = self.model.exits
            parts += [
                h(each).features.mean(dim=(2, 3)) for h, each in zip(heads, maps, strict=True)
            ]
        parts += [pooled] if self.reads_classifier else []
        return torch.cat([part.flatten(1).float() for part in parts], dim=1)

    def read(self, images: Tensor) -> tuple[list[Tensor], Any, Any]:
        """The layers' maps, and the input and the logits of the model's own classifier."""
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        model, size = self.model, images.shape[2:]
        maps: list[Tensor] = []

        def edited(view: Tensor) -> Tensor:
            return (
                view if maps or not self.edit_first_map else view.copy_(self.edit_first_map(view))
            )

        def keep(name: str, _: nn.Module, args: Any, output: Any) -> None:
            # A copy, since the next layer may work in place.
            maps.append(edited(feature_map(output, self._layouts[name], size)).clone())

        with _pooled_inputs(own_classifier(model)) as pooled, ExitStack() as hooks:
            if isinstance(model, OccamNet):
                carried: Carried = (images,)
                for stage in model.cut.eval:
                    each, carried = stage(model.backbone, carried, size)
                    maps.append(edited(each))
                last = model.exits[-1]
                logits = last.logits(carried) if isinstance(last, KeptHead) else None
            else:
                for name in self._layouts:
                    layer = model.get_submodule(name)
                    hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
                logits = logits_of(model(images))
        return maps, pooled[-1] if pooled else None, logits


class FirstMap(nn.Module):
    """Gives a reader's first map, and runs nothing after it."""

    def __init__(self, reader: LayerReader) -> None:
        super().__init__()
        self.reader = reader

    def forward(self, images: Tensor) -> Tensor:
        maps = []

        def stop(first: Tensor) -> Tensor:
            maps.append(first)
            raise _FarEnoughError

        self.reader.edit_first_map = stop
        with suppress(_FarEnoughError):
            self.reader(images)
        self.reader.edit_first_map = None
        return maps[0]


class _FarEnoughError(Exception):
    pass


@contextmanager
def _pooled_inputs(layer: nn.Module | None) -> Iterator[list[Tensor]]:
    inputs: list[Tensor] = []

    def keep(_: nn.Module, args: Any) -> None:
        inputs.append(args[0].mean(dim=(2, 3)) if args[0].ndim == 4 else args[0])

    with ExitStack() as hook:
        if layer is not None:
            hook.enter_context(layer.register_forward_pre_hook(keep))
        yield inputs


def _gives(layer: nn.Linear | nn.Conv2d, pooled: Tensor | None, logits: Tensor) -> bool:
    """Whether the logits are this layer's, or their log-softmax. A refit needs a bias too."""
    if layer.bias is None or pooled is None or pooled.shape[1:] != layer.weight.shape[1:2]:
        return False
    expected = nn.functional.linear(pooled, layer.weight.flatten(1), layer.bias)
    return agree(logits, expected) or agree(logits, expected.log_softmax(dim=1))
