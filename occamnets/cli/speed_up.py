from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.data.samples import DataSource, abridged
from occamnets.inference.search.promise import DEFAULT_CONFIDENCE
from occamnets.jobs.speed_up import Source, make_cascade
from occamnets.jobs.splits import Photos
from occamnets.runs.folder import CASCADE_PLOT
from occamnets.runs.run import Run
from occamnets.training.devices import default_workers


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
    labels: Annotated[
        bool, typer.Option(help="Without labels, every changed answer counts as lost.")
    ] = True,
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
    batch_size: Annotated[
        int, typer.Option(min=1, help="The batch size that you will serve.")
    ] = 32,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier cascade.")
    ] = False,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Make a trained classifier faster: each image gets only the size and precision it needs."""
    result = make_cascade(
        Source(model, pretrained, weights, size, classes, only_these_classes, fit),
        data,
        out,
        split=split,
        labels=labels,
        overwrite=overwrite,
        batch_size=batch_size,
        workers=workers,
        device=device,
        on_start=_say_start,
        max_accuracy_drop=max_accuracy_drop,
        min_agreement=min_agreement,
        max_group_drop=max_group_drop,
        confidence=confidence,
        sizes=_parse_sizes(sizes),
        precisions=common.comma_separated([precisions or ""]),
    )
    text = f"{result.report}\n\nWrote {out}, with a plot in {CASCADE_PLOT}."
    common.show(result.to_dict(), text, as_json)


def _say_start(run: Run, photos: Photos) -> None:
    if not run.data_fingerprint:  # it is no run of ours, which would know them
        common.note("Any photos that the model was trained on will flatter the result.")
    common.note(
        f"Using {len(photos.paths):,} {'labelled' if photos.samples else 'unlabelled'} photos "
        f"({photos.split}) at {run.preprocessing.size} px.\n"
        f"{len(run.classes):,} classes: {abridged(run.classes)}"
    )


def _parse_sizes(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(side) for side in text.split(",")]
    except ValueError:
        raise ValueError(f"--sizes takes sides in pixels such as 96,160, not {text!r}.") from None
