from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.jobs import predict as job
from occamnets.training.devices import decoding_workers


def predict(
    run_folder: common.ModelFolder,
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Image files, or folders to search.")
    ],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="The file to write: .csv for a spreadsheet, or .jsonl for a program.",
        ),
    ],
    audit: Annotated[
        float,
        typer.Option(
            min=0,
            max=1,
            help="Of a cascade's early answers, the share to check against its last step.",
        ),
    ] = 0.0,
    skip_bad_files: common.SkipBadFiles = False,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = decoding_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Classify images, and write each one's path, label, confidence and exit."""
    common.check_file(
        out, "--out", "CSV file or JSON Lines", "predictions.csv", "predictions.jsonl"
    )
    result = job.predict(
        run_folder,
        paths,
        out,
        audit=audit,
        skip_bad_files=skip_bad_files,
        batch_size=batch_size,
        workers=workers,
        device=device,
    )
    if result is None:  # another process wrote the file
        return
    text = f"Wrote {result.images:,} prediction(s) to {out}"
    common.show(result.to_dict(), f"{text}\n\n{result.audit}" if audit else text, as_json)
