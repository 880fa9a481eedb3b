"""Open a classifier that was trained elsewhere as a run, with nothing about it guessed."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from occamnets._common.probe import classifier_of
from occamnets.data.dataset import check_images_open
from occamnets.data.preprocessing import Fit, Preprocessing
from occamnets.data.samples import abridged, spelled_as
from occamnets.serve.passes import TORCH
from occamnets.serve.routers import Cascade
from occamnets.sources import classes as naming
from occamnets.sources.checkpoints import load_model, read_checkpoint
from occamnets.sources.devices import parse_device
from occamnets.sources.hub import check_single_label_files, holds_a_hub_model, open_hub_model
from occamnets.sources.names import build_backbone, is_from_hub
from occamnets.sources.photos import Photos
from occamnets.sources.saved import load_run
from occamnets.store.run import Run

_FOLDERS_OWN_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_OPTIONS = {
    "size": "--size",
    "crop_share": "--crop (or --fit squash, if images were only resized)",
    "mean": "--mean",
    "std": "--std",
}


class Source(NamedTuple):
    """MODEL, and the options that say how to open a model which `train` did not make."""

    model: str
    pretrained: bool = False
    weights: Path | None = None
    size: int | None = None
    classes: Path | None = None
    only_these_classes: bool = False
    fit: Fit | None = None
    crop: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    interpolation: str | None = None
    as_published: bool = False
    transform_input: bool | None = None

    @property
    def stated(self) -> dict[str, Any]:
        """The fields of a `Preprocessing` that the options give."""
        crop = self.crop or (1.0 if self.fit in ("pad", "squash") else None)
        fields = {name: getattr(self, name) for name in ("size", "mean", "std", "interpolation")}
        fields |= {"crop_share": crop, "fit": self.fit}
        return {name: value for name, value in fields.items() if value is not None}


def named_run(source: Source, photos: Photos, device: str | None = None) -> Run:
    """With what a run knows of its own model: the classes and the preprocessing."""
    model, preprocessing, own_names = open_trained(source, labelled=bool(photos.samples))
    count = len(classifier_of(model.to(parse_device(device)))[1].weight)
    labels = sorted({sample.label for sample in photos.samples or ()})
    if source.classes is None:
        known = naming.known_names(count, labels, own_names, source.pretrained)
        classes = known or naming.names_from_labels(count, labels)
    else:
        known, classes = None, naming.read_class_names(source.classes, count)
    labels = list(spelled_as(classes, labels).values())
    if unknown := sorted(set(labels) - set(classes)):
        raise ValueError(
            f"The photos' labels ({abridged(unknown)}) are not among the model's {count:,} classes "
            f"({abridged(classes)}). Name its classes with --classes FILE, or pass --no-labels."
        )
    if source.only_these_classes and len(labels) < 2:
        raise ValueError("--only-these-classes needs labelled photos of two classes or more.")
    check_images_open(photos.paths, progress=True)
    if source.pretrained:  # a user's own weights have learned such images in their own way
        preprocessing = replace(preprocessing.suited_to(photos.paths, source.fit), **source.stated)
    options = {"model": source.model, "seed": 0}
    run = Run(model, classes, preprocessing, options, {}, data_fingerprint=0)
    if photos.samples and not known:
        naming.check_order(run, photos.samples)
    if not source.only_these_classes:
        return run
    naming.keep_classes(model, [classes.index(label) for label in labels], preprocessing.size)
    return replace(run, classes=labels)


def open_trained(
    source: Source, labelled: bool = False
) -> tuple[nn.Module, Preprocessing, list[str] | None]:
    """In eval mode, with the class names that its files hold.

    Args:
        labelled: whether its logits will be matched with the labels of photos.
    """
    name, weights, names = source.model, source.weights, None
    if weights and weights.name in _FOLDERS_OWN_WEIGHTS and holds_a_hub_model(weights.parent):
        name, weights = str(weights.parent.absolute()), None
    if weights is not None:
        (model, own), is_trained = _open_checkpoint(source, weights, labelled), True
    elif is_from_hub(name):
        model, own, names, is_trained = open_hub_model(name, True, source.size)
    else:
        model, own = build_backbone(name, pretrained=True, size=source.size)
        is_trained = getattr(model, "num_classes", None) != 0
    if not is_trained:
        raise ValueError(
            f"{name} has no trained classifier, so there are no answers to keep. Give a model "
            "that was trained on your classes, as by `occamnets train --pretrained`."
        )
    if is_from_hub(name):
        check_single_label_files(name, len(classifier_of(model)[1].weight))
    _set_transform_input(model, source)
    return model.eval(), _preprocessing(source, own), names


def _open_checkpoint(
    source: Source, file: Path, labelled: bool
) -> tuple[nn.Module, Preprocessing | None]:
    checkpoint = read_checkpoint(file)
    model, published = load_model(source.model, checkpoint, source.size)
    if (recorded := checkpoint.arguments) is None:
        return model, published if source.as_published else None
    if recorded.class_map and labelled and source.classes is None:
        raise ValueError(
            f"{recorded.describe('class_map')}, which set the order of the classes. List them in "
            "that order with --classes FILE."
        )
    if source.as_published:  # for MODEL, whose tag may not be the one that was trained
        return model, build_backbone(source.model, size=source.size or recorded.size)[1]
    return model, recorded.preprocessing(published)


def _preprocessing(source: Source, own: Preprocessing | None) -> Preprocessing:
    if own is not None:
        return replace(own, **source.stated)
    if missing := [option for name, option in _OPTIONS.items() if name not in source.stated]:
        published = f" If it was just as for the published {source.model}, pass --as-published."
        raise ValueError(
            f"{source.weights or source.model} does not say how its images were prepared, and a "
            f"wrong guess would cost accuracy. State {', '.join(missing)}. For Resize(256), "
            "CenterCrop(224) and Normalize(0.5, 0.25), that is --size 224 --crop 0.875 --mean 0.5 "
            f"--std 0.25.{published if source.weights and not source.as_published else ''}"
        )
    return Preprocessing(**source.stated)


def _set_transform_input(model: Any, source: Source) -> None:
    """torchvision's GoogLeNet and Inception may rescale their input, which no state dict holds."""
    if not hasattr(model, "transform_input"):
        if source.transform_input is not None:
            raise ValueError(
                f"{source.model} has no transform_input, as torchvision/googlenet and "
                "torchvision/inception_v3 do. Drop that option."
            )
    elif source.transform_input is not None:
        model.transform_input = source.transform_input
    elif source.as_published or source.pretrained:
        model.transform_input = True
    else:
        raise ValueError(
            f"{source.weights} does not say whether {source.model} rescaled its input. Pass "
            "--transform-input if training began from torchvision's weights, which turn that on, "
            "and otherwise --no-transform-input."
        )


def open_run(folder: Path, device: str | None) -> Run:
    move((run := load_run(folder)).model, device)
    return run


def move(model: nn.Module, device: str | None) -> None:
    """A cascade with a step for ONNX Runtime stays on the CPU, and refuses any other by name."""
    target, steps = parse_device(device), model.steps if isinstance(model, Cascade) else ()
    if target.type != "cpu" and (device or all(step.runtime == TORCH for step in steps)):
        model.to(target)
