"""`occamnets calibrate` and `occamnets export`: make a finished run ready to serve."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path

import torch

from occamnets.data.dataset import has_own_layout, read_splits
from occamnets.data.folders import split_folders
from occamnets.data.images import find_images
from occamnets.data.samples import UNSPLIT, Sample, fingerprint, with_validation
from occamnets.inference.export.export import export_onnx
from occamnets.inference.search.operating_point import OperatingPoint
from occamnets.model.saving import save
from occamnets.training.apply import choose_split
from occamnets.training.run import Run, warn_of_stale_files, write_description


def calibration_split(run: Run, data: Path, name: str | None) -> tuple[str, list[Sample]]:
    """By default the validation split, or all of an unsplit set that training did not use."""
    if name is None:
        splits = read_splits(data, with_test=False)
        other_images = splits.keys() == {UNSPLIT} and not _was_trained_on(run, splits[UNSPLIT])
        name = UNSPLIT if other_images else "val"
    return choose_split(run, data, name)


def unlabelled_split(run: Run, data: Path, name: str | None) -> tuple[str, list[Path]]:
    """The same choice, of image files, where there need be no labels."""
    folders = (
        split_folders(data) if data.is_dir() and name is None and not has_own_layout(data) else {}
    )
    if whole := next((n for n in ("val", UNSPLIT) if n in folders), None):
        return whole, find_images([folders[whole]])
    name, samples = calibration_split(run, data, name)
    return name, [sample.path for sample in samples]


def _was_trained_on(run: Run, samples: list[Sample]) -> bool:
    if len({sample.label for sample in samples}) == len({sample.path for sample in samples}):
        return False  # training would have had no image to hold out
    splits = with_validation({UNSPLIT: samples}, run.options["seed"])
    return fingerprint(splits) == run.data_fingerprint


def save_calibration(run: Run, point: OperatingPoint, folder: Path) -> None:
    """The thresholds go with the weights, and how they were chosen into the description."""
    save(run.occamnet, folder)
    summary = {name: value for name, value in point.to_dict().items() if name != "curve"}
    write_description(replace(run, calibration=summary), folder)
    warn_of_stale_files(folder)


def export_run(run: Run, file: Path) -> None:
    size = run.preprocessing.size
    export_onnx(
        run.model,
        file,
        example_input=torch.empty(1, 3, size, size),
        metadata={"classes": run.classes, "preprocessing": asdict(run.preprocessing)},
    )
