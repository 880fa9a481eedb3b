"""`occamnets speed-up`: choose the model, its class names and the photos, and save the cascade."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from occamnets._common.modules import classifier_of
from occamnets.data.dataset import has_own_layout, read_splits
from occamnets.data.folders import has_labels, split_folders
from occamnets.data.images import find_images
from occamnets.data.samples import UNSPLIT, Sample, abridged
from occamnets.inference.cascade import Cascade
from occamnets.inference.cascade_files import CASCADE_FILE
from occamnets.training import serving, trained
from occamnets.training.run import CASCADE_PLOT, Run, warn_of_stale_files
from occamnets.training.run_writer import check_writable, holds_run


class Photos(NamedTuple):
    split: str
    paths: list[Path]
    samples: list[Sample] | None  # None without labels


def check_out(out: Path, overwrite: bool) -> None:
    if (out / CASCADE_FILE).exists() and not overwrite:
        raise FileExistsError(
            f"{out} already holds a cascade. Choose another --out, or replace it with --overwrite."
        )
    if holds_run(out):
        raise FileExistsError(f"{out} holds a trained model. Choose another --out.")
    check_writable(out)


def photos_for_run(run: Run, data: Path, split: str | None, labels: bool) -> Photos:
    """Those that `calibrate` would take."""
    if labels and not _is_unlabelled(data):
        split, samples = serving.calibration_split(run, data, split)
        return Photos(split, [sample.path for sample in samples], samples)
    return Photos(*serving.unlabelled_split(run, data, split), None)


def photos_for_name(data: Path, split: str | None, labels: bool, pretrained: bool) -> Photos:
    """By default never the test split, nor a train split that the weights may have learned."""
    found: dict[str, list[Path]] | dict[str, list[Sample]]
    labels = labels and not _is_unlabelled(data)
    if labels or not _is_folders(data):
        found = read_splits(data, with_test=split not in (None, "train", "val"))
    else:
        found = {name: [folder] for name, folder in split_folders(data).items()}
    if split is None:
        usable = [name for name in (UNSPLIT, "train", "val") if name in found]
        names = usable if pretrained else usable[-1:]
    else:
        names = [name for name in found if split in (name, UNSPLIT)]
    if not names:
        raise ValueError(
            f"{data} has no {split or 'train or val'} split. Choose with --split from: "
            f"{', '.join(found)}."
        )
    items = [item for name in names for item in found[name]]
    samples = [item for item in items if isinstance(item, Sample)]
    paths = [s.path for s in samples] or find_images([i for i in items if isinstance(i, Path)])
    return Photos(" and ".join(names), paths, samples if labels else None)


def _is_folders(data: Path) -> bool:
    return data.is_dir() and not has_own_layout(data)


def _is_unlabelled(data: Path) -> bool:
    return _is_folders(data) and not has_labels(data)


def named_run(
    name: str,
    weights: Path | None,
    size: int | None,
    classes_file: Path | None,
    photos: Photos,
    only_these_classes: bool,
) -> Run:
    """A model that `train` did not make, with what a run knows of its own."""
    model, preprocessing = trained.open_trained(name, weights, size)
    count = len(classifier_of(model)[1].weight)
    labels = sorted({sample.label for sample in photos.samples or ()})
    if classes_file is None:
        classes = _class_names(count, labels, published=weights is None)
    else:
        classes = trained.read_class_names(classes_file, count)
    if unknown := sorted(set(labels) - set(classes)):
        raise ValueError(
            f"The photos' labels ({abridged(unknown)}) are not among the model's {count:,} classes "
            f"({abridged(classes)}). Name its classes with --classes FILE, or pass --no-labels."
        )
    if only_these_classes:
        if len(labels) < 2:
            raise ValueError("--only-these-classes needs labelled photos of two classes or more.")
        trained.keep_classes(model, [classes.index(label) for label in labels])
        classes = labels
    return Run(model, classes, preprocessing, {"model": name, "seed": 0}, {}, data_fingerprint=0)


def _class_names(count: int, labels: list[str], published: bool) -> list[str]:
    """Those of the photos if they are as many, in the order that torchvision gives folders."""
    numbers, imagenet = list(map(str, range(count))), trained.imagenet_classes(count)
    if labels and set(labels) <= set(numbers):
        if len(labels) == count and labels != numbers and not published:
            raise ValueError(
                "The labels are numbers, which training may have put in the order 0, 1, 2 or, as "
                "ImageFolder does, 0, 1, 10. List the model's classes with --classes FILE."
            )
        return numbers
    if imagenet and (published or (labels and set(labels) <= set(imagenet))):
        return imagenet
    return labels if len(labels) == count and not published else numbers


def save_cascade(cascade: Cascade, source: Run, out: Path) -> None:
    cascade.metadata = {
        "classes": source.classes,
        "preprocessing": asdict(source.preprocessing),
        # With these, the images that training held out can still be told.
        "options": {name: source.options[name] for name in ("model", "seed")},
        "data_fingerprint": source.data_fingerprint,
    }
    cascade.save(out)
    cascade.report.plot(out / CASCADE_PLOT)
    warn_of_stale_files(out)
