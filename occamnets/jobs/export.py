"""`occamnets export`: write a run or a cascade as ONNX."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from occamnets._common.files import check_writable
from occamnets.inference.cascade import Cascade
from occamnets.inference.export.export import export_onnx
from occamnets.runs.folder import holds_cascade
from occamnets.runs.run import load_run


class Exported(NamedTuple):
    out: Path
    image_shape: tuple[int, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"out": str(self.out), "image_shape": list(self.image_shape)}


def export(folder: Path, out: Path, separate_steps: bool = False) -> Exported:
    check_writable(out.parent)
    if holds_cascade(folder):  # which needs no class names
        export_onnx(cascade := Cascade.load(folder), out, separate_steps=separate_steps)
        return Exported(out, cascade.image_shape)
    run = load_run(folder)
    shape = (3, run.preprocessing.size, run.preprocessing.size)
    metadata = {"classes": run.classes, "preprocessing": asdict(run.preprocessing)}
    export_onnx(
        run.model,
        out,
        example_input=torch.empty(1, *shape),
        metadata=metadata,
        separate_steps=separate_steps,
    )
    return Exported(out, shape)
