from pathlib import Path
from typing import Annotated, Any

import typer

from occamnets.cli import common
from occamnets.data.images import find_images
from occamnets.data.table import has_other_content, write_table
from occamnets.inference.cascade import Cascade
from occamnets.training import apply
from occamnets.training.devices import decoding_workers


def predict(
    run_folder: common.ModelFolder,
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Image files, or folders to search.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The file to write.")],
    audit: Annotated[
        float,
        typer.Option(
            min=0,
            max=1,
            help="Of a cascade's early answers, the share to check against its last step.",
        ),
    ] = 0.0,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = decoding_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Classify images, and write each one's path, label, confidence and exit."""
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise ValueError(f"--out names the CSV file to write, such as predictions.csv, not {out}.")
    if has_other_content(out, apply.PREDICTION_COLUMNS):
        raise FileExistsError(
            f"{out} holds something other than predictions. Choose another --out."
        )
    images = find_images(paths)
    run = common.open_run(run_folder, device)
    if isinstance(run.model, Cascade):
        run.model.audit.share = audit
    elif audit:
        raise ValueError(f"--audit checks a cascade, and {run_folder} holds none. Drop it.")
    write_table(out, apply.PREDICTION_COLUMNS, apply.predict(run, images, batch_size, workers))
    result: dict[str, Any] = {"images": len(images), "out": str(out)}
    text = f"Wrote {len(images):,} prediction(s) to {out}"
    if isinstance(run.model, Cascade) and audit:
        result["audit"], text = run.model.audit.to_dict(), f"{text}\n\n{run.model.audit}"
    common.show(result, text, as_json)
