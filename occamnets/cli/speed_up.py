from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.data.samples import abridged
from occamnets.inference.search.speed_up import speed_up as find_cascade
from occamnets.training import apply, speeding
from occamnets.training.devices import default_workers, parse_device
from occamnets.training.models import names_a_folder
from occamnets.training.run import CASCADE_PLOT, holds_cascade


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
        Path,
        typer.Argument(
            metavar="PHOTOS",
            help="A thousand or more like those that you will serve: a folder of images, class "
            "folders, or a CSV file with path and label columns.",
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
    confidence: Annotated[
        float | None,
        typer.Option(help="Such as 0.95: the chance that the target holds on images like these."),
    ] = None,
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
    sizes: Annotated[
        str | None,
        typer.Option(help="The smaller sides to try, as in 96,160.", show_default="four"),
    ] = None,
    precisions: Annotated[
        str | None,
        typer.Option(
            help="Those to try, of int8,float32,bfloat16,float16.",
            show_default="int8 and float32 on a CPU; 16 bits on a GPU",
        ),
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="The size that you will serve.")] = 32,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier cascade.")
    ] = False,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Make a trained classifier faster: each image gets only the size and precision it needs."""
    speeding.check_out(out, overwrite)
    sides = _parse_sizes(sizes)
    if names_a_folder(model):
        if pretrained or weights or size or classes or only_these_classes:
            raise ValueError(
                "A run has its own weights, size and classes. Drop --pretrained, --weights, "
                "--size, --classes and --only-these-classes."
            )
        if holds_cascade(Path(model)):
            raise ValueError(f"{model} holds a cascade. Give the model that it was made from.")
        source = common.open_run(Path(model), device)
        photos = speeding.photos_for_run(source, data, split, labels)
    else:
        if pretrained == (weights is not None):
            raise ValueError(
                f"{model} is no run's folder. If it is a model's name, give either --pretrained "
                "or --weights FILE."
            )
        photos = speeding.photos_for_name(data, split, labels, pretrained)
        source = speeding.named_run(model, weights, size, classes, photos, only_these_classes)
        source.model.to(parse_device(device))
    common.note(
        f"Using {len(photos.paths):,} {'labelled' if photos.samples else 'unlabelled'} photos "
        f"({photos.split}) at {source.preprocessing.size} px. Any that the model was trained on "
        f"will flatter the result.\n{len(source.classes):,} classes: {abridged(source.classes)}"
    )
    if photos.samples:
        batches = apply.labelled_batches(source, photos.samples, batch_size, workers)
    else:
        batches = apply.unlabelled_batches(source, photos.paths, batch_size, workers)
    cascade = find_cascade(
        source.model,
        batches,
        max_accuracy_drop=max_accuracy_drop,
        min_agreement=min_agreement,
        confidence=confidence,
        batch_size=batch_size,
        sizes=sides,
        precisions=common.comma_separated([precisions or ""]),
        progress=True,
    )
    speeding.save_cascade(cascade, source, out)
    common.show(
        {"out": str(out), "split": photos.split, **cascade.report.to_dict()},
        f"{cascade.report}\n\nWrote {out}, with a plot in {CASCADE_PLOT}.",
        as_json,
    )


def _parse_sizes(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(side) for side in text.split(",")]
    except ValueError:
        raise ValueError(f"--sizes takes sides in pixels such as 96,160, not {text!r}.") from None
