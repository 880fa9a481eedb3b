"""Each experiment's images. Small ones are held on the device, and photos are read from files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from held_batches import HeldBatches
from torch import Tensor
from torch.utils.data import DataLoader

from occamnets._common.devices import default_workers
from occamnets._common.inputs import Groups
from occamnets.data import BiasedDigits, biased_mnist
from occamnets.data.dataset import ImageFiles, labelled_images, read_splits
from occamnets.data.images import ANOMALIES, find_images
from occamnets.data.preprocessing import Preprocessing, shift_and_mirror
from occamnets.data.samples import class_names, count_cues, group_within_classes, in_majority
from occamnets.training.loop import LoadedBatches
from occamnets.training.options import TrainingRecipe
from paper.experiment import Experiment, Scale

_EVALUATION_BATCH = 100


@dataclass(frozen=True)
class Sources:
    """Where the data sets are. Those that are None are skipped."""

    mnist: Path | None = None
    archive: Path | None = None
    coco_on_places: Path | None = None
    bar: Path | None = None
    imagenet100: Path | None = None

    def has(self, data: str) -> bool:
        return bool((self.mnist or self.archive) if data == "biased_mnist" else getattr(self, data))


@dataclass(frozen=True)
class Task:
    classes: list[str]
    batches: LoadedBatches | HeldBatches
    evaluations: dict[str, dict[str, Any]]  # by split, the arguments of `evaluate`
    groups: Groups | None = None
    in_order: Iterable[Any] = ()  # where there are no groups, the training images for JTT to rank


class _Held(NamedTuple):
    images: Tensor  # uint8
    labels: Tensor
    cues: list[tuple[Any, ...]]  # what decides each image's group
    majority: dict[str, Any]


def load_task(
    experiment: Experiment, scale: Scale, sources: Sources, seed: int, accelerator: Accelerator
) -> Task:
    recipe, p_bias = scale.recipes[experiment.data], experiment.p_bias or scale.p_bias
    if experiment.data in ("bar", "imagenet100"):
        return _photo_task(getattr(sources, experiment.data), recipe, seed, accelerator)
    if experiment.data == "coco_on_places":
        classes, splits = _read(sources.coco_on_places, recipe.size)
    elif sources.archive:
        classes, splits = _read(sources.archive / f"full_{p_bias:g}", recipe.size)
    else:
        classes, splits = _generate(sources.mnist, p_bias, recipe.size, scale.generated_images)
    task = _held_task(classes, splits, experiment.share, recipe, accelerator.device)
    if experiment.data == "coco_on_places":
        paths = find_images([sources.coco_on_places / ANOMALIES])
        task.evaluations["idtest"]["anomalies"] = _loader(ImageFiles(paths, _whole(recipe.size)))
    return task


@lru_cache(maxsize=1)
def _generate(
    mnist: Path, p_bias: float, size: int, count: int | None
) -> tuple[list[str], dict[str, _Held]]:
    """The same images for every seed, as with a published set."""
    splits = {}
    for name, bias in (("train", p_bias), ("val", None), ("test", None)):
        digits = biased_mnist(mnist, name, p_bias=bias, size=size, count=count)
        cues = list(zip(*(values.tolist() for values in digits.factors.values()), strict=True))
        splits[name] = _Held(digits.images, digits.labels, cues, digits.majority)
    return list("0123456789"), splits


@lru_cache(maxsize=1)
def _read(folder: Path, size: int) -> tuple[list[str], dict[str, _Held]]:
    listed = read_splits(folder)
    classes, splits = class_names(listed), {}
    for name, samples in listed.items():
        loader = _loader(labelled_images(samples, classes, _whole(size)))
        images, labels = zip(*(((255 * x).round().byte(), y) for x, y in loader), strict=True)
        cues = [tuple(sample.cues.values()) for sample in samples]
        majority = in_majority(samples, count_cues(listed["train"]))
        splits[name] = _Held(torch.cat(images), torch.cat(labels), cues, majority)
    return classes, splits


def _held_task(
    classes: list[str],
    splits: dict[str, _Held],
    share: float,
    recipe: TrainingRecipe,
    device: torch.device,
) -> Task:
    used = round(share * len(splits["train"].labels))
    images, labels, cues = (column[:used] for column in splits["train"][:3])
    augment = shift_and_mirror if recipe.augmentation == "shift" else None
    return Task(
        classes,
        HeldBatches(images, labels, recipe.batch_size, device, augment),
        {
            name: {"batches": in_order(held), "majority": held.majority}
            for name, held in splits.items()
            if name != "train"
        },
        group_within_classes(labels.tolist(), cues),
    )


def in_order(held: _Held | BiasedDigits) -> Iterable[Sequence[Tensor]]:
    images, labels = held.images.split(_EVALUATION_BATCH), held.labels.split(_EVALUATION_BATCH)
    return ((x / 255, y) for x, y in zip(images, labels, strict=True))


def _photo_task(folder: Path, recipe: TrainingRecipe, seed: int, accelerator: Accelerator) -> Task:
    splits = read_splits(folder)
    classes, preprocessing = class_names(splits), Preprocessing(recipe.size)
    augmented = partial(preprocessing.augmented, kind=recipe.augmentation)
    training = labelled_images(splits["train"], classes, augmented)
    loaders = {n: _loader(labelled_images(s, classes, preprocessing)) for n, s in splits.items()}
    return Task(
        classes,
        LoadedBatches(training, recipe.batch_size, seed, accelerator, default_workers()),
        {name: {"batches": loader} for name, loader in loaders.items() if name != "train"},
        in_order=loaders["train"],
    )


def _whole(size: int) -> Preprocessing:
    return Preprocessing(size, mean=(0, 0, 0), std=(1, 1, 1), crop_share=1.0)


def _loader(dataset: Any) -> DataLoader:
    return DataLoader(dataset, _EVALUATION_BATCH, num_workers=default_workers())
