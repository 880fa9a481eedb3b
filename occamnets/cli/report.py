from pathlib import Path
from typing import Annotated

import typer

from occamnets._common.files import check_writable
from occamnets.cli import common
from occamnets.jobs.evaluate import evaluate
from occamnets.jobs.opening import open_run
from occamnets.jobs.report import report_on
from occamnets.runs.folder import REPORT_FILE, holds_cascade
from occamnets.training.devices import default_workers


@common.reads_data
def report(
    run_folder: common.RunFolder,
    data: common.Data,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html", help="The file to write.", show_default="RUN/report.html"
        ),
    ] = None,
    split: common.Split = None,
    anomalies: common.Anomalies = None,
    speed: Annotated[bool, typer.Option(help="Time the model, for the speed curve.")] = True,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Write one HTML page that shows where a run fails, and what it looked at."""
    out = out or run_folder / REPORT_FILE
    common.check_file(out, "--out", "page", REPORT_FILE, "report.htm")
    check_writable(out.parent)
    if holds_cascade(run_folder):
        raise ValueError(
            f"{run_folder} holds a cascade. Evaluate it, or report on its model's run."
        )
    run = open_run(run_folder, device)
    scored = evaluate(run, data, split, anomalies, batch_size, workers)
    report_on(run, run_folder, data, scored, out, speed=speed, batch_size=batch_size)
    committee = run.committee and run.committee.summary()
    common.show(
        {"out": str(out), "committee": committee, **scored.to_dict()}, f"Wrote {out}", as_json
    )
