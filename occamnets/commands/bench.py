"""`occamnets bench`: time a run, a cascade, or a named model with exits."""

import random
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from occamnets.backbone.probe import placement
from occamnets.commands import common
from occamnets.commands.opening import move, open_run
from occamnets.data.images import find_images
from occamnets.model.net import OccamNet
from occamnets.serve.cascade import Cascade
from occamnets.store.formats import holds_cascade
from occamnets.store.run import Run, cascade_run
from occamnets.training.devices import parse_device
from occamnets.training.models import build_occamnet, is_from_hub
from occamnets.tune.benchmark import benchmark

_PAPER_RATES = [0.598, 0.269, 0.133]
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
    repeats: Annotated[
        int, typer.Option(min=1, help="How often each variant is timed. The median counts.")
    ] = 7,
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Time an OccamNet against its plain backbone, or a cascade against each of its steps."""
    rates = common.parse_numbers(exit_rates, float, "--exit-rates", "0.6,0.3,0.1")
    folder = Path(target)
    options: dict[str, Any] = {"compile": compile, "cuda_graphs": cuda_graphs}
    model: OccamNet | Cascade
    is_saved = folder.is_dir() and not is_from_hub(target)
    if is_saved and (size or exits or max_head_width):
        raise ValueError(
            f"{folder} has its own size and exits. Drop --size, --exits and --max-head-width."
        )
    if holds_cascade(folder):
        move(model := Cascade.load(folder), device)
        if compile or cuda_graphs:
            model = Cascade.load(folder, device=placement(model)[0], **options)
        batch_size = batch_size or model.report.batch_size
        batch, rates = _of_cascade(model, folder, images, rates, batch_size)
        options, stream_batches = {}, stream_batches or max(1, len(batch) // batch_size)
    elif is_saved:
        model, batch, rates = _of_run(open_run(folder, device), images, rates, batch_size or 64)
    elif images is not None:
        raise ValueError(f"--images needs trained gates, and {target} is no run's folder.")
    else:
        model, preprocessing = build_occamnet(
            target,
            1000,
            size=size,
            exits=common.comma_separated(exits),
            max_head_width=max_head_width,
        )
        count = len(model.to(parse_device(device)).exits) - 1
        rates = rates or (_PAPER_RATES if count == len(_PAPER_RATES) else [1 / count] * count)
        batch = torch.randn(batch_size or 64, 3, preprocessing.size, preprocessing.size)
    result = benchmark(
        model,
        batch,
        batch_size=batch_size,
        exit_rates=rates,
        dtype=common.parse_dtype(dtype),
        stream_batches=stream_batches,
        repeats=repeats,
        progress=True,
        **options,
    )
    common.show(result.to_dict(), result, as_json)


def _of_run(
    run: Run, images: Path | None, rates: list[float] | None, batch_size: int
) -> tuple[OccamNet, Tensor, list[float] | None]:
    """With neither images nor rates, the run's own rates are imposed."""
    model, size = run.occamnet, run.preprocessing.size
    if images is not None:
        return model, run.read(*_draw(images, batch_size)), rates
    if rates is None:
        _say_imposing("calibrated" if run.calibration else "validation")
        rates = (run.calibration or run.validation)["exit_rates"]
    return model, torch.randn(batch_size, 3, size, size), rates


def _of_cascade(
    cascade: Cascade, folder: Path, images: Path | None, rates: list[float] | None, batch_size: int
) -> tuple[Tensor, list[float] | None]:
    if images is not None:
        paths = _draw(images, max(batch_size, _CASCADE_IMAGES))
        return cascade_run(cascade, folder).read(*paths), rates
    if rates is None:
        _say_imposing("calibrated")
        rates = [step.share for step in cascade.steps]
    return torch.randn(batch_size, *cascade.image_shape), rates


def _draw(folder: Path, count: int) -> list[Path]:
    paths = find_images([folder])
    return random.Random(0).sample(paths, min(count, len(paths)))


def _say_imposing(source: str) -> None:
    common.note(f"Imposing the {source} exit rates. --images lets the model choose.")
