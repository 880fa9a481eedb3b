from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.training import apply
from occamnets.training.devices import default_workers
from occamnets.training.reporting import report_on
from occamnets.training.run import REPORT_FILE, holds_cascade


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
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out names the page to write, such as report.html, not {out}.")
    if holds_cascade(run_folder):
        raise ValueError(
            f"{run_folder} holds a cascade. Evaluate it, or report on its model's run."
        )
    run = common.open_run(run_folder, device)
    scored = apply.evaluate(run, data, split, anomalies, batch_size, workers)
    report_on(run, run_folder, data, scored, out, speed=speed, batch_size=batch_size)
    committee = run.committee and run.committee.summary()
    common.show(
        {"out": str(out), "committee": committee, **scored.to_dict()}, f"Wrote {out}", as_json
    )
