"""What the layers of a frozen model make of each image, computed once."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.inputs import (
    IGNORED,
    check_batches,
    images_and_labels,
    is_in_order,
    read_classes,
    repeatable,
)
from occamnets.debias.features import (
    MEMORY_LIMIT,
    LayerReader,
    extract_features,
    own_classifier,
    trained_heads,
)
from occamnets.debias.refitting.task import Task
from occamnets.model.net import OccamNet


@dataclass(frozen=True)
class Source:
    batches: Iterable[Any]
    image_shape: tuple[int, ...]
    memory_limit: int = MEMORY_LIMIT
    restyled_rows: dict[Hashable, Tensor] = field(default_factory=dict)
    """Kept for the next `refit` with the same groups and seed."""


@dataclass(frozen=True)
class FrozenFeatures:
    """Takes the place of batches in `find_groups` and `refit`, which then share one pass.

    >>> import timm
    >>> model = timm.create_model("resnet10t", num_classes=2)
    >>> features = FrozenFeatures.of(model, [(torch.randn(3, 3, 64, 64), [0, 1, 1])])
    >>> features.means("layer2").shape
    torch.Size([3, 128])
    """

    rows: Tensor
    """Each layer's means and deviations, and then `focused`, `of_heads` and `classifier_input`."""
    labels: Tensor
    channels: dict[str, int]
    """Of each layer that was read, from the shallowest."""
    num_classes: int
    in_order: bool = True
    """False if the batches were shuffled, so that groups cannot be matched to the rows."""
    weight_norms: dict[str, float] = field(default_factory=dict, repr=False)
    """Of the backbone that made them, by which another is told from it."""
    source: Source | None = field(default=None, repr=False)
    """For `refit` to restyle the images. A pickle or a deep copy lacks it."""
    focused_width: int = 0
    head_widths: tuple[int, ...] = ()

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
        in_order, batches = is_in_order(batches), repeatable(batches)
        pairs = map(images_and_labels, batches)
        if (first := next(pairs, None)) is None:
            raise ValueError("There are no images. A generator serves only once.")
        source = Source(batches, tuple(first[0].shape[1:]), memory_limit)
        reader, labels = LayerReader.of(model, source.image_shape), []

        def images() -> Iterator[Tensor]:
            for batch, target in chain([first], pairs):
                target = torch.full((len(batch),), IGNORED) if target is None else target
                labels.append(read_classes(target, len(batch), reader.num_classes))
                yield batch

        rows = extract_features(reader, images(), memory_limit=memory_limit, device="cpu")
        features = cls.read_by(reader, rows, torch.cat(labels), source)
        return replace(features, in_order=in_order, weight_norms=_weight_norms(model))

    @classmethod
    def read_by(
        cls, reader: LayerReader, rows: Tensor, labels: Tensor, source: Source
    ) -> FrozenFeatures:
        widths = 2 * reader.map_shapes[-1][0], reader.head_widths
        return cls(rows, labels, reader.channels, reader.num_classes, True, {}, source, *widths)

    def task(self, seed: int) -> Task:
        return Task.of(self.classifier_input, self.labels, self.num_classes, seed)

    def means(self, layer: str) -> Tensor:
        return self.means_and_deviations(layer)[:, : self.channels[layer]]

    def means_and_deviations(self, layer: str) -> Tensor:
        return self._blocks()[list(self.channels).index(layer)]

    def up_to(self, layer: str) -> Tensor:
        """With the deviations, which carry much of an image's style, and any small, strong mark."""
        blocks = self._blocks()[: list(self.channels).index(layer) + 1]
        return self.rows[:, : sum(block.shape[1] for block in blocks)]

    @property
    def focused(self) -> Tensor:
        """The last layer's means and deviations, with its most active cells counting most."""
        return self._blocks()[len(self.channels)]

    @property
    def of_heads(self) -> Sequence[Tensor]:
        """What each exit's classifier reads, in an OccamNet whose heads are trained."""
        return self._blocks()[len(self.channels) + 1 : -1]

    @property
    def classifier_input(self) -> Tensor:
        """What the model's own last layer reads or, if it has none, the last exit's means."""
        return self._blocks()[-1] if self.reads_classifier else self.means(list(self.channels)[-1])

    @property
    def reads_classifier(self) -> bool:
        return self._blocks()[-1].shape[1] > 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source": None}

    def _blocks(self) -> Sequence[Tensor]:
        widths = [2 * count for count in self.channels.values()]
        widths += [self.focused_width, *self.head_widths]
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
    last, heads = own_classifier(model), enumerate(trained_heads(model))
    return {
        f"{name}.{key}": float(tensor.detach().float().norm())
        for name, module in chain(
            backbone.named_modules(), ((f"exit {j}", h.conv2) for j, h in heads)
        )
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
