from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.training import serving
from occamnets.training.run import ONNX_FILE


def export(
    run_folder: common.RunFolder,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.onnx", help="The file to write.", show_default="RUN/model.onnx"),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Write a run as one ONNX graph that routes each image and skips the rest of the work."""
    out = out or run_folder / ONNX_FILE
    if out.is_dir() or out.suffix.lower() != ".onnx":
        raise ValueError(f"--out names the file to write, such as model.onnx, not {out}.")
    run = common.open_run(run_folder, "cpu")
    serving.export_run(run, out)
    if run.calibration is None:
        common.note("The thresholds are in the file, and `occamnets calibrate` has not set them.")
    size = run.preprocessing.size
    common.show(
        {"out": str(out), "image_shape": [3, size, size]},
        f"Wrote {out}: images (batch, 3, {size}, {size}) to logits, exit and gate_probability",
        as_json,
    )
