"""Open a trained model as a `Run`: the model, with its class names and its preprocessing.

They come from its own files or from the user's options, and nothing is guessed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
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
from occamnets.model.net import OccamNet
from occamnets.serve.routers import Cascade
from occamnets.sources.checkpoints import load_checkpoint
from occamnets.sources.hub import check_single_label_files, holds_a_hub_model
from occamnets.sources.names import is_from_hub, load_named, names_a_folder
from occamnets.sources.saved import load_run, read_saved
from occamnets.store.formats import kind_of
from occamnets.store.model import count_classes
from occamnets.store.run import Run, parse_description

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
    """A model's folder, checkpoint or name, and the options that say how to open it."""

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
    exits: list[str] | None = None

    def __str__(self) -> str:
        return str(self.weights or self.model)

    @property
    def has_weights(self) -> bool:
        """Whether it names a file of weights, or the published ones."""
        return self.pretrained or self.weights is not None or Path(self.model).is_file()

    @property
    def folder(self) -> Path | None:
        """The folder that it names, if that may be one of ours."""
        is_ours = not self.has_weights and kind_of(Path(self.model))
        return Path(self.model) if is_ours or names_a_folder(self.model) else None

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
    photos: Callable[[], Photos] | None = None,
    *,
    needs_exits: bool = False,
    needs_names: bool = False,
    reads_photos: bool = True,
) -> Run:
    """Open a saved folder, a checkpoint, a model's name or a hub id, in eval mode on `device`.

    Args:
        photos: finds photos, whose labels name the classes where the model's files do not, and
            check the order of those classes.
        needs_exits: refuse a cascade or a plain model.
        needs_names: ask for the classes' names where nothing gives them, and do not number them.
        reads_photos: if False, the classes and the preprocessing are None where nothing gives
            them. The model then knows the size of its images.
    """
    find_photos = cache(photos or (lambda: Photos("", [], None)))
    if isinstance(source, Path):
        run = load_run(source)
    else:
        run = _read_folder(source) if source.folder else _read_named(source, find_photos())
    move(run.model, device)
    if needs_exits and isinstance(run.model, Cascade):
        raise ValueError(f"{source} holds a cascade. Give the model that it was made from.")
    if needs_exits and not isinstance(run.model, OccamNet):
        raise ValueError(
            f"{source} has no exits. Train a wrapped model, or a run without --plain or lwbc."
        )
    if isinstance(source, Path):
        return run
    knows_size = source.folder or isinstance(run.model, OccamNet)
    if reads_photos or not knows_size or source.stated or source.as_published:
        run = replace(run, preprocessing=_preprocessing(source, run))
    if source.classes is None and (not reads_photos or (source.folder and run.classes)):
        return run
    return _with_classes(run, source, find_photos(), needs_names)


def move(model: nn.Module, device: str | None) -> None:
    """Move a model to `device`. By default, a cascade that uses ONNX Runtime stays on the CPU."""
    target, steps = parse_device(device), model.steps if isinstance(model, Cascade) else ()
    if target.type != "cpu" and (device or not any(BACKENDS[s.runtime].devices for s in steps)):
        model.to(target)


def _read_folder(source: Source) -> Run:
    if source.has_weights or source.only_these_classes or source.exits or source.transform_input:
        raise ValueError(
            f"{source.model} has its own weights and layers. Drop the options that choose them, "
            "such as --pretrained, --weights, --exits and --only-these-classes."
        )
    return read_saved(Path(source.model))


def _read_named(source: Source, photos: Photos) -> Run:
    """Load the published weights or a checkpoint, which must be a single-label classifier."""
    name, weights = source.model, source.weights
    given = source.pretrained + (weights is not None) + (is_file := Path(name).is_file())
    if given > 1 or not (given or is_from_hub(name)):
        raise ValueError(
            f"{name} is not a saved folder or a checkpoint. If it is a model's name, give either "
            "--pretrained or --weights FILE."
        )
    weights = Path(name) if is_file else weights
    if weights and weights.name in _HUB_WEIGHTS and holds_a_hub_model(weights.parent):
        name, weights = str(weights.parent.absolute()), None
    if weights is None:
        loaded = load_named(name, True, source.size)
        _set_transform_input(loaded.model, source)
    else:
        loaded = load_checkpoint(
            weights,
            None if is_file else name,
            source.size,
            source.exits,
            partial(_set_transform_input, source=source),
            as_published=source.as_published,
            needs_class_order=source.classes is None and bool(photos.samples),
        )
    if not loaded.has_classifier:
        raise ValueError(
            f"{name} has no trained classifier. Give a model that was trained on your classes, as "
            "by `occamnets train --pretrained`."
        )
    model, own = loaded.model.eval(), loaded.preprocessing
    if is_from_hub(name):
        layer = (
            model.exits[0].classifier if isinstance(model, OccamNet) else classifier_of(model)[1]
        )
        check_single_label_files(name, len(layer.weight))
    if own and source.pretrained and photos.paths:  # a user's own weights keep what they had
        check_images_open(photos.paths, progress=True)
        own = own.suited_to(photos.paths, source.fit)
    description = parse_description({"options": {"model": source.model, "seed": 0}})
    description.update(classes=loaded.classes, preprocessing=own)
    return Run(model, **description)


def _with_classes(run: Run, source: Source, photos: Photos, needs_names: bool) -> Run:
    """Name the model's classes, and check them against the photos' labels."""
    model, labels = run.model, sorted({sample.label for sample in photos.samples or ()})
    count = class_count(count_classes(model, run.image_shape))
    if source.classes is not None:
        known, classes = None, read_class_names(source.classes, count)
    elif known := known_names(count, labels, run.classes, source.pretrained):
        classes = known
    elif needs_names:
        raise ValueError(f"{source} does not name its classes. {_LIST_THEM}, one to a line.")
    else:
        classes = names_from_labels(count, labels)
    labels = list(spelled_as(classes, labels).values())
    if unknown := sorted(set(labels) - set(classes)):
        raise ValueError(
            f"The photos' labels ({abridged(unknown)}) are not among the model's {count:,} classes "
            f"({abridged(classes)}). Name its classes with --classes FILE."
        )
    if source.only_these_classes and len(labels) < 2:
        raise ValueError("--only-these-classes needs labelled photos of two classes or more.")
    run = replace(run, classes=classes)
    if photos.samples and not known:
        check_order(run, photos.samples)
    if source.only_these_classes and count > 2:
        keep_classes(model, [classes.index(label) for label in labels], run.preprocessing.size)
        return replace(run, classes=labels)
    return run


def _preprocessing(source: Source, run: Run) -> Preprocessing:
    """Apply the options to the model's own preprocessing, or else build one from them alone."""
    stated, own, shape = source.stated, run.preprocessing, getattr(run.model, "served_shape", None)
    if shape and shape[1] == shape[2] and (source.as_published or not own):
        stated = {"size": shape[1]} | stated  # at which it was trained
    config = getattr(run.model, "pretrained_cfg", None) if source.folder else None
    if own := Preprocessing.of(config) if config and source.as_published else own:
        return replace(own, **stated)
    if missing := [flag for name, flag in _REQUIRED_OPTIONS.items() if name not in stated]:
        published = " If it was just as for the published weights, pass --as-published."
        is_possible = (source.weights or config) and not source.as_published
        raise ValueError(
            f"{source} does not say how its images were prepared, and a wrong guess would cost "
            f"accuracy. State {', '.join(missing)}. For Resize(256), CenterCrop(224) and "
            "Normalize(0.5, 0.25), that is --size 224 --crop 0.875 --mean 0.5 --std 0.25."
            f"{published if is_possible else ''}"
        )
    return Preprocessing(**stated)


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
    if own is not None and set(spelled_as(own, labels).values()) <= set(own):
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
            "Training may have put the classes in ImageFolder's order "
            f"({abridged(labels[start:])}) or in timm's ({abridged(natural[start:])}), which "
            f"differ from class {start} on. {_LIST_THEM}."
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
    layers = [] if isinstance(model, OccamNet) else layers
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
