"""`occamnets speed-up`: choose the model, its class names and the photos, and save the cascade."""

from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from occamnets._common.folders import claiming
from occamnets._common.modules import classifier_of
from occamnets.commands import common, opening
from occamnets.commands.splits import Photos, check_hides_no_images, photos_for_name, photos_for_run
from occamnets.data.dataset import check_images_open
from occamnets.data.preprocessing import Fit
from occamnets.data.samples import DataSource, abridged, plain_spelling, spelled_as
from occamnets.store.formats import CASCADE_PLOT, check_free, holds_cascade
from occamnets.store.run import Run
from occamnets.store.writer import save_cascade
from occamnets.training.devices import default_workers, parse_device
from occamnets.training.models import names_a_folder
from occamnets.tune.promise import DEFAULT_CONFIDENCE
from occamnets.tune.speed_up import speed_up as speed_up_model


class Source(NamedTuple):
    """MODEL, and the options that say how to open a model which `train` did not make."""

    model: str
    pretrained: bool = False
    weights: Path | None = None
    size: int | None = None
    classes: Path | None = None
    only_these_classes: bool = False
    fit: Fit | None = None


@common.reads_data
def speed_up(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A run's folder. Or a timm model or torchvision/NAME, with --pretrained or "
            "--weights.",
        ),
    ],
    data: Annotated[
        DataSource,
        typer.Argument(
            metavar="PHOTOS",
            help="A thousand or more like those that you will serve, and that the model has not "
            "seen: a folder of images, class folders, or a CSV file with path and label columns.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to save the cascade.")],
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Take the model's published weights.")
    ] = False,
    weights: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Your weights: safetensors, or a state dict as torch, timm or Lightning save it.",
        ),
    ] = None,
    max_accuracy_drop: Annotated[
        float | None,
        typer.Option(
            help="The accuracy that may be lost; 0.01 is one point.",
            show_default="0.01, unless --min-agreement is given",
        ),
    ] = None,
    min_agreement: Annotated[
        float | None, typer.Option(help="Such as 0.99: the share of answers that must not change.")
    ] = None,
    max_group_drop: common.MaxGroupDrop = None,
    confidence: common.Confidence = DEFAULT_CONFIDENCE,
    labels: common.Labels = True,
    classes: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.txt",
            help="The model's class names, one to a line, in the order of its logits.",
            show_default="ImageNet's ids, or the photos' labels in sorted order",
        ),
    ] = None,
    only_these_classes: Annotated[
        bool,
        typer.Option("--only-these-classes", help="Drop the classes that PHOTOS does not have."),
    ] = False,
    split: Annotated[
        common.SplitName | None,
        typer.Option(
            metavar="NAME",
            help="The photos to use: train, val, test or all.",
            show_default="val; with --pretrained, train and val",
        ),
    ] = None,
    size: common.Size = None,
    fit: common.Fit = None,
    sizes: Annotated[
        str | None,
        typer.Option(help="The smaller sides to try, as in 96,160.", show_default="four"),
    ] = None,
    precisions: Annotated[
        str | None,
        typer.Option(
            help="The number formats to try, of int8,float32,bfloat16,float16.",
            show_default="int8 and float32 on a CPU; 16 bits on a GPU",
        ),
    ] = None,
    batch_size: common.ServedBatchSize = 32,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier cascade.")
    ] = False,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Make a trained classifier faster: each image gets only the size and precision it needs."""
    sides = common.parse_numbers(sizes, int, "--sizes", "96,160")
    check_free(out, "cascade", overwrite)
    source = Source(model, pretrained, weights, size, classes, only_these_classes, fit)
    run, photos = _open(source, data, split, labels, device)
    check_hides_no_images(out, data, photos.paths)
    with claiming(out):
        check_free(out, "cascade", overwrite)  # another may have finished meanwhile
        _say_start(run, photos)
        cascade = speed_up_model(
            run.model,
            photos.batches(run, batch_size, workers),
            max_accuracy_drop=max_accuracy_drop,
            min_agreement=min_agreement,
            max_group_drop=max_group_drop,
            confidence=confidence,
            groups=photos.groups,
            classes=run.classes,
            batch_size=batch_size,
            sizes=sides,
            precisions=common.comma_separated([precisions or ""]),
            progress=True,
        )
        save_cascade(cascade, run, out)
    result = {"out": str(out), "split": photos.split, **cascade.report.to_dict()}
    common.show(result, f"{cascade.report}\n\nWrote {out}, with a plot in {CASCADE_PLOT}.", as_json)


def _say_start(run: Run, photos: Photos) -> None:
    if not run.data_fingerprint:  # it is no run of ours, which would know them
        common.note("Any photos that the model was trained on will flatter the result.")
    common.note(
        f"Using {len(photos.paths):,} {'labelled' if photos.samples else 'unlabelled'} photos "
        f"({photos.split}) at {run.preprocessing.size} px.\n"
        f"{len(run.classes):,} classes: {abridged(run.classes)}"
    )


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
