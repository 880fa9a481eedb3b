"""`occamnets calibrate`: choose a run's thresholds on image files, and save them."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, cast

import typer

from occamnets._common.devices import default_workers
from occamnets._common.display import note
from occamnets._common.files import check_writable, claiming
from occamnets.commands import common
from occamnets.evaluation.photos import photos_for_run, with_sources
from occamnets.model.net import OccamNet
from occamnets.risk.control import DEFAULT_CONFIDENCE
from occamnets.sources.opening import open_model
from occamnets.sources.saved import save_calibration
from occamnets.store.formats import CURVE_FILE, WEIGHTS_FILE
from occamnets.tune.calibrate import calibrate as calibrate_model


@common.reads_data
def calibrate(
    run_folder: common.RunFolder,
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
    max_group_drop: common.MaxGroupDrop = None,
    source_column: common.SourceColumn = None,
    confidence: common.Confidence = DEFAULT_CONFIDENCE,
    shallowest: Annotated[
        bool,
        typer.Option("--shallowest", help="Within the drop, take the least depth, not least time."),
    ] = False,
    labels: common.Labels = True,
    split: Annotated[
        common.SplitName | None,
        typer.Option(help="Which images to use.", show_default="val, else all"),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help="Draw the curve here, as well as in RUN."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Leave RUN as it is.")] = False,
    batch_size: common.ServedBatchSize = 64,
    compile: common.Compile = False,
    dtype: common.Dtype = None,
    cuda_graphs: common.CudaGraphs = False,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Set a run's thresholds from validation images and the stage times on this device."""
    if plot is not None:
        common.check_picture(plot, "--plot")
        check_writable(plot.parent)
    data, sources_of = with_sources(data, source_column, split)
    with nullcontext() if dry_run else claiming(run_folder):
        run = open_model(run_folder, device, needs_exits=True)
        if not dry_run:
            check_writable(run_folder, (run_folder / WEIGHTS_FILE).stat().st_size)
        photos = photos_for_run(run, run_folder, data, split, labels)
        if photos.samples is None:
            note("There are no labels, so the last exit's answers stand in for them.")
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
            save_calibration(run, point, run_folder)
            lines.append(f"Curve: {run_folder / CURVE_FILE}")
    lines.append(f"{run_folder} {'is unchanged' if dry_run else 'now has these thresholds'}.")
    common.show({"split": photos.split, **point.to_dict()}, "\n".join(lines), as_json)
