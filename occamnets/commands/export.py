"""`occamnets export`: write a run or a cascade as ONNX."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import torch
import typer

from occamnets._common.files import check_writable
from occamnets.commands import common
from occamnets.serve.cascade import Cascade
from occamnets.serve.export.export import export_onnx
from occamnets.store.formats import ONNX_FILE, holds_cascade
from occamnets.store.run import load_run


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
    as_json: common.Json = False,
) -> None:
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
        run = load_run(run_folder)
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
    common.show({"out": str(out), "image_shape": list(shape)}, text, as_json)
