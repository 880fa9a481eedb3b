from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.inference.search.promise import DEFAULT_CONFIDENCE
from occamnets.jobs.calibrate import calibrate_run
from occamnets.jobs.splits import Photos
from occamnets.training.devices import default_workers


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
    confidence: common.Confidence = DEFAULT_CONFIDENCE,
    shallowest: Annotated[
        bool,
        typer.Option("--shallowest", help="Within the drop, take the least depth, not least time."),
    ] = False,
    labels: Annotated[
        bool, typer.Option(help="Without labels, the last exit's answers stand in for them.")
    ] = True,
    split: Annotated[
        common.SplitName | None,
        typer.Option(help="Which images to use.", show_default="val, else all"),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help="Draw the curve here, as well as in RUN."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Leave RUN as it is.")] = False,
    batch_size: Annotated[
        int, typer.Option(min=1, help="The batch size that you will serve.")
    ] = 64,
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
    result = calibrate_run(
        run_folder,
        data,
        split=split,
        labels=labels,
        plot=plot,
        dry_run=dry_run,
        batch_size=batch_size,
        workers=workers,
        device=device,
        on_start=_say_start,
        max_accuracy_drop=max_accuracy_drop,
        speedup=speedup,
        max_group_drop=max_group_drop,
        confidence=confidence,
        shallowest=shallowest,
        compile=compile,
        dtype=common.parse_dtype(dtype),
        cuda_graphs=cuda_graphs,
    )
    lines = [f"Split: {result.split}", str(result.point), ""]
    lines += [f"Curve: {picture}" for picture in result.pictures]
    lines.append(f"{run_folder} {'is unchanged' if dry_run else 'now has these thresholds'}.")
    common.show(result.to_dict(), "\n".join(lines), as_json)


def _say_start(photos: Photos) -> None:
    if photos.samples is None:
        common.note("There are no labels, so the last exit's answers stand in for them.")
