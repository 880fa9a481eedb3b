"""Make images that go against a shortcut, by giving each the style of another class.

A style is what the first exit's layer shows: how its channels vary together over one image, which
carries colour and texture, and any mark that a class has in a fixed place.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.inputs import images_and_labels, read_classes
from occamnets.debias.features import FirstMap, LayerReader, extract_features
from occamnets.debias.refitting.frozen import FrozenFeatures, Source
from occamnets.debias.refitting.task import Task

_DONORS = 32  # about, for each class
_MORE_LOOKS = 5  # for an image that goes against the shortcut, since those few weigh the most
_MORE_WORK = 0.3  # of a pass, at most, for those
_SOFTENING = 0.05  # of the mean variance, so that whitening does not blow up a quiet channel
_NOT_THE_SAME = (
    "a second pass over the batches did not give the same images in the same order. Give a list or "
    "the DataLoader itself"
)


@dataclass(frozen=True)
class Styles:
    """Of a sample of the training images, the donors."""

    maps: Tensor  # (donors, channels, H, W)
    labels: Tensor  # (donors,)
    marks: Tensor  # (classes, channels, H, W); 0 where a class has none

    @classmethod
    def of(cls, maps: Tensor, labels: Tensor, num_classes: int) -> Styles:
        marks = [_mark(maps[labels == each]) for each in range(num_classes)]
        return cls(maps, labels, torch.stack(marks))

    def swap(self, labels: Tensor, draw: torch.Generator, maps: Tensor) -> Tensor:
        """The maps of images with these labels, each in the style of a donor with another."""
        others = (self.labels != labels[:, None]).float()
        donors = torch.multinomial(others, 1, generator=draw)[:, 0]
        new_marks = self.marks[self.labels[donors]]
        unmarked = maps.float().cpu() - self.marks[labels]
        return _recoloured(unmarked, self.maps[donors] - new_marks) + new_marks


class Copies(NamedTuple):
    features: FrozenFeatures
    originals: Tensor  # each one's row among the training images

    def task(self, ordinary: Task, weights: Tensor) -> Task:
        """They share their original's fold and weight. Their styles give no class a head start."""
        rows = self.originals
        shares = weights[rows] / rows.bincount()[rows]
        return Task(ordinary.labels[rows], shares, ordinary.offsets[rows], ordinary.folds[rows])


class _CannotRestyleError(Exception):
    """Its message is the reason."""


def restyled(
    model: nn.Module, features: FrozenFeatures, against: Tensor, seed: int
) -> Copies | None:
    """Each image in another style, and in several if it goes `against` the shortcut.

    None, with a warning, if that cannot be done.
    """
    more = min(_MORE_LOOKS, int(_MORE_WORK * len(against) / max(int(against.sum()), 1)))
    counts = 1 + more * against.long()
    originals, key = torch.repeat_interleave(counts), (seed, counts.byte().numpy().tobytes())
    try:
        if (source := features.source) is None:
            raise _CannotRestyleError("these features have lost their batches. Give the batches")
        if key not in source.restyled_rows:
            source.restyled_rows[key] = _restyled_rows(model, features, source, counts, seed)
        copies = replace(
            features, rows=source.restyled_rows[key], labels=features.labels[originals]
        )
        before = features.classifier_input[originals[:64]]
        if (copies.classifier_input[:64] - before).norm() <= 1e-4 * before.norm():
            raise _CannotRestyleError(
                "later layers do not read the first exit's map. Wrap the model with other exits"
            )
    except _CannotRestyleError as reason:
        warnings.warn(f"No image was restyled: {reason}, or pass restyle=False.", stacklevel=3)
        return None
    return Copies(copies, originals)


def _restyled_rows(
    model: nn.Module, features: FrozenFeatures, source: Source, counts: Tensor, seed: int
) -> Tensor:
    labels, draw = features.labels, torch.Generator().manual_seed(seed)
    is_donor = torch.rand(len(labels), generator=draw) * labels.bincount()[labels] < _DONORS
    reader = LayerReader.of(model, source.image_shape)

    def again() -> Iterator[tuple[Tensor, slice]]:
        rows = slice(0, 0)
        for images, target in map(images_and_labels, source.batches):
            if images.shape[1:] != source.image_shape:
                raise _CannotRestyleError("the images differ in size. Resize them alike")
            rows = slice(rows.stop, rows.stop + len(images))
            if not read_classes(target, len(images), features.num_classes).equal(labels[rows]):
                raise _CannotRestyleError(_NOT_THE_SAME)
            yield images, rows
        if rows.stop != len(labels):
            raise _CannotRestyleError(_NOT_THE_SAME)

    def to_restyle(styles: Styles) -> Iterator[Tensor]:
        for images, rows in again():
            for some in torch.repeat_interleave(counts[rows]).split(len(images)):
                reader.edit_first_map = partial(styles.swap, labels[rows][some], draw)
                yield images[some]

    read = partial(extract_features, memory_limit=source.memory_limit, device="cpu")
    donors = (images[is_donor[rows]] for images, rows in again() if is_donor[rows].any())
    maps = read(FirstMap(reader), donors).unflatten(1, reader.map_shapes[0])
    return read(reader, to_restyle(Styles.of(maps, labels[is_donor], features.num_classes)))


def _mark(maps: Tensor) -> Tensor:
    """Where these maps stand out alike from their other cells, by more than they differ."""
    if len(maps) < 2:
        return maps.new_zeros(maps.shape[1:])
    mean = maps.mean(dim=0)
    mark = mean - mean.flatten(1).median(dim=1).values[:, None, None]
    return mark * (mark.square().sum(dim=0) > maps.var(dim=0).sum(dim=0))


def _recoloured(maps: Tensor, donors: Tensor) -> Tensor:
    """With each donor's channel means and covariance: whitening and colouring, Li et al. 2017."""
    cells, donor_cells = maps.flatten(2), donors.flatten(2)
    mean, donor_mean = cells.mean(dim=2, keepdim=True), donor_cells.mean(dim=2, keepdim=True)
    change = _covariance_to(0.5, donor_cells - donor_mean) @ _covariance_to(-0.5, cells - mean)
    return (change @ (cells - mean) + donor_mean).reshape(maps.shape)


def _covariance_to(power: float, centred: Tensor) -> Tensor:
    # In float32, the solver may not converge where many channels are dead.
    values, vectors = torch.linalg.eigh((centred @ centred.mT / centred.shape[2]).double())
    values = (values + _SOFTENING * values.mean(dim=1, keepdim=True)).clamp(min=1e-8)
    return ((vectors * values[:, None] ** power) @ vectors.mT).float()
