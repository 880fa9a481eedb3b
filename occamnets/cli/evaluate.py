from dataclasses import asdict
from typing import Annotated, Literal

import typer

from occamnets.cli import common
from occamnets.training import apply
from occamnets.training.devices import default_workers


def evaluate(
    run_folder: common.RunFolder,
    data: common.Data,
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        typer.Option(help="Which images to score.", show_default="test, else val, else all"),
    ] = None,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Score a run on labelled images: overall, and by exit, class and group."""
    run = common.open_run(run_folder, device)
    name, samples = apply.choose_split(run, data, split)
    result = apply.evaluate(run, samples, batch_size, workers)
    common.show({"split": name, **asdict(result)}, f"Split: {name}\n{result}", as_json)
