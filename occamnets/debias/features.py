"""Read a frozen model's features: at its last layer, and wherever it has or would have exits."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.inputs import check_batches, check_in_order, images_and_labels
from occamnets._common.probe import (
    agree,
    classifier_of,
    evaluating,
    logits_of,
    noise,
    placement,
    probing,
)
from occamnets.backbone.stage import Carried, feature_map
from occamnets.backbone.survey import Survey, default_sites, is_trained, private_copy
from occamnets.backends.pytorch import tuned_copy
from occamnets.model.head import ExitHead, KeptHead, cell_weights, mean_and_deviation
from occamnets.model.net import OccamNet

MEMORY_LIMIT = 2**31

FOCUS = 4  # of a refitted last exit, where held-out images favour one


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
def extract_features(
    backbone: nn.Module,
    batches: Iterable[Any],
    *,
    memory_limit: int = MEMORY_LIMIT,
    device: torch.device | str | None = None,
) -> Tensor:
    """`(N, width)` in float32.

    Args:
        backbone: one that gives features, as `without_classifier` returns. It runs in eval mode.
        batches: of images or `(images, labels)`, in order, with no augmentation.
        memory_limit: in bytes. A larger result is on the CPU, mapped from a temporary file that
            goes when the tensor does. `TMPDIR` says where.
        device: for a result within the limit. By default, the backbone's.
    """
    check_batches(batches)
    check_in_order(batches)
    with evaluating(backbone):
        parts = (
            backbone(images.to(*placement(backbone))).flatten(1).float().to(device)
            for images, _ in map(images_and_labels, batches)
        )
        held, size = [], 0
        for part in parts:
            held.append(part)
            if (size := size + part.nbytes) > memory_limit:
                return _on_disk(held, parts)
    if not held:
        raise ValueError("There are no images to take features from. A generator serves only once.")
    return torch.cat(held)


def _on_disk(held: list[Tensor], rest: Iterable[Tensor]) -> Tensor:
    """Empties `held`, to free its memory."""
    width = held[0].shape[1]
    with tempfile.TemporaryFile() as file:
        for part in chain((held.pop(0) for _ in range(len(held))), rest):
            try:
                file.write(part.cpu().numpy().tobytes())
                file.flush()
            except OSError as error:
                raise OSError(
                    f"Cannot keep the features in {tempfile.gettempdir()}: {error.strerror}. Set "
                    "TMPDIR to a folder with more room."
                ) from error
        # The mapping outlives the file's handle.
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32).view(-1, width)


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
