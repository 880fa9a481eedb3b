"""`occamnets predict`: classify image files, on one process or many, and write the answers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated

import torch
import typer
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor, nn

from occamnets._common.devices import decoding_workers, parse_device
from occamnets._common.display import with_progress
from occamnets._common.files import check_writable, replacing
from occamnets._common.probe import placement
from occamnets.commands import common
from occamnets.data.images import find_images
from occamnets.data.table import write_table
from occamnets.evaluation.photos import unlabelled_batches
from occamnets.model.net import OccamNet
from occamnets.serve.routers import Cascade, EarlyExit, Router
from occamnets.sources.opening import open_model
from occamnets.store.run import Run

COLUMNS = ("path", "label", "confidence", "exit")

Row = tuple[str | float | None, ...]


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
    top_k: Annotated[
        int, typer.Option(min=1, help="Write this many of each image's likeliest labels.")
    ] = 1,
    skip_bad_files: common.SkipBadFiles = False,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = decoding_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Classify images, and write each one's path, label, confidence and exit.

    Under a launcher, each process takes a share of the images.
    """
    common.check_file(
        out, "--out", "CSV file or JSON Lines", "predictions.csv", "predictions.jsonl"
    )
    as_lines = out.suffix.lower() == ".jsonl"
    if _has_other_content(out, as_lines):
        raise FileExistsError(
            f"{out} holds something other than predictions. Choose another --out."
        )
    processes = PartialState(cpu=parse_device(device).type == "cpu")  # which gives each its GPU
    run, watch, images = open_model(run_folder, device), None, []
    if processes.is_main_process:  # one list for all, or their shares might not fit together
        check_writable(out.parent)
        images = find_images(paths, skip_bad_files)
    (images,) = broadcast_object_list([images])
    if audit:
        if not isinstance(run.model, Cascade):
            raise ValueError(f"--audit checks a cascade, and {run_folder} holds none. Drop it.")
        watch = run.model.audit
        watch.share = audit
    count, own = processes.num_processes, processes.process_index
    share = images[len(images) * own // count : len(images) * (own + 1) // count]
    top_k = min(top_k, len(run.classes))
    rows: Iterable[Row] = _rows(run, share, top_k, batch_size, workers, own == 0) if share else ()
    if count > 1:
        shares, audits = zip(*gather_object([(list(rows), watch)]), strict=True)
        processes.destroy_process_group()
        if not processes.is_main_process:
            return
        rows = chain.from_iterable(shares)
        if watch is not None:
            for other in audits[1:]:
                watch.add(other)
    if as_lines:
        _write_lines(out, _columns(top_k), rows)
    else:
        write_table(out, _columns(top_k), rows)
    result = {"images": len(images), "out": str(out)} | (
        {"audit": watch.to_dict()} if watch else {}
    )
    text = f"Wrote {len(images):,} prediction(s) to {out}"
    common.show(result, f"{text}\n\n{watch}" if watch else text, as_json)


def _columns(top_k: int) -> tuple[str, ...]:
    ranks = range(2, top_k + 1)
    return (*COLUMNS, *(f"{name}_{rank}" for rank in ranks for name in ("label", "confidence")))


def _has_other_content(file: Path, as_lines: bool) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        first = stream.readline()
    try:
        names = tuple(
            json.loads(first) if as_lines else first.decode().removesuffix("\r\n").split(",")
        )
    except (ValueError, TypeError):
        names = ()
    return bool(first) and names != _columns(len(names) // 2 - 1)


def _write_lines(file: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """In ASCII, with JSON's escapes: those keep even a path that is not UTF-8."""
    with replacing(file) as partial, partial.open("w", encoding="ascii", newline="") as stream:
        stream.writelines(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)


def _rows(
    run: Run, paths: Sequence[Path], top_k: int, batch_size: int, workers: int, progress: bool
) -> Iterator[Row]:
    """One row of `_columns` for each image, in order. A plain model has no exit."""
    batches = with_progress(
        unlabelled_batches(run, paths, batch_size, workers), "Predicting", progress
    )
    remaining = iter(paths)
    for logits, exits in _logits_and_exits(run.model, batches):
        # A stable sort breaks ties as argmax does, and topk does not.
        ranked = logits.float().softmax(dim=1).sort(dim=1, descending=True, stable=True)
        confidences, classes = (each[:, :top_k].tolist() for each in ranked)
        for numbers, scores, exit in zip(classes, confidences, exits, strict=True):
            best, *others = (
                (run.classes[n], round(s, 4)) for n, s in zip(numbers, scores, strict=True)
            )
            yield str(next(remaining)), *best, exit, *chain(*others)


@torch.no_grad()
def _logits_and_exits(
    model: nn.Module, batches: Iterable[Tensor]
) -> Iterator[tuple[Tensor, Sequence[int | None]]]:
    model = EarlyExit(model) if isinstance(model, OccamNet) else model
    if isinstance(model, Router):
        yield from ((each.logits, each.exit.tolist()) for each in model.stream(batches))
    else:
        yield from ((model(each.to(*placement(model))), [None] * len(each)) for each in batches)
