"""Run a frozen model over the images once, and keep its features in memory or on disk."""

from __future__ import annotations

import math
import mmap
import shutil
import tempfile
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from occamnets._common.answers import class_count
from occamnets._common.display import with_progress
from occamnets._common.inputs import (
    IGNORED,
    check_batches,
    check_in_order,
    images_and_labels,
    is_in_order,
    read_classes,
    read_rows,
    repeatable,
)
from occamnets._common.probe import agree, evaluating, noise, placement
from occamnets.debias.reader import FeatureReader, parts_of

MEMORY_LIMIT = 2**31  # bytes


def extract_features(
    backbone: nn.Module,
    batches: Iterable[Any],
    *,
    memory_limit: int = MEMORY_LIMIT,
    device: torch.device | str | None = None,
) -> Tensor:
    """Run a backbone over the batches, and return its `(N, width)` features in float32.

    ```python
    features = debias.extract_features(debias.without_classifier(model), loader)
    ```

    Args:
        backbone: A model that gives features, as `without_classifier` returns. It runs in eval
            mode.
        batches: Batches of images or of `(images, labels)`, unshuffled and not augmented.
        memory_limit: A result of more bytes than this stays on the CPU, mapped from a temporary
            file in `TMPDIR`, which is deleted with the tensor.
        device: Where to put a smaller result. By default, on the backbone's device.
    """
    check_batches(batches)
    check_in_order(batches)
    inputs = (images.to(*placement(backbone)) for images, _ in map(images_and_labels, batches))
    with evaluating(backbone):
        return collect_rows(map(backbone, inputs), memory_limit, device)


@torch.no_grad()
def collect_rows(
    outputs: Iterable[Tensor], limit: int = MEMORY_LIMIT, device: torch.device | str | None = "cpu"
) -> Tensor:
    """Join lazily computed batches into float32 rows. Past `limit` bytes they go to a file."""
    parts = (output.flatten(1).float().to(device) for output in outputs)
    held, size = [], 0
    for part in parts:
        held.append(part)
        if (size := size + part.nbytes) > limit:
            return _on_disk(held, parts)
    if not held:
        raise ValueError(
            "There are no images to take features from. A generator can be read only once."
        )
    return torch.cat(held)


def _on_disk(held: list[Tensor], rest: Iterable[Tensor]) -> Tensor:
    """Write all the rows to a temporary file, and map it. `held` is emptied to free its memory."""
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


@dataclass(frozen=True)
class Source:
    """The batches that features came from, which style augmentation reads again."""

    batches: Iterable[Any]
    image_shape: tuple[int, ...]
    memory_limit: int = MEMORY_LIMIT
    restyled_rows: dict[Hashable, Tensor] = field(default_factory=dict)  # by seed and groups


@dataclass(frozen=True)
class FrozenFeatures:
    """A model's features of some images, which `find_groups` and `refit` take in place of batches.

    Examples:
        >>> import timm
        >>> model = timm.create_model("resnet10t", num_classes=2)
        >>> features = FrozenFeatures.of(model, [(torch.randn(3, 3, 64, 64), [0, 1, 1])])
        >>> features.means("layer2").shape
        torch.Size([3, 128])

    With them, the backbone runs once for any number of calls. Each of the `rows` holds every
    layer's channel means and standard deviations, then the last layer's again with
    activation-weighted pooling, each trained head's features, and the classifier's input.
    """

    rows: Tensor
    labels: Tensor
    channels: dict[str, int]  # of each layer that was read, from the shallowest
    num_classes: int
    in_order: bool = True  # if not, groups cannot be matched to the rows
    weight_norms: dict[str, float] = field(default_factory=dict, repr=False)  # of the backbone
    source: Source | None = field(default=None, repr=False)  # lost in a pickle or a deep copy
    focused_width: int = 0  # of the activation-weighted block, which older pickles lack
    head_widths: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, model: nn.Module, batches: Iterable[Any], *, memory_limit: int = MEMORY_LIMIT
    ) -> FrozenFeatures:
        """Compute the features of a data set.

        Args:
            model: An OccamNet, which is read at its exits, or a plain model, which is read where
                `wrap` would put them.
            batches: Batches of `(images, labels)`, not augmented.
            memory_limit: Features of more bytes than this are kept in a temporary file.
        """
        check_batches(batches)
        in_order, batches = is_in_order(batches), repeatable(batches)
        pairs = map(images_and_labels, batches)
        if (first := next(pairs, None)) is None:
            raise ValueError("There are no images. A generator can be read only once.")
        reader, labels = FeatureReader.tuned(model, tuple(first[0].shape[1:])), []

        def outputs() -> Iterator[Tensor]:
            for images, target in chain([first], pairs):
                target = torch.full((len(images),), IGNORED) if target is None else target
                labels.append(read_classes(target, len(images), reader.num_classes))
                yield reader(images)

        rows = collect_rows(outputs(), memory_limit)
        features = cls.from_rows(reader, rows, torch.cat(labels), batches)
        source, norms = Source(batches, reader.image_shape, memory_limit), _weight_norms(model)
        return replace(features, in_order=in_order, weight_norms=norms, source=source)

    @classmethod
    def from_rows(
        cls, reader: FeatureReader, rows: Tensor, labels: Tensor, batches: Iterable[Any]
    ) -> FrozenFeatures:
        """Hold the rows that a reader has already made of these batches."""
        source, classes = Source(batches, reader.image_shape), class_count(reader.num_classes)
        widths = 2 * reader.map_shapes[-1][0], reader.head_widths
        return cls(rows, labels, reader.channels, classes, True, {}, source, *widths)

    @classmethod
    def from_arrays(
        cls, features: Any, labels: Any, num_classes: int | None = None, width: int | None = None
    ) -> FrozenFeatures:
        """Check a user's own features, and hold them as the input of a classifier."""
        rows = read_rows(features, "features", width)
        labels = labels.tolist() if hasattr(labels, "tolist") else labels
        labels = read_classes(labels, len(rows), num_classes)
        if (labels == IGNORED).any():
            raise ValueError(f"Every row needs a label. Leave out those labelled {IGNORED}.")
        return cls(rows, labels, {}, num_classes or int(labels.max()) + 1)

    def means(self, layer: str) -> Tensor:
        """The channel means of `layer`, with a row for each image."""
        return self.means_and_deviations(layer)[:, : self.channels[layer]]

    def means_and_deviations(self, layer: str) -> Tensor:
        return self._blocks()[list(self.channels).index(layer)]

    def up_to(self, layer: str) -> Tensor:
        """The means and deviations of this layer and all shallower ones."""
        blocks = self._blocks()[: list(self.channels).index(layer) + 1]
        return self.rows[:, : sum(block.shape[1] for block in blocks)]

    @property
    def classifier_input(self) -> Tensor:
        """What the model's own last layer reads or, if it has none, the last exit's means."""
        own = self._blocks()[-1]
        return own if own.shape[1] else self.means(list(self.channels)[-1])

    def exit_inputs(self, model: nn.Module, focused: bool = False) -> list[Tensor]:
        """What each exit's classifier reads after a refit. A plain model counts as one exit."""
        parts, blocks, depth = parts_of(model), self._blocks(), len(self.channels)
        inputs = list(map(self.means, self.channels)) if parts.exit_names else []
        matches = parts.exit_names in ((), list(self.channels))
        if self.keeps_classifier(model):
            if not blocks[-1].shape[1] or (own := parts.classifier) is None:
                raise ValueError(
                    "The model's logits do not come from one last linear layer with a bias. Refit "
                    "occamnets.wrap(model, keep_head=False), which has classifiers of its own."
                )
            inputs[-1:] = [blocks[-1]]
            logits, width = own.weight.shape[:2]
            matches &= (class_count(logits), width) == (self.num_classes, blocks[-1].shape[1])
        elif heads := parts.trained_heads:
            inputs = list(blocks[depth + 1 : -1])
            matches &= self.head_widths == tuple(head.widths[1] for head in heads)
        elif focused:
            inputs[-1] = blocks[depth]
            matches &= self.focused_width > 0
        else:
            inputs[-1] = blocks[depth - 1]
        if not matches:
            raise ValueError(
                "These FrozenFeatures are another model's. Compute them with this one."
            )
        return inputs

    def keeps_classifier(self, model: nn.Module) -> bool:
        """Whether a refit keeps the model's own last layer.

        A layer that `wrap` kept by default is replaced by a linear head, if its input is just the
        mean of the last feature map.
        """
        if not (parts := parts_of(model)).moved_layer:
            return parts.keeps_classifier
        return not agree(self.classifier_input[:64], self.means(list(self.channels)[-1])[:64])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source": None}

    def _blocks(self) -> Sequence[Tensor]:
        widths = [2 * count for count in self.channels.values()]
        widths += [self.focused_width, *self.head_widths]
        return self.rows.split([*widths, self.rows.shape[1] - sum(widths)], dim=1)


Images = Iterable[Any] | FrozenFeatures


def features_of(model: nn.Module, batches: Images, *, labelled: bool = False) -> FrozenFeatures:
    """Compute the features of batches, or check that those given came from this model."""
    if isinstance(batches, FrozenFeatures):
        features, norms = batches, _weight_norms(model)
        shared = norms.keys() & features.weight_norms.keys()  # `wrap` drops what no exit needs
        if not all(math.isclose(norms[k], features.weight_norms[k], rel_tol=1e-4) for k in shared):
            raise ValueError(
                "These FrozenFeatures are another model's, or its backbone has changed since. "
                "Compute them with this one."
            )
    else:
        features = FrozenFeatures.of(model, batches)
    if labelled and (features.labels == IGNORED).any():
        raise ValueError("Every image needs a label here. Give batches of (images, labels).")
    return features


def _weight_norms(model: nn.Module) -> dict[str, float]:
    """Identify a model by the norm of each tensor that a refit leaves as it is."""
    parts = parts_of(model)
    heads = [(f"exit {j}", head.conv2) for j, head in enumerate(parts.trained_heads)]
    last = parts.classifier
    return {
        f"{name}.{key}": float(tensor.detach().float().norm())
        for name, module in chain(parts.backbone.named_modules(), heads)
        if module is not last
        for key, tensor in chain(
            module.named_parameters(recurse=False), module.named_buffers(recurse=False)
        )
        if tensor.is_floating_point()
    }


class Replay(nn.Module):
    """Stands in for a model with a frozen backbone in training, so that the backbone runs once.

    `rows` holds `(row, label)` in the images' order. Called on a batch of rows, it gives what the
    model gives for those images.
    """

    def __init__(self, model: nn.Module, reader: FeatureReader, rows: TensorDataset) -> None:
        super().__init__()
        self.model: Any = model
        self.rows, self._map_shapes = rows, reader.map_shapes

    @classmethod
    def of(
        cls, model: nn.Module, images: Iterable[Any], labels: Tensor, size: int
    ) -> Replay | None:
        """Give None if a plain model ends in more than a linear layer, or the rows do not fit."""
        try:
            reader = FeatureReader.tuned(model, (3, size, size))
        except ValueError:  # it has no layers to read
            return None

        def to_rows(batch: Any) -> Tensor:
            maps, pooled, _ = reader.read(images_and_labels(batch)[0])
            if reader.reads_classifier:
                return pooled
            return torch.cat([each.permute(0, 2, 3, 1).flatten(1) for each in maps], dim=1)

        nbytes = len(labels) * to_rows(noise(model, reader.image_shape))[0].nbytes
        if not ((reader.reads_classifier or parts_of(model).exit_names) and _fits(nbytes, model)):
            return None
        rows = collect_rows(map(to_rows, with_progress(images, "Features")))
        return cls(model, reader, TensorDataset(rows, labels))

    def forward(self, rows: Tensor) -> Any:
        if (layer := parts_of(self.model).classifier) is not None:
            return nn.functional.linear(rows, layer.weight.flatten(1), layer.bias)
        blocks = rows.split([math.prod(shape) for shape in self._map_shapes], dim=1)
        maps = [
            block.reshape(-1, height, width, channels).permute(0, 3, 1, 2)
            for block, (channels, height, width) in zip(blocks, self._map_shapes, strict=True)
        ]
        heads = [head(each) for head, each in zip(self.model.exits, maps, strict=True)]
        return self.model.routed(heads)


def _fits(nbytes: int, model: nn.Module) -> bool:
    """Whether to store so many bytes. Only a CPU is slower to compute a map than to load it."""
    on_cpu = placement(model)[0].type == "cpu"
    room = shutil.disk_usage(tempfile.gettempdir()).free // 2 if on_cpu else 0
    return nbytes <= max(MEMORY_LIMIT, room)
