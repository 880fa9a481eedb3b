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
        typer.Option(metavar="FILE.onnx", help="The file to write.", show_default="RUN/model.onnx"),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Write a run or a cascade as one ONNX file, which routes images and runs without torch."""
    out = out or run_folder / ONNX_FILE
    common.check_file(out, "--out", "file", ONNX_FILE)
    result = job.export(run_folder, out)
    if result.uncalibrated:
        common.note("The thresholds are in the file, and `occamnets calibrate` has not set them.")
    sides = ", ".join(map(str, result.image_shape))
    text = f"Wrote {out}: images (batch, {sides}) to logits, exit and gate_probability"
    common.show(result.to_dict(), text, as_json)
