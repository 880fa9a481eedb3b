"""`occamnets predict`: classify image files, in one process or many, and write the answers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor

from occamnets._common.answers import likeliest
from occamnets._common.devices import decoding_workers, parse_device
from occamnets._common.display import with_progress
from occamnets._common.files import check_writable
from occamnets._common.probe import placement
from occamnets.backends.modules import Classifier
from occamnets.commands import common
from occamnets.data.images import find_images
from occamnets.data.table import PREDICTION_COLUMNS, is_json_lines, write_table
from occamnets.evaluation.photos import unlabelled_batches
from occamnets.model.net import OccamNet
from occamnets.serve.routers import Cascade, EarlyExit, Router
from occamnets.sources.opening import open_model
from occamnets.store.run import Run

Row = tuple[str | float | None, ...]


def predict(
    source: common.Model,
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
    audit: common.Audit = 0.0,
    top_k: common.TopK = 1,
    skip_bad_files: common.SkipBadFiles = False,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = decoding_workers(),
    device: common.Device = None,
) -> common.Result | None:
    """Classify images, and write each one's path, label, confidence and exit.

    For a cascade, the exit column holds the step that answered. Under `accelerate launch` or
    torchrun, each process takes a share of the images.
    """
    common.check_file(
        out, "--out", "CSV file or JSON Lines", "predictions.csv", "predictions.jsonl"
    )
    _check_holds_predictions(out)
    processes = PartialState(cpu=parse_device(device).type == "cpu")  # gives each its own GPU
    run, images = open_model(source, device, needs_names=True), []
    if processes.is_main_process:  # one list for all, or their shares might not fit together
        check_writable(out.parent)
        images = find_images(paths, skip_bad_files)
    (images,) = broadcast_object_list([images])
    router: Any = router_for(run.model, Path(source.model), audit)

    count, own = processes.num_processes, processes.process_index
    rows: Iterable[Row] = ()
    if share := images[len(images) * own // count : len(images) * (own + 1) // count]:
        batches = unlabelled_batches(run, share, batch_size, workers)
        rows = _rows(run, router, share, with_progress(batches, "Predicting", own == 0), top_k)
    if count > 1:
        rows = gather_object(list(rows))
        if audit:
            for other in gather_object([router.audit])[1:]:
                router.audit.add(other)
        processes.destroy_process_group()
        if not processes.is_main_process:
            return None
    write_table(out, _columns(min(top_k, len(run.classes))), rows)

    result: dict[str, Any] = {"images": len(images), "out": str(out)}
    text = f"Wrote {len(images):,} prediction(s) to {out}"
    if audit:
        result["audit"], text = router.audit.to_dict(), f"{text}\n\n{router.audit}"
    return result, text


def router_for(model: Any, folder: Path, audit: float) -> Router | None:
    """Return the router that serves the model in `folder`, or None for a plain model."""
    if isinstance(model, Cascade):
        model.audit.share = audit
        return model
    if audit:
        raise ValueError(f"--audit checks a cascade, and {folder} holds none. Drop it.")
    return EarlyExit(model) if isinstance(model, OccamNet) else None


@torch.no_grad()
def _rows(
    run: Run, router: Router | None, paths: Sequence[Path], batches: Iterable[Tensor], top_k: int
) -> Iterator[Row]:
    """Make a row of `_columns` for each image, in order. A plain model has no exit."""
    model, remaining = Classifier(run.model), iter(paths)
    if router is None:
        answers = ((model(each.to(*placement(model))), [None] * len(each)) for each in batches)
    else:
        answers = ((each.logits, each.exit.tolist()) for each in router.stream(batches))
    for logits, exits in answers:
        for (best, *others), exit in zip(likeliest(logits, run.classes, top_k), exits, strict=True):
            yield str(next(remaining)), *best, exit, *chain(*others)


def _columns(top_k: int) -> tuple[str, ...]:
    others = (f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "confidence"))
    return (*PREDICTION_COLUMNS, *others)


def _check_holds_predictions(file: Path) -> None:
    """Refuse to replace a file, unless it is empty or starts as our predictions do."""
    if not file.is_file():
        return
    with file.open("rb") as stream:
        first = stream.readline()
    try:
        names = tuple(
            json.loads(first)
            if is_json_lines(file)
            else first.decode().removesuffix("\r\n").split(",")
        )
    except (ValueError, TypeError):
        names = ()
    if first and names != _columns(len(names) // 2 - 1):
        raise FileExistsError(
            f"{file} holds something other than predictions. Choose another --out."
        )
