"""What a model carries from `load` to `save`: its class names, preprocessing and calibration.

They are kept as JSON values in one attribute of the backbone, so they survive `wrap`, `unwrap` and
copying. Each is returned only while it still fits the model.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

from torch import nn

from occamnets._common.answers import class_count
from occamnets._common.copying import unwrapped
from occamnets._common.files import checksum
from occamnets._common.probe import Shape, record_example
from occamnets.backbone.stage import Cut
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.spelling import clean_name

_ATTRIBUTE = "_occamnets_metadata"


def as_metadata(count: int, classes: Sequence[str] | None, preprocessing: Any) -> dict[str, Any]:
    """Check what a user gave for a model of `count` logits. What is None is left out."""
    metadata: dict[str, Any] = {}
    if classes is not None:
        count = class_count(count)
        if isinstance(classes, str | Mapping | Set) or len(classes) != count:
            raise ValueError(
                f"classes must list a name for each of the {count:,} classes, in the order of the "
                f"logits, as ImageFolder's `classes` does. It is {classes!r:.100}."
            )
        metadata["classes"] = _distinct(classes)
    if preprocessing is not None:
        metadata["preprocessing"] = asdict(Preprocessing.of(preprocessing))
    return metadata


def metadata_of(model: nn.Module, count: int, shape: Shape) -> dict[str, Any]:
    """The `classes` and `preprocessing` that a model has, for images of `shape`.

    They are what it was saved with, or else what a config for as many classes says.
    """
    backbone, own = _backbone(model), _remembered(model)
    config = getattr(backbone, "pretrained_cfg", {})
    names = config.get("label_names", getattr(getattr(backbone, "config", None), "id2label", None))
    classes = own.get("classes", class_names(names, count))
    preprocessing = own.get("preprocessing", config if config.get("num_classes") == count else None)
    is_fitting = classes and len(classes) == class_count(count)
    return as_metadata(count, classes if is_fitting else None, resized(preprocessing, shape))


def resized(preprocessing: Mapping[str, Any] | None, shape: Shape) -> Preprocessing | None:
    """Change a config's size to that of `shape`. None unless both are of square RGB images."""
    if preprocessing and shape == (3, size := shape[1], size):
        with suppress(ValueError):
            return replace(Preprocessing.of(preprocessing), size=size)
    return None


def serving_shape(model: Any) -> Shape:
    """The shape of a model's images: its preprocessing's, unless it has been given others since."""
    own, latest = _remembered(model), getattr(model, "served_shape", None)
    if "preprocessing" in own and latest in (None, own["served_shape"]):
        return Preprocessing.of(own["preprocessing"]).shape
    if _backbone(model) is not model:
        return latest or model.cut.image_shape
    return latest or record_example(model, None).image_shape


def remember(model: nn.Module, metadata: Mapping[str, Any]) -> None:
    """Keep any of `classes`, `preprocessing` and `calibration` with the model."""
    own = _remembered(model) | json.loads(json.dumps(metadata))
    if "preprocessing" in metadata:
        own["served_shape"] = getattr(model, "served_shape", None)
    if metadata.get("calibration"):
        own["checksum"] = _checksum(model)
    vars(_backbone(model))[_ATTRIBUTE] = own


def calibration_of(model: nn.Module) -> dict[str, Any] | None:
    """What `calibrate` measured, unless a weight or a threshold has changed since."""
    own = _remembered(model)
    is_current = own.get("calibration") and own["checksum"] == _checksum(model)
    return own["calibration"] if is_current else None


def class_names(names: Any, count: int) -> list[str] | None:
    """Read a config's list or dict by number. None if it has placeholders, or other classes."""
    pairs = names.items() if isinstance(names, Mapping) else enumerate(names or ())
    by_number = {str(number): str(name) for number, name in pairs}
    found = [by_number.get(str(number), f"LABEL_{number}") for number in range(count)]
    is_blank = all(name == f"LABEL_{i}" for i, name in enumerate(found))
    return None if is_blank or len(by_number) != class_count(count) else _distinct(found)


def _distinct(classes: Sequence[str]) -> list[str]:
    """Number the names that repeat, as ImageNet's 'crane' does for the bird and the machine."""
    repeats = Counter(names := [clean_name(str(name)) for name in classes])
    return [name if repeats[name] == 1 else f"{name} ({i})" for i, name in enumerate(names)]


def _backbone(model: nn.Module) -> Any:
    inner = unwrapped(model)
    return inner.backbone if isinstance(vars(inner).get("cut"), Cut) else inner


def _remembered(model: nn.Module) -> dict[str, Any]:
    return vars(_backbone(model)).get(_ATTRIBUTE, {})


def _checksum(model: nn.Module) -> str:
    tensors = chain(model.named_parameters(), model.named_buffers())
    return checksum({name: tensor.detach().cpu().contiguous() for name, tensor in tensors})
