"""The folder that `occamnets train` writes: a saved model, with its classes and preprocessing."""

from __future__ import annotations

import os
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.files import read_json, reporting_damage, write_json
from occamnets.data.images import open_image
from occamnets.data.preprocessing import Preprocessing
from occamnets.inference.cascade import Cascade
from occamnets.inference.cascade_files import CASCADE_FILE
from occamnets.model.net import OccamNet
from occamnets.model.saving import load
from occamnets.training.findings import Findings, read_findings
from occamnets.training.plain_files import OnFeatures, holds_plain, load_plain

FORMAT_VERSION = 1
RUN_FILE = "run.json"
CURVE_FILE = "calibration.png"
CASCADE_PLOT = "speed-up.png"
ONNX_FILE = "model.onnx"
REPORT_FILE = "report.html"


@dataclass(frozen=True)
class Run:
    """A trained model, and what it takes to use it on pictures."""

    model: nn.Module
    """An `OccamNet`; a plain model from `--plain` or `--method lwbc`; or `speed-up`'s `Cascade`."""
    classes: list[str]
    """The name of each column of the logits."""
    preprocessing: Preprocessing
    """Call it on an RGB `PIL.Image` for the model's input."""
    options: dict[str, Any]
    """What `occamnets train` was given."""
    validation: dict[str, Any]
    """The kept epoch's `epoch`, `accuracy` and `exit_rates`."""
    data_fingerprint: int
    calibration: dict[str, Any] | None = None
    """What `occamnets calibrate` chose, if it has been run."""
    groups: dict[str, Any] | None = None
    """Of those that it used: `source` ("data", "jtt", "committee"), `count`, `minority_images`."""
    committee: Findings | None = None
    """With `--method lwbc`: the `Consensus` on the training images, with their `paths`."""

    @property
    def occamnet(self) -> OccamNet:
        """The model, for work that needs exits."""
        if isinstance(self.model, Cascade):
            raise ValueError("This folder holds a cascade. Give the run that it was made from.")
        if not isinstance(self.model, OccamNet):
            raise ValueError("This run's model has no exits. Train one without --plain or lwbc.")
        return self.model

    def read(self, *paths: str | os.PathLike[str]) -> Tensor:
        """A batch for the model, from image files."""
        return torch.stack([self.preprocessing(open_image(Path(path))) for path in paths])


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Open a folder that `occamnets train` or `speed-up` wrote, with its classes."""
    if holds_cascade(Path(folder)):
        return cascade_run(Cascade.load(folder), Path(folder))
    path = Path(folder, RUN_FILE)
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} has no {RUN_FILE}, which holds class names and preprocessing. Give the "
            "--out folder of `occamnets train` or `occamnets speed-up`."
        )
    fields = read_json(path, FORMAT_VERSION)
    model, num_classes = _load_model(path.parent)
    committee = read_findings(path.parent) if isinstance(model, OnFeatures) else None
    with reporting_damage(path):
        fields["preprocessing"] = Preprocessing(**fields["preprocessing"])
        if len(fields["classes"]) != num_classes:
            raise ValueError(f"it does not name the model's {num_classes} classes")
        return Run(model, **fields, committee=committee)


def holds_cascade(folder: Path) -> bool:
    return (folder / CASCADE_FILE).is_file() and not (folder / RUN_FILE).is_file()


def cascade_run(cascade: Cascade, folder: Path) -> Run:
    """The cascade of that folder, with the classes and the preprocessing in its metadata."""
    fields = cascade.metadata
    if not fields.keys() >= {"classes", "preprocessing"}:
        raise ValueError(
            f"The cascade in {folder} does not say how to read image files. Make it with "
            "`occamnets speed-up`, or before you save it set its metadata to "
            '{"classes": [...], "preprocessing": {"size": ..., "mean": ..., "std": ...}}.'
        )
    with reporting_damage(folder / CASCADE_FILE):
        if len(fields["classes"]) != cascade.num_classes:
            raise ValueError(f"it does not name the model's {cascade.num_classes} classes")
        preprocessing = Preprocessing(**fields["preprocessing"])
    options, fingerprint = fields.get("options", {"seed": 0}), fields.get("data_fingerprint", 0)
    return Run(cascade, list(fields["classes"]), preprocessing, options, {}, fingerprint)


def _load_model(folder: Path) -> tuple[nn.Module, int]:
    if holds_plain(folder):
        plain, recipe = load_plain(folder)
        return plain, recipe.arguments["num_classes"]
    model = load(folder)
    return model, model.num_classes


def described_epoch(folder: Path) -> dict[str, Any] | None:
    """The `validation` figures in a run's description, if it has one that can be read."""
    try:
        return read_json(folder / RUN_FILE, FORMAT_VERSION).get("validation")
    except (OSError, ValueError):
        return None


def warn_of_stale_files(folder: Path) -> None:
    """For whatever has just changed the run's model."""
    for name, remedy in ((ONNX_FILE, "Export it again"), (REPORT_FILE, "Write it again")):
        if (folder / name).exists():
            warnings.warn(f"{folder / name} is now out of date. {remedy}.", stacklevel=2)


def write_description(run: Run, folder: Path) -> None:
    fields = {
        "classes": run.classes,
        "preprocessing": asdict(run.preprocessing),
        "options": run.options,
        "validation": run.validation,
        "data_fingerprint": run.data_fingerprint,
        "calibration": run.calibration,
        "groups": run.groups,
    }
    write_json(folder / RUN_FILE, fields, FORMAT_VERSION)
