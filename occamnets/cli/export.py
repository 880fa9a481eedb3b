from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.inference.cascade import Cascade
from occamnets.inference.export.export import export_onnx
from occamnets.model.net import OccamNet
from occamnets.training import serving
from occamnets.training.run import ONNX_FILE, holds_cascade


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
    if out.is_dir() or out.suffix.lower() != ".onnx":
        raise ValueError(f"--out names the file to write, such as model.onnx, not {out}.")
    if holds_cascade(run_folder):  # which needs no class names
        export_onnx(cascade := Cascade.load(run_folder), out)
        shape = list(cascade.image_shape)
    else:
        run = common.open_run(run_folder, "cpu")
        serving.export_run(run, out)
        if isinstance(run.model, OccamNet) and run.calibration is None:
            common.note(
                "The thresholds are in the file, and `occamnets calibrate` has not set them."
            )
        shape = [3, run.preprocessing.size, run.preprocessing.size]
    sides = ", ".join(map(str, shape))
    common.show(
        {"out": str(out), "image_shape": shape},
        f"Wrote {out}: images (batch, {sides}) to logits, exit and gate_probability",
        as_json,
    )
