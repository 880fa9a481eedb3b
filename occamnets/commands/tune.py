"""`occamnets speed-up` and `calibrate`: the commands that choose thresholds on photos."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, cast

import typer

from occamnets._common.devices import default_workers
from occamnets._common.display import note
from occamnets._common.files import check_writable, claiming
from occamnets.commands import common
from occamnets.data.images import find_images
from occamnets.data.samples import DataSource
from occamnets.data.spelling import abridged
from occamnets.evaluation.photos import (
    Photos,
    every_photo,
    from_other_sources,
    photos_for_name,
    photos_for_run,
    unlabelled_batches,
    with_sources,
)
from occamnets.model.net import OccamNet
from occamnets.risk.control import DEFAULT_CONFIDENCE
from occamnets.sources.opening import open_model
from occamnets.sources.saved import save_cascade, save_model
from occamnets.store.formats import CASCADE_PLOT, CURVE_FILE, check_free, holds_cascade
from occamnets.store.run import Run, check_hides_no_images
from occamnets.tune.calibrate import calibrate as calibrate_model
from occamnets.tune.speed_up import speed_up as speed_up_model

MaxGroupDrop = Annotated[
    float | None,
    typer.Option(
        help="The most accuracy that any class may lose or, with a group column, any class within "
        "any group. It is also the default for --max-accuracy-drop."
    ),
]
SourceColumn = Annotated[
    str | None,
    common.table_option(
        "The table's column of sources, such as videos or patients. The images of one source "
        "count once, as near copies always do.",
        "none",
    ),
]
Confidence = Annotated[
    float, typer.Option(help="The probability that the targets hold on new images like these.")
]
ServedBatchSize = Annotated[int, typer.Option(min=1, help="The batch size that you will serve.")]
Labels = Annotated[
    bool, typer.Option(help="Use the labels. Without them, each changed answer counts as an error.")
]


def speed_up(
    source: common.Model,
    data: Annotated[
        DataSource,
        typer.Argument(
            metavar="PHOTOS",
            help="The calibration set: a thousand or more photos like those that you will serve, "
            "which the model was not trained on. It is a folder of images, class folders, or a CSV "
            "file with path and label columns.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to save the cascade.")],
    max_accuracy_drop: Annotated[
        float | None,
        typer.Option(
            help="The most accuracy that may be lost. 0.01 is one point.",
            show_default="0.01, unless --min-agreement is given",
        ),
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(help="The share of the model's answers that must not change, such as 0.99."),
    ] = None,
    max_group_drop: MaxGroupDrop = None,
    source_column: SourceColumn = None,
    confidence: Confidence = DEFAULT_CONFIDENCE,
    labels: Labels = True,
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
    sizes: Annotated[
        str | None,
        typer.Option(help="The smaller image sizes to try, such as 96,160.", show_default="four"),
    ] = None,
    precisions: Annotated[
        str | None,
        typer.Option(
            help="The precisions to try, from int8,float32,bfloat16,float16.",
            show_default="int8 and float32 on a CPU; 16 bits on a GPU",
        ),
    ] = None,
    runtimes: Annotated[
        str | None,
        typer.Option(
            help="The runtimes to try, from onnxruntime,openvino,torch.",
            show_default="onnxruntime on a CPU; torch on a GPU",
        ),
    ] = None,
    teach_minutes: Annotated[
        float,
        typer.Option(
            min=0,
            help="The most minutes to spend on knowledge distillation, which trains a student for "
            "small images.",
        ),
    ] = 0.0,
    teach_on: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Other photos for distillation, such as the training photos. They need no labels.",
            show_default="30% of PHOTOS",
        ),
    ] = None,
    batch_size: ServedBatchSize = 32,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier cascade.")
    ] = False,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
) -> common.Result:
    """Make a trained classifier faster, with a cascade of low-resolution and quantised variants."""
    sides = common.parse_numbers(sizes, int, "--sizes", "96,160")
    check_free(out, "cascade", overwrite)
    source = replace(source, only_these_classes=only_these_classes)
    data, sources_of = with_sources(data, source_column, split)
    if folder := source.folder:
        if holds_cascade(folder):
            raise ValueError(f"{folder} holds a cascade. Give the model that it was made from.")
        run = open_model(source, device, partial(every_photo, data, split, labels))
        run, photos = photos_for_run(run, folder, data, split, labels)
    else:
        photos = photos_for_name(data, split, labels, source.pretrained)
        run = open_model(source, device, lambda: photos)
    sources = sources_of(photos.paths)
    check_hides_no_images(out, data, photos.paths)
    teaching_batches = None
    if teach_on is not None:
        paths = find_images([teach_on], data.skip_bad_files)
        check_hides_no_images(out, DataSource(teach_on), paths)
        paths = from_other_sources(paths, sources_of(paths), sources)
        teaching_batches = unlabelled_batches(run, paths, batch_size, workers)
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
            sources=sources,
            classes=run.classes,
            batch_size=batch_size,
            sizes=sides,
            precisions=common.comma_separated([precisions or ""]),
            runtimes=common.comma_separated([runtimes or ""]),
            teach_minutes=teach_minutes,
            teach_on=teaching_batches,
            progress=True,
        )
        save_cascade(cascade, run, out)
    result = {"out": str(out), "split": photos.split, **cascade.report.to_dict()}
    return result, f"{cascade.report}\n\nWrote {out}, with a plot in {CASCADE_PLOT}."


def calibrate(
    source: common.Model,
    data: common.Data,
    max_accuracy_drop: Annotated[
        float | None,
        typer.Option(
            help="Take the fastest thresholds that lose at most this much of the last exit's "
            "accuracy; 0.01 is one point.",
            show_default="0.01, unless --speedup is given",
        ),
    ] = None,
    speedup: Annotated[
        float | None,
        typer.Option(
            help="Take the most accurate thresholds that are this many times as fast as the "
            "plain model."
        ),
    ] = None,
    max_group_drop: MaxGroupDrop = None,
    source_column: SourceColumn = None,
    confidence: Confidence = DEFAULT_CONFIDENCE,
    shallowest: Annotated[
        bool,
        typer.Option("--shallowest", help="Minimise the mean exit depth instead of the time."),
    ] = False,
    labels: Labels = True,
    split: Annotated[
        common.SplitName | None,
        typer.Option(help="Which images to use.", show_default="val, else all"),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help="Also draw the accuracy-speed curve to this file."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="A new folder to save it in.", show_default="MODEL"),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Save nothing.")] = False,
    batch_size: ServedBatchSize = 64,
    compile: common.Compile = False,
    dtype: common.Dtype = None,
    cuda_graphs: common.CudaGraphs = False,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
) -> common.Result:
    """Set an OccamNet's exit thresholds on a calibration set, for a target in accuracy or speed."""
    if plot is not None:
        common.check_picture(plot, "--plot")
        check_writable(plot.parent)
    data, sources_of = with_sources(data, source_column, split)
    folder = Path(source.model) if dry_run else common.out_or_inside(out, source)
    if out is not None and out != source.folder:
        check_free(out, "trained model", overwrite=False)
    with nullcontext() if dry_run else claiming(folder):
        run = open_model(
            source, device, partial(every_photo, data, split, labels), needs_exits=True
        )
        if not dry_run:
            check_writable(folder, sum(each.nbytes for each in run.model.state_dict().values()))
        run, photos = photos_for_run(run, Path(source.model), data, split, labels)
        check_hides_no_images(folder, data, photos.paths)
        if photos.samples is None:
            note("There are no labels, so the last exit's answers are used as labels.")
        point = calibrate_model(
            cast(OccamNet, run.model),
            photos.batches(run, batch_size, workers),
            max_accuracy_drop=max_accuracy_drop,
            speedup=speedup,
            max_group_drop=max_group_drop,
            confidence=confidence,
            shallowest=shallowest,
            groups=photos.groups,
            sources=sources_of(photos.paths),
            classes=run.classes,
            batch_size=batch_size,
            compile=compile,
            dtype=common.parse_dtype(dtype),
            cuda_graphs=cuda_graphs,
            progress=True,
        )
        lines = [f"Split: {photos.split}", str(point), ""]
        if plot is not None:
            point.plot(plot)
            lines.append(f"Curve: {plot}")
        if not dry_run:
            save_model(run.model, folder, run.classes, run.preprocessing, point, run.hashes)
            lines.append(f"Curve: {folder / CURVE_FILE}")
    lines.append(f"{folder} {'is unchanged' if dry_run else 'now has these thresholds'}.")
    return {"split": photos.split, **point.to_dict()}, "\n".join(lines)


def _say_start(run: Run, photos: Photos) -> None:
    if not (run.data_fingerprint or run.hashes.train):  # its training images are not known
        note("If the model was trained on any of these photos, the result will be too optimistic.")
    note(
        f"Using {len(photos.paths):,} {'labelled' if photos.samples else 'unlabelled'} photos "
        f"({photos.split}) at {run.preprocessing}.\n"
        f"{len(run.classes):,} classes: {abridged(run.classes)}"
    )
