from pathlib import Path
from typing import Annotated, Any

import typer

from occamnets.cli import common
from occamnets.inference.benchmark import Benchmark
from occamnets.inference.cascade_times import CascadeTimes
from occamnets.jobs import bench as job
from occamnets.runs.folder import holds_cascade


def bench(
    target: Annotated[
        str,
        typer.Argument(
            metavar="RUN|NAME", help=f"A run's or a cascade's folder. Or: {common.MODEL_HELP}"
        ),
    ],
    images: Annotated[
        Path | None,
        typer.Option(help="A folder of images to draw from, for a run or a cascade to route."),
    ] = None,
    exit_rates: Annotated[
        str | None,
        typer.Option(
            help="Shares to impose on the exits after exit 0, as in 0.6,0.3,0.1.",
            show_default="a run's calibrated or validation rates; for a name, the paper's",
        ),
    ] = None,
    size: common.Size = None,
    exits: common.Exits = None,
    max_head_width: common.MaxHeadWidth = None,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, help="Images in a batch.", show_default="64, or a cascade's own"),
    ] = None,
    compile: common.Compile = False,
    dtype: common.Dtype = None,
    cuda_graphs: common.CudaGraphs = False,
    stream_batches: Annotated[
        int, typer.Option(min=0, help="Also time a stream of this many batches.")
    ] = 0,
    repeats: Annotated[
        int, typer.Option(min=1, help="How often each variant is timed. The median counts.")
    ] = 7,
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Time an OccamNet against its plain backbone, or a cascade against each of its steps."""
    rates, folder = _parse_rates(exit_rates), Path(target)
    shared: dict[str, Any] = {"compile": compile, "cuda_graphs": cuda_graphs, "repeats": repeats}
    shared |= {"device": device, "batch_size": batch_size}
    of_exits: dict[str, Any] = {**shared, "batch_size": batch_size or 64}
    of_exits |= {"stream_batches": stream_batches, "dtype": common.parse_dtype(dtype)}
    result: Benchmark | CascadeTimes
    if holds_cascade(folder):
        if rates or size or exits or max_head_width or dtype:
            raise ValueError(
                "A cascade has its own steps. Drop --exit-rates, --size, --exits, "
                "--max-head-width and --dtype."
            )
        result = job.bench_cascade(folder, images, on_imposing=_say_imposing, **shared)
    elif folder.is_dir():
        if size or exits or max_head_width:
            raise ValueError(
                "A run has its own size and exits. Drop --size, --exits and --max-head-width."
            )
        result = job.bench_run(folder, images, rates, on_imposing=_say_imposing, **of_exits)
    elif images is not None:
        raise ValueError(f"--images needs trained gates, and {target} is no run's folder.")
    else:
        exits = common.comma_separated(exits)
        result = job.bench_name(
            target, rates, size=size, exits=exits, max_head_width=max_head_width, **of_exits
        )
    common.show(result.to_dict(), result, as_json)


def _say_imposing(source: str) -> None:
    common.note(f"Imposing the {source} exit rates. --images lets the model choose.")


def _parse_rates(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(rate) for rate in text.split(",")]
    except ValueError:
        raise ValueError(f"--exit-rates takes shares such as 0.6,0.3,0.1, not {text!r}.") from None
