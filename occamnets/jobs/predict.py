"""`occamnets predict`: classify image files, on one process or many, and write the answers."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor, nn

from occamnets._common.files import check_writable, replacing
from occamnets._common.progress import with_progress
from occamnets.backbone.probe import placement
from occamnets.data.dataset import usable_images
from occamnets.data.table import has_other_content, write_table
from occamnets.inference.audit import Audit
from occamnets.inference.cascade import Cascade
from occamnets.inference.early_exit import EarlyExit
from occamnets.inference.router import Router
from occamnets.jobs.opening import open_run
from occamnets.jobs.splits import unlabelled_batches
from occamnets.model.net import OccamNet
from occamnets.runs.run import Run
from occamnets.training.devices import parse_device

COLUMNS = ("path", "label", "confidence", "exit")

Row = tuple[str, str, float, int | None]


class Predicted(NamedTuple):
    images: int
    out: Path
    audit: Audit | None

    def to_dict(self) -> dict[str, Any]:
        audit = {} if self.audit is None else {"audit": self.audit.to_dict()}
        return {"images": self.images, "out": str(self.out), **audit}


def predict(
    folder: Path,
    paths: list[Path],
    out: Path,
    *,
    audit: float,
    skip_bad_files: bool,
    batch_size: int,
    workers: int,
    device: str | None,
) -> Predicted | None:
    """Under a launcher each process takes a share of the images. Only the first has a result."""
    as_lines = out.suffix.lower() == ".jsonl"
    if _has_other_lines(out) if as_lines else has_other_content(out, COLUMNS):
        raise FileExistsError(
            f"{out} holds something other than predictions. Choose another --out."
        )
    processes = PartialState(cpu=parse_device(device).type == "cpu")  # which gives each its GPU
    run, watch, images = open_run(folder, device), None, []
    if processes.is_main_process:  # one list for all, or their shares might not fit together
        check_writable(out.parent)
        images = usable_images(paths, skip_bad_files)
    (images,) = broadcast_object_list([images])
    if audit:
        if not isinstance(run.model, Cascade):
            raise ValueError(f"--audit checks a cascade, and {folder} holds none. Drop it.")
        watch = run.model.audit
        watch.share = audit
    count, own = processes.num_processes, processes.process_index
    share = images[len(images) * own // count : len(images) * (own + 1) // count]
    rows: Iterable[Row] = _rows(run, share, batch_size, workers, own == 0) if share else ()
    if count > 1:
        shares, audits = zip(*gather_object([(list(rows), watch)]), strict=True)
        processes.destroy_process_group()
        if not processes.is_main_process:
            return None
        rows = chain.from_iterable(shares)
        if watch is not None:
            for other in audits[1:]:
                watch.add(other)
    if as_lines:
        _write_lines(out, rows)
    else:
        write_table(out, COLUMNS, rows)
    return Predicted(len(images), out, watch)


def _has_other_lines(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        first = stream.readline()
    try:
        return bool(first) and tuple(json.loads(first)) != COLUMNS
    except (ValueError, TypeError):
        return True


def _write_lines(file: Path, rows: Iterable[Row]) -> None:
    """In ASCII, with JSON's escapes: those keep even a path that is not UTF-8."""
    with replacing(file) as partial, partial.open("w", encoding="ascii", newline="") as stream:
        stream.writelines(json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in rows)


def _rows(
    run: Run, paths: Sequence[Path], batch_size: int, workers: int, progress: bool
) -> Iterator[Row]:
    """One row of `COLUMNS` for each image, in order. A plain model has no exit."""
    batches = with_progress(
        unlabelled_batches(run, paths, batch_size, workers), "Predicting", progress
    )
    remaining = iter(paths)
    for logits, exits in _logits_and_exits(run.model, batches):
        confidences, classes = logits.float().softmax(dim=1).max(dim=1)
        for number, confidence, exit in zip(
            classes.tolist(), confidences.tolist(), exits, strict=True
        ):
            yield str(next(remaining)), run.classes[number], round(confidence, 4), exit


@torch.no_grad()
def _logits_and_exits(
    model: nn.Module, batches: Iterable[Tensor]
) -> Iterator[tuple[Tensor, Sequence[int | None]]]:
    model = EarlyExit(model) if isinstance(model, OccamNet) else model
    if isinstance(model, Router):
        yield from ((each.logits, each.exit.tolist()) for each in model.stream(batches))
    else:
        yield from ((model(each.to(*placement(model))), [None] * len(each)) for each in batches)
