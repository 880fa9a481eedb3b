"""`occamnets report`: gather what the page shows of a run."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from occamnets.evaluation.report import charts, gallery
from occamnets.evaluation.report.page import write_page
from occamnets.inference.calibration.calibrate import calibrate
from occamnets.inference.calibration.result import OperatingPoint
from occamnets.inference.tuning import inference_copy
from occamnets.model.net import OccamNet
from occamnets.training.apply import Scored, labelled_batches
from occamnets.training.run import Run


def report_on(
    run: Run,
    folder: Path,
    data: Path,
    scored: Scored,
    out: Path,
    *,
    speed: bool,
    batch_size: int,
    workers: int,
) -> None:
    figures = {"reliability": charts.reliability(scored.outcomes)}
    if scored.evaluation.factors:
        figures["factors"] = charts.factor_gaps(scored.evaluation)
    if isinstance(run.model, OccamNet):
        figures["exits"] = charts.exit_shares(scored.evaluation)
        if speed:
            curve = _speed_curve(run, scored, batch_size, workers)
            figures["speed"] = charts.speed(curve, scored.evaluation.accuracy)
    paths = [sample.path for sample in scored.samples]
    write_page(
        out,
        title=folder.resolve().name,
        facts=_facts(run, data, scored),
        evaluation=scored.evaluation,
        majority_from=scored.majority_from,
        figures=figures,
        galleries=gallery.galleries(
            run.model, run.preprocessing, run.classes, paths, scored.outcomes
        ),
        root=Path(os.path.commonpath([path.absolute().parent for path in paths])),
    )


def _speed_curve(run: Run, scored: Scored, batch_size: int, workers: int) -> OperatingPoint:
    batches = labelled_batches(run, scored.samples, batch_size, workers)
    with warnings.catch_warnings():  # of thresholds that only a copy gets
        warnings.filterwarnings("ignore", "At these thresholds")
        return calibrate(
            inference_copy(run.occamnet), batches, batch_size=batch_size, progress=True
        )


def _facts(run: Run, data: Path, scored: Scored) -> dict[str, str]:
    kind = "with exits" if isinstance(run.model, OccamNet) else "plain"
    method = run.options.get("method", "erm")
    if run.groups:
        method += ", groups from " + ("the data" if run.groups["source"] == "data" else "JTT")
    return {
        "Model": f"{run.options['model']}, {kind}, {run.preprocessing.size} px",
        "Method": method,
        "Data": f"{data.resolve().name}, {scored.split} split, {len(scored.samples):,} images",
    }
