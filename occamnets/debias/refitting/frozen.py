"""What the layers of a frozen model make of each image, computed once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.batches import check_batches, images_and_labels, is_in_order
from occamnets._common.labels import IGNORED, read_classes
from occamnets._common.modules import classifier_of, logits_of
from occamnets.backbone.copying import private_copy
from occamnets.backbone.defaults import default_sites
from occamnets.backbone.layout import feature_map
from occamnets.backbone.probe import agree, noise, probing
from occamnets.backbone.stage import Carried
from occamnets.backbone.survey import Survey
from occamnets.debias.features import MEMORY_LIMIT, extract_features
from occamnets.inference.runtimes.tuning import tuned_copy
from occamnets.model.net import OccamNet


@dataclass(frozen=True)
class FrozenFeatures:
    """Takes the place of batches in `find_groups` and `refit`, which then run no backbone.

    >>> import timm
    >>> model = timm.create_model("resnet10t", num_classes=2)
    >>> features = FrozenFeatures.of(model, [(torch.randn(3, 3, 64, 64), [0, 1, 1])])
    >>> features.means("layer2").shape
    torch.Size([3, 128])
    """

    rows: Tensor
    """For each layer its channels' means and then their deviations; then `classifier_input`."""
    labels: Tensor
    channels: dict[str, int]
    """Of each layer that was read, from the shallowest."""
    num_classes: int
    in_order: bool = True
    """False if the batches were shuffled, so that groups cannot be matched to the rows."""
    weight_norms: dict[str, float] = field(default_factory=dict, repr=False)
    """Of the backbone that made them, by which another is told from it."""

    @classmethod
    def of(
        cls, model: nn.Module, batches: Iterable[Any], *, memory_limit: int = MEMORY_LIMIT
    ) -> FrozenFeatures:
        """Reads an OccamNet where its exits are, and a plain model where `wrap` would put them.

        Args:
            batches: `(images, labels)`, with no augmentation.
            memory_limit: in bytes. Features beyond it are kept in a temporary file.
        """
        check_batches(batches)
        pairs = map(images_and_labels, batches)
        if (first := next(pairs, None)) is None:
            raise ValueError("There are no images. A generator serves only once.")
        reader, labels = LayerReader.of(model, tuple(first[0].shape[1:])), []

        def images() -> Iterator[Tensor]:
            for batch, target in chain([first], pairs):
                target = torch.full((len(batch),), IGNORED) if target is None else target
                labels.append(read_classes(target, len(batch), reader.num_classes))
                yield batch

        rows = extract_features(reader, images(), memory_limit=memory_limit, device="cpu")
        source = is_in_order(batches), _weight_norms(model)
        return cls(rows, torch.cat(labels), reader.channels, reader.num_classes, *source)

    def means(self, layer: str) -> Tensor:
        return self._blocks()[list(self.channels).index(layer)][:, : self.channels[layer]]

    def up_to(self, layer: str) -> Tensor:
        """With the deviations, which carry much of an image's style, and any small, strong mark."""
        blocks = self._blocks()[: list(self.channels).index(layer) + 1]
        return self.rows[:, : sum(block.shape[1] for block in blocks)]

    @property
    def classifier_input(self) -> Tensor:
        """What the last layer reads: the model's own, or else that of a linear last exit."""
        return self._blocks()[-1] if self.reads_classifier else self.means(list(self.channels)[-1])

    @property
    def reads_classifier(self) -> bool:
        return self._blocks()[-1].shape[1] > 0

    def _blocks(self) -> Sequence[Tensor]:
        widths = [2 * count for count in self.channels.values()]
        return self.rows.split([*widths, self.rows.shape[1] - sum(widths)], dim=1)


Images = Iterable[Any] | FrozenFeatures


def frozen(model: nn.Module, batches: Images) -> FrozenFeatures:
    if not isinstance(batches, FrozenFeatures):
        return FrozenFeatures.of(model, batches)
    norms = _weight_norms(model)
    for name in norms.keys() & batches.weight_norms.keys():  # `wrap` drops what no exit needs
        if not math.isclose(norms[name], batches.weight_norms[name], rel_tol=1e-4):
            raise ValueError(
                "These FrozenFeatures are another model's, or its backbone has changed since. "
                "Compute them with this one."
            )
    return batches


def _weight_norms(model: nn.Module) -> dict[str, float]:
    """Without the last layers, which a refit changes."""
    backbone = model.backbone if isinstance(model, OccamNet) else model
    last = own_classifier(model)
    return {
        f"{name}.{key}": float(tensor.detach().float().norm())
        for name, module in backbone.named_modules()
        if module is not last
        for key, tensor in chain(
            module.named_parameters(recurse=False), module.named_buffers(recurse=False)
        )
        if tensor.is_floating_point()
    }


def labelled(model: nn.Module, batches: Images) -> FrozenFeatures:
    features = frozen(model, batches)
    if (features.labels == IGNORED).any():
        raise ValueError("Every image needs a label here. Give batches of (images, labels).")
    return features


def own_classifier(model: nn.Module) -> nn.Linear | nn.Conv2d | None:
    """The last layer of a plain model, or of the classifier that `wrap` kept."""
    if isinstance(model, OccamNet):
        return own_classifier(model.backbone) if model.cut.keeps_classifier else None
    with suppress(ValueError):
        return classifier_of(model)[1]
    return None


class LayerReader(nn.Module):
    """Gives the rows of `FrozenFeatures`. Build it with `of`."""

    channels: dict[str, int]
    num_classes: int
    channels_last = False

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
            maps, pooled, logits = self._run(noise(model, image_shape))
            layer = own_classifier(model)
            self.reads_classifier = layer is not None and _gives(layer, pooled, logits)
        self.channels = {name: each.shape[1] for name, each in zip(names, maps, strict=True)}
        self.num_classes = model.num_classes if isinstance(model, OccamNet) else logits.shape[1]

    @classmethod
    def of(cls, model: nn.Module, image_shape: tuple[int, ...]) -> LayerReader:
        """On a copy of the model, tuned for speed."""
        tuned = tuned_copy(cls(model, image_shape), image_shape=image_shape)
        tuned.model.channels_last = tuned.channels_last
        return tuned.model

    def forward(self, images: Tensor) -> Tensor:
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        maps, pooled, _ = self._run(images)
        parts = [statistic for each in maps for statistic in _mean_and_deviation(each)]
        return torch.cat([*parts, pooled.float()] if self.reads_classifier else parts, dim=1)

    def _run(self, images: Tensor) -> tuple[list[Tensor], Any, Any]:
        """The layers' maps, and the input and the logits of the model's own classifier."""
        model, maps, size = self.model, [], images.shape[2:]

        def keep(name: str, _: nn.Module, args: Any, output: Any) -> None:
            # A copy, since the next layer may work in place.
            maps.append(feature_map(output, self._layouts[name], size).clone())

        with _pooled_inputs(own_classifier(model)) as pooled, ExitStack() as hooks:
            if isinstance(model, OccamNet):
                carried: Carried = (images,)
                for stage in model.cut.eval:
                    each, carried = stage(model.backbone, carried, size)
                    maps.append(each)
                logits = carried[0] if model.cut.keeps_classifier else None
            else:
                for name in self._layouts:
                    layer = model.get_submodule(name)
                    hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
                logits = logits_of(model(images))
        return maps, pooled[-1] if pooled else None, logits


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


def _mean_and_deviation(feature_map: Tensor) -> tuple[Tensor, Tensor]:
    values = feature_map.float()
    mean = values.mean(dim=(2, 3), keepdim=True)
    # Several times faster than `std_mean` over these axes.
    return mean.flatten(1), (values - mean).square_().mean(dim=(2, 3)).sqrt()
