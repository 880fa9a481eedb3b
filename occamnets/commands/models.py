"""The commands about a model itself: `endpoints`, `export` and `bench`."""

import random
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, cast

import torch
import typer
from torch import Tensor

from occamnets._common.devices import parse_device
from occamnets._common.display import Table, note
from occamnets._common.files import check_writable
from occamnets._common.probe import placement
from occamnets.backbone.survey import Survey, default_sites
from occamnets.commands import common
from occamnets.data.images import find_images
from occamnets.model.net import OccamNet
from occamnets.serve.export import export_onnx
from occamnets.serve.routers import Cascade
from occamnets.sources.names import PRESETS, build_backbone, build_occamnet, is_from_hub
from occamnets.sources.opening import move, open_model
from occamnets.sources.saved import cascade_run
from occamnets.store.formats import ONNX_FILE, holds_cascade
from occamnets.store.run import Run
from occamnets.tune.benchmark import benchmark

_PAPER_RATES = [0.598, 0.269, 0.133]
_CASCADE_IMAGES = 128  # enough for the rarer steps to be reached


def endpoints(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="A timm model, torchvision/NAME, or a Hugging Face id or folder."
        ),
    ],
    size: common.Size = None,
) -> common.Result:
    """List the modules of a model after which an exit can go."""
    if name in PRESETS:
        raise ValueError(f"{name} has the paper's exits already. Name a timm or torchvision model.")
    backbone, preprocessing = build_backbone(name, size=size)
    survey = Survey(backbone, torch.empty(1, 3, preprocessing.size, preprocessing.size))
    defaults = default_sites(survey)
    rows = [asdict(site.endpoint) | {"default": site in defaults} for site in survey.blocks()]
    cells: list[tuple[str, ...]] = [
        (
            *(str(row[key]) for key in ("name", "channels", "stride")),
            f"{row['cost']:.0%}",
            "default exit" if row["default"] else "",
        )
        for row in rows
    ]
    return rows, Table(("name", "channels", "stride", "cost", ""), cells)


def export(
    run_folder: common.ModelFolder,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.onnx",
            help="The file to write, or the folder for --separate-steps.",
            show_default="RUN/model.onnx",
        ),
    ] = None,
    with_preprocessing: Annotated[
        bool,
        typer.Option(
            "--with-preprocessing",
            help="Take uint8 photos of any size, and give their labels and probabilities.",
        ),
    ] = False,
    separate_steps: Annotated[
        bool,
        typer.Option(
            "--separate-steps",
            help="Write a file for each step and a manifest, for a server that does the routing.",
        ),
    ] = False,
) -> common.Result:
    """Write a run or a cascade as one ONNX file, which routes images and runs without torch."""
    if separate_steps and out is None:
        raise ValueError("--separate-steps writes a folder. Name it, as in --out steps.")
    out = out or run_folder / ONNX_FILE
    if not separate_steps:
        common.check_file(out, "--out", "file", ONNX_FILE)
    check_writable(out.parent)
    if holds_cascade(run_folder) and not with_preprocessing:  # which needs no class names
        export_onnx(cascade := Cascade.load(run_folder), out, separate_steps=separate_steps)
        shape = cascade.image_shape
    else:
        run = open_model(run_folder, "cpu")
        shape = (3, run.preprocessing.size, run.preprocessing.size)
        export_onnx(
            run.model,
            out,
            example_input=torch.empty(1, *shape),
            metadata={"classes": run.classes, "preprocessing": asdict(run.preprocessing)},
            preprocessing=run.preprocessing if with_preprocessing else None,
            separate_steps=separate_steps,
        )
    sides = ", ".join(map(str, shape))
    ends = "each step's outputs" if separate_steps else "logits, exit and gate_probability"
    if with_preprocessing:
        sides, ends = "height, width, 3", "label and probabilities"
    text = f"Wrote {out}: images (batch, {sides}) to {ends}"
    return {"out": str(out), "image_shape": list(shape)}, text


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
) -> common.Result:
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
        if images is not None:
            batch = _draw(cascade_run(model, folder), images, max(batch_size, _CASCADE_IMAGES))
        else:
            batch = torch.randn(batch_size, *model.image_shape)
            rates = rates or _imposed("calibrated", [step.share for step in model.steps])
        options, stream_batches = {}, stream_batches or max(1, len(batch) // batch_size)
    elif is_saved:
        run = open_model(folder, device, needs_exits=True)
        model, size = cast(OccamNet, run.model), run.preprocessing.size
        if images is not None:
            batch = _draw(run, images, batch_size or 64)
        else:
            batch = torch.randn(batch_size or 64, 3, size, size)
            own = (run.calibration or run.validation)["exit_rates"]
            rates = rates or _imposed("calibrated" if run.calibration else "validation", own)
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
    return result.to_dict(), result


def _draw(run: Run, folder: Path, count: int) -> Tensor:
    """Read a batch of up to `count` images, drawn from `folder` at random."""
    paths = find_images([folder])
    return run.read(*random.Random(0).sample(paths, min(count, len(paths))))


def _imposed(origin: str, rates: list[float]) -> list[float]:
    note(f"Imposing the {origin} exit rates. --images lets the model choose.")
    return rates
