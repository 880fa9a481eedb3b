"""`occamnets predict`: classify image files, and write a table of the answers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.files import check_writable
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

COLUMNS = ("path", "label", "confidence", "exit")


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
) -> Predicted:
    if has_other_content(out, COLUMNS):
        raise FileExistsError(
            f"{out} holds something other than predictions. Choose another --out."
        )
    check_writable(out.parent)
    run, watch = open_run(folder, device), None
    images = usable_images(paths, skip_bad_files)
    if audit:
        if not isinstance(run.model, Cascade):
            raise ValueError(f"--audit checks a cascade, and {folder} holds none. Drop it.")
        watch = run.model.audit
        watch.share = audit
    write_table(out, COLUMNS, _rows(run, images, batch_size, workers))
    return Predicted(len(images), out, watch)


def _rows(
    run: Run, paths: Sequence[Path], batch_size: int, workers: int
) -> Iterator[tuple[str, str, float, int | None]]:
    """One row of `COLUMNS` for each image, in order. A plain model has no exit."""
    batches = with_progress(unlabelled_batches(run, paths, batch_size, workers), "Predicting")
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
