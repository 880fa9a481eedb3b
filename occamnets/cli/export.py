from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.jobs import export as job
from occamnets.runs.folder import ONNX_FILE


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
    result = job.export(run_folder, out, separate_steps)
    sides = ", ".join(map(str, result.image_shape))
    ends = "each step's outputs" if separate_steps else "logits, exit and gate_probability"
    text = f"Wrote {out}: images (batch, {sides}) to {ends}"
    common.show(result.to_dict(), text, as_json)
