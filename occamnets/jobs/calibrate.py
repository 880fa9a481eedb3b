"""`occamnets calibrate`: choose a run's thresholds on image files, and save them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from occamnets._common.files import check_writable
from occamnets._common.folders import claiming
from occamnets.data.samples import DataSource
from occamnets.inference.search.calibrate import calibrate
from occamnets.inference.search.operating_point import OperatingPoint
from occamnets.jobs.opening import open_run
from occamnets.jobs.splits import Photos, photos_for_run
from occamnets.model.saving import WEIGHTS_FILE
from occamnets.runs.folder import CURVE_FILE
from occamnets.runs.writer import save_calibration


class Calibrated(NamedTuple):
    split: str
    point: OperatingPoint
    pictures: list[Path]

    def to_dict(self) -> dict[str, Any]:
        return {"split": self.split, **self.point.to_dict()}


def calibrate_run(
    folder: Path,
    data: DataSource,
    *,
    split: str | None,
    labels: bool,
    plot: Path | None,
    dry_run: bool,
    batch_size: int,
    workers: int,
    device: str | None,
    on_start: Callable[[Photos], None],
    **targets: Any,
) -> Calibrated:
    """`targets` go to `occamnets.calibrate`."""
    if plot is not None:
        check_writable(plot.parent)
    with nullcontext() if dry_run else claiming(folder):
        run = open_run(folder, device)
        model = run.occamnet
        if not dry_run:
            check_writable(folder, (folder / WEIGHTS_FILE).stat().st_size)
        photos = photos_for_run(run, folder, data, split, labels)
        batches = photos.batches(run, batch_size, workers)
        on_start(photos)
        targets |= photos.group_targets(run)
        point = calibrate(model, batches, batch_size=batch_size, progress=True, **targets)
        pictures = []
        if plot is not None:
            point.plot(plot)
            pictures.append(plot)
        if not dry_run:
            save_calibration(run, point, folder)
            pictures.append(folder / CURVE_FILE)
    return Calibrated(photos.split, point, pictures)
