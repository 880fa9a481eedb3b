"""Find groups and refit from features that a user already has, with no model."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from occamnets._common.arrays import read_evidence, read_rows
from occamnets._common.groups import Column
from occamnets._common.labels import IGNORED, read_classes
from occamnets.debias.refitting.frozen import FrozenFeatures
from occamnets.debias.refitting.refit import refit
from occamnets.debias.refitting.result import Refitted
from occamnets.debias.refitting.shortcut import FoundGroups, groups_in


def find_groups_from_arrays(
    features: Any, labels: Any, shallow: Any, *, seed: int = 0
) -> FoundGroups:
    """Give each image a group: the class that `shallow` suggests. It says if that is a shortcut.

    >>> import torch
    >>> labels = torch.arange(200) % 2
    >>> place = labels.where(torch.arange(200) % 25 > 0, 1 - labels)
    >>> features = torch.stack([labels, place], dim=1) + 0.3 * torch.randn(200, 2)
    >>> found = find_groups_from_arrays(features, labels, shallow=place)
    >>> found.likely, int(found.against.sum())
    (True, 8)

    Args:
        features: `(N, width)`, from a layer that sees objects, or a good model's probabilities.
        labels: `(N,)` classes, numbered from 0.
        shallow: `(N, width)`, from a layer that sees only colour and texture, or the probabilities
            or `(N,)` classes that a weak model predicts for images that it was not trained on.
        seed: deals the images into folds.
    """
    deep = _frozen(features, labels)
    if len(rows := read_evidence(shallow)) != len(deep.labels):
        raise ValueError(f"shallow has {len(rows):,} rows, and features {len(deep.labels):,}.")
    return groups_in(rows, deep, "shallow", seed)


def refit_from_arrays(
    features: Any,
    labels: Any,
    groups: Column | FoundGroups,
    *,
    balanced: tuple[Any, Any] | None = None,
    strength: float = 1.0,
    seed: int = 0,
) -> Refitted:
    """Fit a linear layer that does not lean on a shortcut. It is the result's `model`.

    >>> import torch
    >>> features, labels, groups = torch.randn(60, 8), torch.arange(60) % 2, ["a", "b", "c"] * 20
    >>> refit_from_arrays(features, labels, groups).model
    Linear(in_features=8, out_features=2, bias=True)

    Args:
        features: `(N, width)`, of the training images.
        labels: `(N,)` classes, numbered from 0.
        groups: for each image, a name or number for its cue, such as its background; or what
            `find_groups_from_arrays` gave.
        balanced: the `(features, labels)` of more images, in which the cue tells nothing.
        strength: more gains on images that go against the shortcut, and loses on the others.
        seed: deals the images into folds.
    """
    if groups is None:
        raise ValueError("Give each image's group, or what find_groups_from_arrays gives.")
    if not (balanced is None or (isinstance(balanced, tuple | list) and len(balanced) == 2)):
        raise ValueError("balanced must be a pair: (features, labels).")
    training = _frozen(features, labels)
    with torch.inference_mode(False):
        layer = nn.utils.skip_init(nn.Linear, training.rows.shape[1], training.num_classes)
    extra = None if balanced is None else _frozen(*balanced, *layer.weight.shape)
    return refit(
        layer, training, groups=groups, balanced=extra, strength=strength, restyle=False, seed=seed
    )


def _frozen(
    features: Any, labels: Any, num_classes: int | None = None, width: int | None = None
) -> FrozenFeatures:
    rows = read_rows(features, "features", width)
    labels = read_classes(
        labels.tolist() if hasattr(labels, "tolist") else labels, len(rows), num_classes
    )
    if (labels == IGNORED).any():
        raise ValueError(f"Every row needs a label. Leave out those labelled {IGNORED}.")
    return FrozenFeatures(rows, labels, {}, num_classes or int(labels.max()) + 1)
