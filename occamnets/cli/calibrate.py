from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.inference.search.calibrate import calibrate as choose_thresholds
from occamnets.training import apply, serving
from occamnets.training.devices import default_workers
from occamnets.training.run import CURVE_FILE


def calibrate(
    run_folder: common.RunFolder,
    data: common.Data,
    max_accuracy_drop: Annotated[
        float | None,
        typer.Option(
            help="Take the fastest thresholds within this of the last exit; 0.01 is one point.",
            show_default="0, unless --speedup is given",
        ),
    ] = None,
    speedup: Annotated[
        float | None,
        typer.Option(help="Take the most accurate that are this much faster than the plain model."),
    ] = None,
    confidence: Annotated[
        float | None,
        typer.Option(help="Such as 0.95: the chance that the drop holds on images like DATA's."),
    ] = None,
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
    batch_size: Annotated[int, typer.Option(min=1, help="The size that you will serve.")] = 64,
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
    run = common.open_run(run_folder, device)
    model = run.occamnet
    if labels:
        name, samples = serving.calibration_split(run, data, split)
        batches = apply.labelled_batches(run, samples, batch_size, workers)
    else:
        name, paths = serving.unlabelled_split(run, data, split)
        batches = apply.unlabelled_batches(run, paths, batch_size, workers)
    if name in ("all", "train"):
        common.note(f"Using {name} images. Any that the run was trained on will flatter the exits.")
    point = choose_thresholds(
        model,
        batches,
        max_accuracy_drop=max_accuracy_drop,
        speedup=speedup,
        confidence=confidence,
        shallowest=shallowest,
        batch_size=batch_size,
        compile=compile,
        dtype=common.parse_dtype(dtype),
        cuda_graphs=cuda_graphs,
        progress=True,
    )
    lines = [f"Split: {name}", str(point), ""]
    pictures = [plot] * (plot is not None) + [run_folder / CURVE_FILE] * (not dry_run)
    for picture in pictures:
        point.plot(picture)
        lines.append(f"Curve: {picture}")
    if not dry_run:
        serving.save_calibration(run, point, run_folder)
    lines.append(f"{run_folder} {'is unchanged' if dry_run else 'now has these thresholds'}.")
    common.show({"split": name, **point.to_dict()}, "\n".join(lines), as_json)
