"""The commands about a model itself: `endpoints`, `save`, `export` and `bench`."""

import random
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from occamnets._common.devices import parse_device
from occamnets._common.display import Table, note
from occamnets._common.files import check_writable
from occamnets._common.probe import placement
from occamnets.backbone.survey import Survey, default_sites
from occamnets.commands import common
from occamnets.data.images import find_images
from occamnets.model.metadata import as_metadata
from occamnets.serve.export import export_onnx
from occamnets.serve.routers import Cascade
from occamnets.sources.names import PRESETS, build_backbone, build_occamnet
from occamnets.sources.opening import Source, open_model
from occamnets.sources.saved import save_model
from occamnets.store.formats import ONNX_FILE, check_free, holds_cascade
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
    cells = [
        (
            *(str(row[key]) for key in ("name", "channels", "stride")),
            f"{row['cost']:.0%}",
            "default exit" if row["default"] else "",
        )
        for row in rows
    ]
    return rows, Table(("name", "channels", "stride", "cost", ""), cells)


def save(
    source: common.Model,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to save it.")],
    overwrite: common.Overwrite = False,
) -> common.Result:
    """Save a model or a checkpoint as a folder, with its class names and preprocessing."""
    run = open_model(source, "cpu", needs_names=True)
    if isinstance(run.model, Cascade):
        check_free(out, "cascade", overwrite)
        run.model.save(out, classes=run.classes, preprocessing=run.preprocessing)
    else:
        check_free(out, "trained model", overwrite)
        save_model(run.model, out, run.classes, run.preprocessing, hashes=run.hashes)
    text = f"Wrote {out}: {len(run.classes):,} classes at {run.preprocessing}"
    return {"out": str(out), "classes": run.classes}, text


def export(
    source: common.Model,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.onnx",
            help="The file to write, or the folder for --separate-steps.",
            show_default="MODEL/model.onnx",
        ),
    ] = None,
    with_preprocessing: Annotated[
        bool,
        typer.Option(
            "--with-preprocessing",
            help="Include the preprocessing, so that the file takes uint8 photos of any size and "
            "gives labels and probabilities.",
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
    """Export a model or a cascade to ONNX, with its routing, to run without torch."""
    if separate_steps and out is None:
        raise ValueError("--separate-steps writes a folder. Name it, as in --out steps.")
    out = common.out_or_inside(out, source, ONNX_FILE)
    if not separate_steps:
        common.check_file(out, "--out", "file", ONNX_FILE)
    check_writable(out.parent)
    run = open_model(source, "cpu", needs_names=with_preprocessing, reads_photos=with_preprocessing)
    export_onnx(
        run.model,
        out,
        example_input=torch.empty(1, *(shape := run.image_shape)),
        metadata=as_metadata(len(run.classes or ()), run.classes, run.preprocessing),
        preprocessing=with_preprocessing,
        separate_steps=separate_steps,
    )
    sides = ", ".join(map(str, shape))
    ends = "each step's outputs" if separate_steps else "logits, exit and gate_probability"
    if with_preprocessing:
        sides, ends = "height, width, 3", "label and probabilities"
    text = f"Wrote {out}: images (batch, {sides}) to {ends}"
    return {"out": str(out), "image_shape": list(shape)}, text


def bench(
    source: Annotated[
        Source,
        typer.Argument(
            metavar="MODEL|NAME", help=f"A saved folder or a checkpoint. Or: {common.MODEL_HELP}"
        ),
    ],
    images: Annotated[
        Path | None,
        typer.Option(
            help="A folder of real images, on which a trained model routes by its own gates."
        ),
    ] = None,
    exit_rates: Annotated[
        str | None,
        typer.Option(
            help="The share of the images to force out at each exit from 1, or at each step of a "
            "cascade, such as 0.6,0.3,0.1.",
            show_default="a run's calibrated or validation rates; for a name, the paper's",
        ),
    ] = None,
    max_head_width: common.MaxHeadWidth = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, help="The number of images in a batch.", show_default="64, or a cascade's own"
        ),
    ] = None,
    compile: common.Compile = False,
    dtype: common.Dtype = None,
    cuda_graphs: common.CudaGraphs = False,
    stream_batches: Annotated[
        int, typer.Option(min=0, help="Also time a stream of this many batches.")
    ] = 0,
    repeats: Annotated[
        int, typer.Option(min=1, help="How many times to run each case. The median is reported.")
    ] = 7,
    device: common.Device = None,
) -> common.Result:
    """Time an OccamNet against its plain backbone, or a cascade against each of its steps."""
    rates = common.parse_numbers(exit_rates, float, "--exit-rates", "0.6,0.3,0.1")
    options: dict[str, Any] = {"compile": compile, "cuda_graphs": cuda_graphs}
    model: Any
    if source.folder or source.has_weights:
        if max_head_width or (source.folder and source.size):
            raise ValueError(
                f"{source} has its own size and exits. Drop --size and --max-head-width."
            )
        is_cascade = holds_cascade(folder := Path(source.model))
        run = open_model(
            source, device, needs_exits=not is_cascade, reads_photos=images is not None
        )
        model, count = run.model, batch_size or 64
        origin, own = "calibrated", (run.calibration or {}).get("exit_rates")
        if is_cascade:
            if compile or cuda_graphs:
                model = Cascade.load(folder, device=placement(model)[0], **options)
            batch_size, own = batch_size or model.report.batch_size, [s.share for s in model.steps]
            count = batch_size if images is None else max(batch_size, _CASCADE_IMAGES)
        elif own is None:
            origin, own = "validation", run.validation["exit_rates"]
        if images is None:
            batch, rates = torch.randn(count, *run.image_shape), rates or _imposed(origin, own)
        else:
            paths = find_images([images])
            batch = run.read(*random.Random(0).sample(paths, min(count, len(paths))))
        if is_cascade:
            options, stream_batches = {}, stream_batches or max(1, len(batch) // (batch_size or 1))
    elif images is not None:
        raise ValueError(f"--images needs trained gates, and {source} is not a saved model.")
    else:
        model, preprocessing = build_occamnet(
            source.model, 1000, size=source.size, exits=source.exits, max_head_width=max_head_width
        )
        count = len(model.to(parse_device(device)).exits) - 1
        rates = rates or (_PAPER_RATES if count == len(_PAPER_RATES) else [1 / count] * count)
        batch = torch.randn(batch_size or 64, *preprocessing.shape)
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


def _imposed(origin: str, rates: list[float]) -> list[float]:
    if not rates:
        raise ValueError("This model records no exit rates. Give --images, or --exit-rates.")
    note(f"Imposing the {origin} exit rates. --images lets the model choose.")
    return rates
