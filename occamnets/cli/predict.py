from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.data.images import find_images
from occamnets.data.table import has_other_content, write_table
from occamnets.training import apply
from occamnets.training.devices import default_workers


def predict(
    run_folder: common.RunFolder,
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Image files, or folders to search.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The file to write.")],
    batch_size: common.BatchSize = 64,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Classify images with early exits, and write each one's path, label, confidence and exit."""
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise ValueError(f"--out names the CSV file to write, such as predictions.csv, not {out}.")
    if has_other_content(out, apply.PREDICTION_COLUMNS):
        raise FileExistsError(
            f"{out} holds something other than predictions. Choose another --out."
        )
    images = find_images(paths)
    run = common.open_run(run_folder, device)
    write_table(out, apply.PREDICTION_COLUMNS, apply.predict(run, images, batch_size, workers))
    result = {"images": len(images), "out": str(out)}
    common.show(result, f"Wrote {len(images):,} prediction(s) to {out}", as_json)
