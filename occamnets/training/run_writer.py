"""Fill a run's folder as it trains: the best epoch's model, and the latest epoch's state."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from occamnets.data.samples import Splits
from occamnets.inference.cascade_files import CASCADE_FILE
from occamnets.model import saving
from occamnets.model.blueprint import Blueprint
from occamnets.model.net import OccamNet
from occamnets.training.checkpoint import CHECKPOINT_FILE, read_checkpoint, write_checkpoint
from occamnets.training.frozen import BACKBONE_FILE
from occamnets.training.plain_files import write_plain
from occamnets.training.run import (
    CURVE_FILE,
    RUN_FILE,
    Run,
    described_epoch,
    warn_of_stale_files,
    write_description,
)

_RUN_FILES = (CHECKPOINT_FILE, RUN_FILE, saving.CONFIG_FILE, saving.WEIGHTS_FILE)

History = list[dict[str, Any]]


def checkpoint_to_resume(out: Path, resume: bool, overwrite: bool) -> dict[str, Any] | None:
    """None for a fresh start, once `out` is seen to be free."""
    if resume and overwrite:
        raise ValueError("--resume continues a run and --overwrite replaces it. Choose one.")
    if resume and (out / CHECKPOINT_FILE).exists():
        return read_checkpoint(out)
    check_free(
        out,
        overwrite,
        f" It has no {CHECKPOINT_FILE} to resume from." if resume else " Or --resume it.",
    )
    return None


def check_free(out: Path, overwrite: bool, other_way: str = "") -> None:
    if (out / CASCADE_FILE).exists():
        raise FileExistsError(f"{out} holds a cascade. Choose another --out.")
    if not overwrite and holds_run(out):
        raise FileExistsError(
            f"{out} already holds a run. Choose another --out, or replace it with --overwrite."
            f"{other_way}"
        )
    check_writable(out)


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in _RUN_FILES)


def check_writable(out: Path) -> None:
    existing = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ValueError(
            f"{existing} is not a folder that can be written to. Choose another --out."
        )


def check_holds_no_backbone(out: Path) -> None:
    if (out / BACKBONE_FILE).exists():
        raise FileExistsError(f"{out} holds a pretrained backbone. Choose another --out.")


def describe_start(run: Run, splits: Splits, out: Path) -> dict[str, Any]:
    return {
        "run": str(out),
        "classes": run.classes,
        "exits": run.model.exit_names if isinstance(run.model, OccamNet) else [],
        **{name: run.options[name] for name in ("method", "select")},
        "groups": run.groups,
        "weights_from": None if run.groups else run.options["committee"],
        "train_images": len(splits["train"]),
        "validation_images": len(splits["val"]),
    }


def best_epoch(history: History) -> dict[str, Any]:
    """The later of equals."""
    return max(reversed(history), key=lambda epoch: epoch.get("score", epoch["accuracy"]))


@dataclass(frozen=True)
class RunWriter:
    run: Run
    blueprint: Blueprint
    out: Path

    def catch_up(self, history: History) -> None:
        """If killed between its checkpoint and its model. Else the model may be calibrated."""
        if history and described_epoch(self.out) != history[-1]:
            self._keep_if_best(history)

    def write_epoch(self, history: History, state: dict[str, Any]) -> None:
        about = {"options": self.run.options, "data": self.run.data_fingerprint}
        write_checkpoint(self.out, about | {"history": history} | state)
        self._keep_if_best(history)

    def _keep_if_best(self, history: History) -> None:
        if history[-1] is best_epoch(history):
            self.keep(history[-1])

    def keep(self, validation: dict[str, Any]) -> None:
        if isinstance(self.run.model, OccamNet):
            saving.write(self.run.model, self.out, self.blueprint)
        else:
            write_plain(self.run.model, self.out, self.blueprint)
        write_description(replace(self.run, validation=validation), self.out)
        warn_of_stale_files(self.out)
        if (self.out / CURVE_FILE).exists():
            (self.out / CURVE_FILE).unlink()
            warnings.warn("The new weights are not calibrated. Calibrate again.", stacklevel=2)
