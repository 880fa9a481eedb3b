"""Style augmentation: make images that go against a shortcut, in the style of another class.

A style is taken from the first exit's map. It is the channels' means and covariance, which carry
colour and texture, and any mark that a class has in a fixed place, such as a watermark.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.inputs import images_and_labels, read_classes
from occamnets.debias.features import FrozenFeatures, Source, collect_rows
from occamnets.debias.linear_probe import Targets
from occamnets.debias.reader import FeatureReader
from occamnets.debias.shortcut import FoundGroups

_LEAST_STRENGTH = 0.93  # of a found shortcut, for the shallow layer to hold nearly all of it
_DONORS = 32  # about so many images of each class lend their styles
_MORE_STYLES = 5  # for an image that goes against the shortcut, since those few weigh the most
_MORE_WORK = 0.3  # the most that those may add to the images that are read
_SOFTENING = 0.05  # of the mean variance, so that whitening does not amplify a quiet channel
_NOT_THE_SAME = (
    "reading the batches again did not give the same images in the same order. Give a list or the "
    "DataLoader itself"
)


class Restyled(NamedTuple):
    features: FrozenFeatures
    originals: Tensor  # each copy's row among the training images

    def targets(self, unadjusted: Targets, weights: Tensor) -> Targets:
        """Copies share their original's fold and weight, and get no logit adjustment."""
        rows = self.originals
        return unadjusted.take(rows)._replace(weights=weights[rows] / rows.bincount()[rows])


def is_a_style(found: FoundGroups, minority: Tensor) -> bool:
    """Whether the shortcut is a shallow one, and accounts for at least half of the minority."""
    is_shallow = found.likely and found.strength >= _LEAST_STRENGTH
    return is_shallow and bool(2 * (found.groups != found.labels)[minority].sum() >= minority.sum())


def restyle_images(
    model: nn.Module, features: FrozenFeatures, against: Tensor, seed: int
) -> Restyled | None:
    """Read each image in another style, and in several if it goes `against` the shortcut.

    If that cannot be done, warn and give None.
    """
    more = min(_MORE_STYLES, int(_MORE_WORK * len(against) / max(int(against.sum()), 1)))
    counts = 1 + more * against.long()
    originals, key = torch.repeat_interleave(counts), (seed, counts.byte().numpy().tobytes())
    try:
        if (source := features.source) is None:
            raise _CannotRestyleError(
                "these features no longer hold their batches. Give the batches"
            )
        if key not in source.restyled_rows:
            source.restyled_rows[key] = _restyled_rows(model, features, source, counts, seed)
        rows, labels = source.restyled_rows[key], features.labels[originals]
        copies = replace(features, rows=rows, labels=labels)
        before = features.classifier_input[originals[:64]]
        if (copies.classifier_input[:64] - before).norm() <= 1e-4 * before.norm():
            raise _CannotRestyleError(
                "later layers do not read the first exit's map. Wrap the model with other exits"
            )
    except _CannotRestyleError as reason:
        warnings.warn(
            f"Style augmentation was skipped: {reason}, or pass restyle=False.", stacklevel=3
        )
        return None
    return Restyled(copies, originals)


class _CannotRestyleError(Exception):
    pass


def _restyled_rows(
    model: nn.Module, features: FrozenFeatures, source: Source, counts: Tensor, seed: int
) -> Tensor:
    """Read the batches once for the donors, and again to read each image `counts` times."""
    labels, draw = features.labels, torch.Generator().manual_seed(seed)
    is_donor = torch.rand(len(labels), generator=draw) * labels.bincount()[labels] < _DONORS
    reader = FeatureReader.tuned(model, source.image_shape)

    def batches() -> Iterator[tuple[Tensor, slice]]:
        rows = slice(0, 0)
        for images, target in map(images_and_labels, source.batches):
            if images.shape[1:] != source.image_shape:
                raise _CannotRestyleError("the images differ in size. Resize them alike")
            rows = slice(rows.stop, rows.stop + len(images))
            if not read_classes(target, len(images), reader.num_classes).equal(labels[rows]):
                raise _CannotRestyleError(_NOT_THE_SAME)
            yield images, rows
        if rows.stop != len(labels):
            raise _CannotRestyleError(_NOT_THE_SAME)

    donors = (images[is_donor[rows]] for images, rows in batches() if is_donor[rows].any())
    maps = collect_rows(map(reader.first_map, donors), source.memory_limit)
    styles = Styles(maps.unflatten(1, reader.map_shapes[0]), labels[is_donor], features.num_classes)
    outputs = (
        reader(images[some], edit=partial(styles.swap_, labels[rows][some], draw))
        for images, rows in batches()
        for some in torch.repeat_interleave(counts[rows]).split(len(images))
    )
    return collect_rows(outputs, source.memory_limit)


class Styles:
    """The `(N, channels, H, W)` maps of the donor images, and the mark of each class."""

    def __init__(self, maps: Tensor, labels: Tensor, num_classes: int) -> None:
        self._maps, self._labels = maps, labels
        self.marks = torch.stack([_mark(maps[labels == each]) for each in range(num_classes)])

    def swap_(self, labels: Tensor, draw: torch.Generator, maps: Tensor) -> Tensor:
        """Give each of these maps, in place, the style of a random donor of another class."""
        others = (self._labels != labels[:, None]).float()
        donors = torch.multinomial(others, 1, generator=draw)[:, 0]
        new_marks = self.marks[self._labels[donors]]
        unmarked = maps.float().cpu() - self.marks[labels]
        return maps.copy_(_recoloured(unmarked, self._maps[donors] - new_marks) + new_marks)


def _mark(maps: Tensor) -> Tensor:
    """Keep the cells in which one class's maps all stand out alike, and give 0 elsewhere."""
    if len(maps) < 2:
        return maps.new_zeros(maps.shape[1:])
    mean = maps.mean(dim=0)
    mark = mean - mean.flatten(1).median(dim=1).values[:, None, None]
    return mark * (mark.square().sum(dim=0) > maps.var(dim=0).sum(dim=0))


def _recoloured(maps: Tensor, donors: Tensor) -> Tensor:
    """Whitening and colouring (Li et al., 2017): take each donor's channel means and covariance."""
    cells, donor_cells = maps.flatten(2), donors.flatten(2)
    mean, donor_mean = cells.mean(dim=2, keepdim=True), donor_cells.mean(dim=2, keepdim=True)
    change = _covariance_to(0.5, donor_cells - donor_mean) @ _covariance_to(-0.5, cells - mean)
    return (change @ (cells - mean) + donor_mean).reshape(maps.shape)


def _covariance_to(power: float, centred: Tensor) -> Tensor:
    # In float32, the solver may not converge where many channels are dead.
    values, vectors = torch.linalg.eigh((centred @ centred.mT / centred.shape[2]).double())
    values = (values + _SOFTENING * values.mean(dim=1, keepdim=True)).clamp(min=1e-8)
    return ((vectors * values[:, None] ** power) @ vectors.mT).float()
