import textwrap
from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.evaluation.report.comparison import score_table
from occamnets.jobs.report import write_report
from occamnets.runs.folder import REPORT_FILE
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
    train_data: common.TrainData = None,
    compare: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Another run, to set beside this one on the same images."),
    ] = None,
    speed: Annotated[bool, typer.Option(help="Time the model, for the speed curve.")] = True,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Write one HTML page that says whether a run takes a shortcut, and shows where it fails."""
    out = out or run_folder / REPORT_FILE
    common.check_file(out, "--out", "page", REPORT_FILE, "report.htm")
    result = write_report(
        run_folder,
        data,
        out,
        split=split,
        anomalies=anomalies,
        train_data=common.read_like(data, train_data),
        compare=compare,
        speed=speed,
        batch_size=batch_size,
        workers=workers,
        device=device,
    )
    verdict = result.run.verdict
    lines = [f"{verdict.headline}.", *(textwrap.fill(each, 100) for each in verdict.paragraphs())]
    lines += [f"{textwrap.fill(step.purpose, 100)}\n  {step.command()}" for step in result.steps]
    if result.other:
        lines.append(str(score_table(result.run, result.other)))
    common.show(result.to_dict(), "\n\n".join([*lines, f"Wrote {out}"]), as_json)
