"""Open a trained model as a `Run`: the model, with its class names and its preprocessing.

A folder that we wrote records both. For a model that was trained elsewhere they come from its own
files or from the user's options, and nothing is guessed.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.utils import natural_key
from torch import nn

from occamnets._common.answers import class_count
from occamnets._common.devices import parse_device
from occamnets._common.display import with_progress
from occamnets._common.probe import agree, classifier_of, logits_of, model_name, noise
from occamnets.backends import BACKENDS
from occamnets.data.images import check_images_open
from occamnets.data.preprocessing import Fit, Preprocessing
from occamnets.data.samples import Sample
from occamnets.data.spelling import abridged, clean_name, plain_spelling, spelled_as
from occamnets.data.table import check_length
from occamnets.evaluation.answers import exit_answers
from occamnets.evaluation.photos import Photos, labelled_batches
from occamnets.serve.routers import Cascade
from occamnets.sources.checkpoints import load_checkpoint
from occamnets.sources.hub import Loaded, check_single_label_files, holds_a_hub_model
from occamnets.sources.names import is_from_hub, load_named, names_a_folder
from occamnets.sources.saved import load_run
from occamnets.store.formats import holds_cascade
from occamnets.store.model import has_exits
from occamnets.store.run import Run

_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_REQUIRED_OPTIONS = {
    "size": "--size",
    "crop_share": "--crop (or --fit squash, if images were only resized)",
    "mean": "--mean",
    "std": "--std",
}
_CHECKED_PER_CLASS = 20
_LIST_THEM = "List the model's classes in the order of its logits, with --classes FILE"


@dataclass(frozen=True)
class Source:
    """A model's name or folder, and the options of `speed-up` that say how to open it."""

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

    def __post_init__(self) -> None:
        name, given = self.model, self.pretrained + (self.weights is not None)
        if names_a_folder(name):
            if any(getattr(self, each.name) != each.default for each in fields(self)[1:]):
                raise ValueError(
                    "A run has its own weights, classes and preprocessing. Drop the options that "
                    "state them, such as --pretrained, --weights, --classes and --size."
                )
            if holds_cascade(Path(name)):
                raise ValueError(f"{name} holds a cascade. Give the model that it was made from.")
        elif not given and Path(name).is_file():
            raise ValueError(
                f"{name} is a file, and MODEL is a name or a folder. Name the architecture that "
                f"was trained, as in `speed-up resnet50 PHOTOS --weights {name}`."
            )
        elif given > 1 or not (given or is_from_hub(name)):
            raise ValueError(
                f"{name} is no run's folder. If it is a model's name, give either --pretrained or "
                "--weights FILE."
            )

    @property
    def stated(self) -> dict[str, Any]:
        """The fields of a `Preprocessing` that the options give."""
        values = {name: getattr(self, name) for name in ("size", "mean", "std", "interpolation")}
        crop = self.crop or (1.0 if self.fit in ("pad", "squash") else None)
        values |= {"crop_share": crop, "fit": self.fit}
        return {name: value for name, value in values.items() if value is not None}


def open_model(
    source: Path | Source,
    device: str | None,
    photos: Photos | None = None,
    *,
    needs_exits: bool = False,
) -> Run:
    """Open a run, a cascade, a model's name, a hub id or a checkpoint, in eval mode on `device`.

    Args:
        photos: for a model that was trained elsewhere, their labels name its classes where its
            files do not, and check the order of those classes.
        needs_exits: refuse a folder that holds a cascade or a plain model.
    """
    if isinstance(source, Source):
        if not names_a_folder(source.model):
            return _open_named(source, device, photos or Photos("", [], None))
        source = Path(source.model)
    run = load_run(source)
    move(run.model, device)
    if needs_exits and holds_cascade(source):
        raise ValueError("This folder holds a cascade. Give the run that it was made from.")
    if needs_exits and not has_exits(source):
        raise ValueError("This run's model has no exits. Train one without --plain or lwbc.")
    return run


def move(model: nn.Module, device: str | None) -> None:
    """Move a model to `device`. By default, a cascade that uses ONNX Runtime stays on the CPU."""
    target, steps = parse_device(device), model.steps if isinstance(model, Cascade) else ()
    if target.type != "cpu" and (device or not any(BACKENDS[s.runtime].devices for s in steps)):
        model.to(target)


def _open_named(source: Source, device: str | None, photos: Photos) -> Run:
    """Open a model that was trained elsewhere, and name its classes."""
    loaded = _load(source, is_labelled=bool(photos.samples))
    model, preprocessing = loaded.model.eval(), _preprocessing(source, loaded.preprocessing)
    count = class_count(len(classifier_of(model.to(parse_device(device)))[1].weight))
    labels = sorted({sample.label for sample in photos.samples or ()})
    if source.classes is None:
        known = known_names(count, labels, loaded.classes, source.pretrained)
        classes = known or names_from_labels(count, labels)
    else:
        known, classes = None, read_class_names(source.classes, count)
    labels = list(spelled_as(classes, labels).values())
    if unknown := sorted(set(labels) - set(classes)):
        raise ValueError(
            f"The photos' labels ({abridged(unknown)}) are not among the model's {count:,} classes "
            f"({abridged(classes)}). Name its classes with --classes FILE, or pass --no-labels."
        )
    if source.only_these_classes and len(labels) < 2:
        raise ValueError("--only-these-classes needs labelled photos of two classes or more.")

    check_images_open(photos.paths, progress=True)
    if source.pretrained and photos.paths:  # a user's own weights keep what they were trained with
        preprocessing = replace(preprocessing.suited_to(photos.paths, source.fit), **source.stated)
    run = Run(model, classes, preprocessing, {"model": source.model, "seed": 0}, {}, 0)
    if photos.samples and not known:
        check_order(run, photos.samples)
    if source.only_these_classes and count > 2:
        keep_classes(model, [classes.index(label) for label in labels], preprocessing.size)
        return replace(run, classes=labels)
    return run


def _load(source: Source, is_labelled: bool) -> Loaded:
    """Load the published weights or a checkpoint, which must be a single-label classifier."""
    name, weights = source.model, source.weights
    if weights and weights.name in _HUB_WEIGHTS and holds_a_hub_model(weights.parent):
        name, weights = str(weights.parent.absolute()), None
    if weights is None:
        loaded = load_named(name, True, source.size)
    else:
        loaded = load_checkpoint(
            weights,
            name,
            source.size,
            as_published=source.as_published,
            needs_class_order=is_labelled and source.classes is None,
        )
    if not loaded.has_classifier:
        raise ValueError(
            f"{name} has no trained classifier, so there are no answers to keep. Give a model "
            "that was trained on your classes, as by `occamnets train --pretrained`."
        )
    if is_from_hub(name):
        check_single_label_files(name, len(classifier_of(loaded.model)[1].weight))
    _set_transform_input(loaded.model, source)
    return loaded


def _preprocessing(source: Source, own: Preprocessing | None) -> Preprocessing:
    """Apply the options to the model's `own` preprocessing, or else build one from them alone."""
    if own is not None:
        return replace(own, **source.stated)
    if missing := [flag for name, flag in _REQUIRED_OPTIONS.items() if name not in source.stated]:
        published = f" If it was just as for the published {source.model}, pass --as-published."
        raise ValueError(
            f"{source.weights or source.model} does not say how its images were prepared, and a "
            f"wrong guess would cost accuracy. State {', '.join(missing)}. For Resize(256), "
            "CenterCrop(224) and Normalize(0.5, 0.25), that is --size 224 --crop 0.875 --mean 0.5 "
            f"--std 0.25.{published if source.weights and not source.as_published else ''}"
        )
    return Preprocessing(**source.stated)


def _set_transform_input(model: Any, source: Source) -> None:
    """Set whether GoogLeNet or Inception rescales its input, which no state dict records."""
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


def read_class_names(file: Path, count: int) -> list[str]:
    """Read a text file that has one of the model's `count` classes on each line."""
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise ValueError(
            f"Cannot read {file} ({error.strerror}). --classes names a text file with a class on "
            "each line."
        ) from error
    names: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        check_length(line, f"{file}, line {number}")
        if (name := plain_spelling(clean_name(line))) and names.setdefault(name, number) != number:
            raise ValueError(
                f"{file} has {name!r} on lines {names[name]} and {number}. Give each class a name "
                "of its own."
            )
    if len(names) != count:
        raise ValueError(
            f"{file} must have a line for each of the model's {count:,} classes, and it has "
            f"{len(names):,}."
        )
    return list(names)


def known_names(
    count: int, labels: list[str], own: list[str] | None, published: bool
) -> list[str] | None:
    """Choose the model's `own` class names or ImageNet's ids, whichever the `labels` use."""
    subset = timm.data.infer_imagenet_subset({"num_classes": count})
    imagenet = list(timm.data.ImageNetInfo(subset).label_names()) if subset else None
    if own is not None:
        own = list(map(clean_name, own))
        repeats = Counter(own)  # ImageNet has the bird and the machine as 'crane'
        own = [name if repeats[name] == 1 else f"{name} ({i})" for i, name in enumerate(own)]
        if set(spelled_as(own, labels).values()) <= set(own):
            return own
    if imagenet and labels and set(labels) <= set(imagenet):
        return imagenet
    if _are_numbers_below(count, labels):
        return list(map(str, range(count))) if own or published else None
    return own or (imagenet if published else None)


def names_from_labels(count: int, labels: list[str]) -> list[str]:
    """Name the classes by the sorted labels if there are as many, and otherwise by number."""
    if len(labels) == count and labels != (natural := sorted(labels, key=natural_key)):
        start = next(i for i in range(count) if labels[i] != natural[i])
        raise ValueError(
            f"Training may have put the classes in ImageFolder's order ({abridged(labels[start:])})"
            f" or in timm's ({abridged(natural[start:])}), which part at class {start}. "
            f"{_LIST_THEM}."
        )
    is_whole = len(labels) == count and not _are_numbers_below(count, labels)
    return labels if is_whole else list(map(str, range(count)))


def _are_numbers_below(count: int, labels: list[str]) -> bool:
    return bool(labels) and set(map(plain_spelling, labels)) <= set(map(str, range(count)))


def check_order(run: Run, samples: Sequence[Sample]) -> None:
    """Refuse the class names if another order of them makes the model clearly more accurate."""
    by_label = defaultdict(list)
    for sample in samples:
        by_label[sample.label].append(sample)
    some = [s for each in by_label.values() for s in each[:: -(-len(each) // _CHECKED_PER_CLASS)]]
    batches = with_progress(labelled_batches(run, some, 32, 0), "Checking the class order")
    result = exit_answers(run.model, batches)
    pairs = list(zip(result.labels.tolist(), result.answers[:, 0].tolist(), strict=True))
    if result.accuracy > 0.5:  # then a class that PHOTOS lacks is only a look-alike
        present = {label for label, _ in pairs}
        pairs = [pair for pair in pairs if pair[1] in present]
    # An order that one half suggests is tried on the other, since some order always fits noise.
    gained = lost = 0
    for fitted, tried in ((pairs[::2], pairs[1::2]), (pairs[1::2], pairs[::2])):
        order = _best_order(fitted)
        for label, answer in tried:
            gained += order.get(answer, answer) == label != answer
            lost += order.get(answer, answer) != label == answer
    if gained - lost > 3 * (gained + lost) ** 0.5:  # a sign test
        order = _best_order(pairs)
        answer, label = next(
            ((a, x) for a, x in order.items() if a != x), next(iter(order.items()))
        )
        raise ValueError(
            f"The classes are not in the model's order. It is right on {result.accuracy:.0%} of "
            f"{len(some):,} photos, and in another order on "
            f"{result.accuracy + (gained - lost) / len(some):.0%}: photos of "
            f"{run.classes[label]!r} get logit {answer}, which is named {run.classes[answer]!r}. "
            f"{_LIST_THEM}."
        )


def _best_order(pairs: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Match each answer with a different label, taking the commonest (label, answer) first."""
    order: dict[int, int] = {}
    taken = set()
    for (label, answer), _ in Counter(sorted(pairs, key=lambda p: p[0] != p[1])).most_common():
        if answer not in order and label not in taken:
            order[answer] = label
            taken.add(label)
    return order


@torch.no_grad()
def keep_classes(model: Any, rows: list[int], size: int) -> None:
    """Cut the classifier down to these rows. A distilled model has two, and both are cut."""
    probe, shape = noise(model, (3, size, size)), classifier_of(model)[1].weight.shape
    expected = logits_of(model(probe))[:, rows]
    layers = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    for layer in (each for each in reversed(layers) if each.weight.shape == shape):
        for name, parameter in layer.named_parameters():
            setattr(layer, name, nn.Parameter(parameter[rows]))
        setattr(
            layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(rows)
        )
        if hasattr(model, "num_classes"):
            model.num_classes = len(rows)
        with suppress(RuntimeError):  # another head is still whole
            if agree(logits_of(model(probe)), expected):
                return
    raise ValueError(
        f"{model_name(model)} does not end in layers that can be cut down to some classes. Drop "
        "--only-these-classes."
    )
