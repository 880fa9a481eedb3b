"""The files of a run, a backbone and a cascade, and whether a command may write to a folder."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Literal

from occamnets._common.folders import settle
from occamnets.inference.cascade_files import CASCADE_FILE
from occamnets.model.saving import CONFIG_FILE, WEIGHTS_FILE

RUN_FILE = "run.json"
BACKBONE_FILE = "backbone.json"
CHECKPOINT_FILE = "checkpoint.pt"
FINDINGS_FILE = "committee.json"
TRAINED_ON_FILE = "trained-on.safetensors"
FEATURES_FILE = "features.safetensors"
CURVE_FILE = "calibration.png"
CASCADE_PLOT = "speed-up.png"
ONNX_FILE = "model.onnx"
REPORT_FILE = "report.html"

Kind = Literal["trained model", "pretrained backbone", "cascade"]

# In this order, since a backbone has a run's weights and checkpoint too.
_MARKS: dict[Kind, tuple[str, ...]] = {
    "pretrained backbone": (BACKBONE_FILE,),
    "trained model": (RUN_FILE, CONFIG_FILE, WEIGHTS_FILE, CHECKPOINT_FILE),
    "cascade": (CASCADE_FILE,),
}


def kind_of(folder: Path) -> Kind | None:
    settle(folder)
    kinds = (kind for kind, names in _MARKS.items() if any((folder / n).exists() for n in names))
    return next(kinds, None)


def holds_cascade(folder: Path) -> bool:
    settle(folder)
    return (folder / CASCADE_FILE).is_file() and not (folder / RUN_FILE).is_file()


def check_free(out: Path, kind: Kind, overwrite: bool, other_way: str = "") -> None:
    """`overwrite` lets a command replace only the kind of folder that it writes."""
    found = kind_of(out)
    if found not in (None, kind):
        raise FileExistsError(f"{out} holds a {found}. Choose another --out.")
    if found and not overwrite:
        raise FileExistsError(
            f"{out} already holds a {found}. Choose another --out, or replace it with --overwrite."
            f"{other_way}"
        )


def warn_of_stale_files(folder: Path) -> None:
    """For whatever has just changed the folder's model."""
    for name, remedy in ((ONNX_FILE, "Export it again"), (REPORT_FILE, "Write it again")):
        if (folder / name).exists():
            warnings.warn(f"{folder / name} is now out of date. {remedy}.", stacklevel=2)
