"""Classify image files, in one process or many, and write the answers as CSV or JSON Lines."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor, nn

from occamnets._common.answers import probabilities
from occamnets._common.display import with_progress
from occamnets._common.files import replacing
from occamnets._common.probe import placement
from occamnets.data.table import write_table
from occamnets.evaluation.photos import unlabelled_batches
from occamnets.model.net import OccamNet
from occamnets.serve.audit import Audit
from occamnets.serve.routers import EarlyExit, Router
from occamnets.store.run import Run

COLUMNS = ("path", "label", "confidence", "exit")

Row = tuple[str | float | None, ...]


def write_predictions(
    run: Run,
    paths: Sequence[Path],
    out: Path,
    top_k: int,
    batch_size: int,
    workers: int,
    audit: Audit | None,
) -> None:
    """Classify this process's share of `paths`. The main one writes all, and sums the audits."""
    processes, top_k = PartialState(), min(top_k, len(run.classes))
    count, own = processes.num_processes, processes.process_index
    rows: Iterable[Row] = ()
    if share := paths[len(paths) * own // count : len(paths) * (own + 1) // count]:
        batches = unlabelled_batches(run, share, batch_size, workers)
        rows = _rows(run, share, with_progress(batches, "Predicting", own == 0), top_k)
    if count > 1:
        shares, audits = zip(*gather_object([(list(rows), audit)]), strict=True)
        processes.destroy_process_group()
        if not processes.is_main_process:
            return
        rows = chain.from_iterable(shares)
        if audit is not None:
            for other in audits[1:]:
                audit.add(other)
    (_write_lines if _is_json(out) else write_table)(out, _columns(top_k), rows)


def check_holds_predictions(file: Path) -> None:
    """Refuse to replace a file, unless it is empty or starts as our predictions do."""
    if not file.is_file():
        return
    with file.open("rb") as stream:
        first = stream.readline()
    try:
        names = tuple(
            json.loads(first) if _is_json(file) else first.decode().removesuffix("\r\n").split(",")
        )
    except (ValueError, TypeError):
        names = ()
    if first and names != _columns(len(names) // 2 - 1):
        raise FileExistsError(
            f"{file} holds something other than predictions. Choose another --out."
        )


def _is_json(file: Path) -> bool:
    return file.suffix.lower() == ".jsonl"


def _columns(top_k: int) -> tuple[str, ...]:
    ranks = range(2, top_k + 1)
    return (*COLUMNS, *(f"{name}_{rank}" for rank in ranks for name in ("label", "confidence")))


def _write_lines(file: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Write JSON Lines in ASCII, whose escapes keep even a path that is not UTF-8."""
    with replacing(file) as partial, partial.open("w", encoding="ascii", newline="") as stream:
        stream.writelines(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)


def _rows(run: Run, paths: Sequence[Path], batches: Iterable[Tensor], top_k: int) -> Iterator[Row]:
    """Make a row of `_columns` for each image, in order. A plain model has no exit."""
    remaining = iter(paths)
    for logits, exits in _logits_and_exits(run.model, batches):
        # A stable sort breaks ties as argmax does, and topk does not.
        ranked = probabilities(logits).sort(dim=1, descending=True, stable=True)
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
