import random
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from occamnets.backbone.probe import placement
from occamnets.cli import common
from occamnets.data.images import find_images
from occamnets.inference.benchmark import benchmark
from occamnets.inference.cascade import Cascade
from occamnets.inference.cascade_times import CascadeTimes, time_cascade
from occamnets.training.devices import parse_device
from occamnets.training.models import build_occamnet
from occamnets.training.run import cascade_run, holds_cascade

_PAPER_RATES = (0.598, 0.269, 0.133)
_CASCADE_IMAGES = 128  # enough for the rarer steps to be reached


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
    repeats: Annotated[int, typer.Option(min=1, help="Timed rounds.")] = 7,
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Time an OccamNet against its plain backbone, or a cascade against each of its steps."""
    rates: Sequence[float] | None = _parse_rates(exit_rates)
    if holds_cascade(Path(target)):
        if rates or size or exits or max_head_width or dtype:
            raise ValueError(
                "A cascade has its own steps. Drop --exit-rates, --size, --exits, "
                "--max-head-width and --dtype."
            )
        times = _time_folder(
            Path(target), images, batch_size, repeats, device, compile, cuda_graphs
        )
        common.show(times.to_dict(), times, as_json)
        return
    batch_size = batch_size or 64
    if Path(target).is_dir():
        if size or exits or max_head_width:
            raise ValueError(
                "A run has its own size and exits. Drop --size, --exits and --max-head-width."
            )
        run = common.open_run(Path(target), device)
        model, size = run.occamnet, run.preprocessing.size
        if images is not None:
            batch = run.read(*_draw(images, batch_size))
        elif rates is None:
            source = "calibrated" if run.calibration else "validation"
            common.note(f"Imposing the run's {source} exit rates. --images lets the gates choose.")
            rates = (run.calibration or run.validation)["exit_rates"]
    elif len(Path(target.removeprefix("torchvision/")).parts) > 1:
        raise FileNotFoundError(f"There is no folder {target}. Give the --out folder of train.")
    else:
        if images is not None:
            raise ValueError(f"--images needs trained gates, and {target} is no run's folder.")
        model, preprocessing = build_occamnet(
            target,
            1000,
            size=size,
            exits=common.comma_separated(exits),
            max_head_width=max_head_width,
        )
        model, size = model.to(parse_device(device)), preprocessing.size
        rates = rates or _default_rates(len(model.exits) - 1)
    if images is None:
        batch = torch.randn(batch_size, 3, size, size)
    result = benchmark(
        model,
        batch,
        exit_rates=rates,
        compile=compile,
        dtype=common.parse_dtype(dtype),
        cuda_graphs=cuda_graphs,
        stream_batches=stream_batches,
        repeats=repeats,
        progress=True,
    )
    common.show(result.to_dict(), result, as_json)


def _time_folder(
    folder: Path,
    images: Path | None,
    batch_size: int | None,
    repeats: int,
    device: str | None,
    compile: bool,
    cuda_graphs: bool,
) -> CascadeTimes:
    cascade = Cascade.load(folder)
    batch_size = batch_size or cascade.report.batch_size
    common.move(cascade, parse_device(device))
    if compile or cuda_graphs:
        where = placement(cascade)[0]
        cascade = Cascade.load(folder, device=where, compile=compile, cuda_graphs=cuda_graphs)
    if images is None:
        common.note("Imposing the calibrated exit rates. --images lets the steps choose.")
        noise = torch.randn(batch_size, *cascade.image_shape)
        return time_cascade(cascade, [noise], repeats, impose=True)
    batch = cascade_run(cascade, folder).read(*_draw(images, max(batch_size, _CASCADE_IMAGES)))
    return time_cascade(cascade, batch.split(batch_size), repeats)


def _draw(folder: Path, count: int) -> list[Path]:
    paths = find_images([folder])
    return random.Random(0).sample(paths, min(count, len(paths)))


def _parse_rates(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(rate) for rate in text.split(",")]
    except ValueError:
        raise ValueError(f"--exit-rates takes shares such as 0.6,0.3,0.1, not {text!r}.") from None


def _default_rates(count: int) -> Sequence[float]:
    return _PAPER_RATES if count == len(_PAPER_RATES) else [1 / count] * count
