"""`occamnets speed-up`: choose the model, its class names and the photos, and save the cascade."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from occamnets._common.folders import claiming
from occamnets._common.modules import classifier_of
from occamnets.data.dataset import check_images_open
from occamnets.data.preprocessing import Fit
from occamnets.data.samples import DataSource, abridged, plain_spelling, spelled_as
from occamnets.inference.report import Report
from occamnets.inference.search.speed_up import speed_up
from occamnets.jobs import opening
from occamnets.jobs.splits import Photos, check_hides_no_images, photos_for_name, photos_for_run
from occamnets.runs.folder import check_free, holds_cascade
from occamnets.runs.run import Run
from occamnets.runs.writer import save_cascade
from occamnets.training.devices import parse_device
from occamnets.training.models import names_a_folder


class Source(NamedTuple):
    """MODEL, and the options that say how to open a model which `train` did not make."""

    model: str
    pretrained: bool = False
    weights: Path | None = None
    size: int | None = None
    classes: Path | None = None
    only_these_classes: bool = False
    fit: Fit | None = None


class SpedUp(NamedTuple):
    out: Path
    split: str
    report: Report

    def to_dict(self) -> dict[str, Any]:
        return {"out": str(self.out), "split": self.split, **self.report.to_dict()}


def make_cascade(
    source: Source,
    data: DataSource,
    out: Path,
    *,
    split: str | None,
    labels: bool,
    overwrite: bool,
    batch_size: int,
    workers: int,
    device: str | None,
    on_start: Callable[[Run, Photos], None],
    **targets: Any,
) -> SpedUp:
    """`targets` go to `occamnets.speed_up`."""
    check_free(out, "cascade", overwrite)
    run, photos = _open(source, data, split, labels, device)
    check_hides_no_images(out, data, photos.paths)
    with claiming(out):
        check_free(out, "cascade", overwrite)  # another may have finished meanwhile
        targets |= photos.group_targets(run)
        on_start(run, photos)
        batches = photos.batches(run, batch_size, workers)
        cascade = speed_up(run.model, batches, batch_size=batch_size, progress=True, **targets)
        save_cascade(cascade, run, out)
    return SpedUp(out, photos.split, cascade.report)


def _open(
    source: Source, data: DataSource, split: str | None, labels: bool, device: str | None
) -> tuple[Run, Photos]:
    if names_a_folder(source.model):
        if source != Source(source.model):
            raise ValueError(
                "A run has its own weights, size and classes. Drop --pretrained, --weights, "
                "--size, --fit, --classes and --only-these-classes."
            )
        if holds_cascade(Path(source.model)):
            raise ValueError(
                f"{source.model} holds a cascade. Give the model that it was made from."
            )
        run = opening.open_run(Path(source.model), device)
        return run, photos_for_run(run, Path(source.model), data, split, labels)
    if source.pretrained == (source.weights is not None):
        raise ValueError(
            f"{source.model} is no run's folder. If it is a model's name, give either "
            "--pretrained or --weights FILE."
        )
    photos = photos_for_name(data, split, labels, source.pretrained)
    run = named_run(source, photos)
    run.model.to(parse_device(device))
    return run, photos


def named_run(source: Source, photos: Photos) -> Run:
    """A model that `train` did not make, with what a run knows of its own."""
    model, preprocessing = opening.open_trained(source.model, source.weights, source.size)
    count = len(classifier_of(model)[1].weight)
    labels = sorted({sample.label for sample in photos.samples or ()})
    if source.classes is None:
        classes = _class_names(count, labels, published=source.weights is None)
    else:
        classes = opening.read_class_names(source.classes, count)
    labels = list(spelled_as(classes, labels).values())
    if unknown := sorted(set(labels) - set(classes)):
        raise ValueError(
            f"The photos' labels ({abridged(unknown)}) are not among the model's {count:,} classes "
            f"({abridged(classes)}). Name its classes with --classes FILE, or pass --no-labels."
        )
    if source.only_these_classes:
        if len(labels) < 2:
            raise ValueError("--only-these-classes needs labelled photos of two classes or more.")
        opening.keep_classes(model, [classes.index(label) for label in labels])
        classes = labels
    check_images_open(photos.paths, progress=True)
    preprocessing = preprocessing.suited_to(photos.paths, source.fit)
    return Run(
        model, classes, preprocessing, {"model": source.model, "seed": 0}, {}, data_fingerprint=0
    )


def _class_names(count: int, labels: list[str], published: bool) -> list[str]:
    """Those of the photos if they are as many, in the order that torchvision gives folders."""
    numbers, imagenet = list(map(str, range(count))), opening.imagenet_classes(count)
    if labels and set(map(plain_spelling, labels)) <= set(numbers):
        if len(labels) == count and list(map(plain_spelling, labels)) != numbers and not published:
            raise ValueError(
                "The labels are numbers, which training may have put in the order 0, 1, 2 or, as "
                "ImageFolder does, 0, 1, 10. List the model's classes with --classes FILE."
            )
        return numbers
    if imagenet and (published or (labels and set(labels) <= set(imagenet))):
        return imagenet
    return labels if len(labels) == count and not published else numbers
