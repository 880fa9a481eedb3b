"""Every change that a command makes to a folder. Each is one step, which a kill cannot split."""

from __future__ import annotations

import io
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from occamnets._common.files import check_writable, reporting_damage, settle, writing
from occamnets.model.blueprint import Blueprint
from occamnets.sources.saved import load_run
from occamnets.store.formats import (
    CHECKPOINT,
    COMMITTEE,
    CURVE_FILE,
    FEATURES_FILE,
    TRAINED_ON_FILE,
    Kind,
    SplitHashes,
    check_can_hold,
    check_free,
    warn_of_stale_files,
    write_hashes,
)
from occamnets.store.model import Backbone, write_backbone, write_model
from occamnets.store.run import Run, write_committee, write_description

Checkpoint = dict[str, Any]


@dataclass(frozen=True)
class Epoch:
    """One epoch's figures on the validation images."""

    epoch: int
    accuracy: float
    exit_rates: list[float] = field(default_factory=list)
    loss: float | None = None
    """The mean on the training images."""
    score: float | None = None
    """What `--select` named, if that is not accuracy."""
    group_balanced_accuracy: float | None = None
    """As in an `Evaluation`, if the images have groups."""
    worst_group_accuracy: float | None = None
    worst_group_images: int | None = None

    @property
    def merit(self) -> float:
        return self.accuracy if self.score is None else self.score

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def best_epoch(history: Sequence[Epoch]) -> Epoch:
    """The later of equals."""
    return max(reversed(history), key=lambda epoch: epoch.merit)


@dataclass(frozen=True)
class RunWriter:
    """Keeps in `out` the model of the best epoch, and the checkpoint of the latest."""

    run: Run
    blueprint: Blueprint
    out: Path
    cache: Path | None = None
    """This run's feature cache. Any other in `out` was that of a run which it replaces."""

    def write_epoch(self, history: Sequence[Epoch], state: Checkpoint) -> None:
        checkpoint = state | {
            "options": self.run.options,
            "data": self.run.data_fingerprint,
            "history": [epoch.to_dict() for epoch in history],
        }
        if history[-1] is best_epoch(history):
            self.keep(history[-1], checkpoint)
        else:
            with writing(self.out) as draft:
                write_checkpoint(draft, checkpoint)
                write_hashes(self.run.hashes, draft)  # a resumed run may have new files

    def keep(self, epoch: Epoch, checkpoint: Checkpoint | None = None) -> None:
        """The model as it is now, in place of everything that went with an earlier one."""
        was_calibrated = (self.out / CURVE_FILE).exists()
        outdated = [CURVE_FILE, COMMITTEE.name, CHECKPOINT.name]
        if self.cache is None or self.cache.resolve() != (self.out / FEATURES_FILE).resolve():
            outdated.append(FEATURES_FILE)
        with writing(self.out, outdated) as draft:
            write_model(self.run.model, draft, self.blueprint)
            write_description(replace(self.run, validation=epoch.to_dict()), draft)
            write_hashes(self.run.hashes, draft)
            if self.run.committee:
                write_committee(self.run.committee, draft)
            if checkpoint:
                write_checkpoint(draft, checkpoint)
        warn_of_stale_files(self.out)
        if was_calibrated:
            warnings.warn("The new weights are not calibrated. Calibrate again.", stacklevel=2)

    def restore(self, history: Sequence[Epoch], checkpoint: Checkpoint) -> None:
        """On resuming: see that `out` holds the best epoch, or write it from the checkpoint."""
        best = best_epoch(history)
        try:
            if load_run(self.out).validation == best.to_dict():
                return
            problem = f"{self.out} holds another epoch's model"
        except (OSError, ValueError) as error:
            problem = str(error).partition(". ")[0]
        if best is not history[-1]:
            raise ValueError(
                f"{problem}. The best epoch was {best.epoch}, and the checkpoint has only epoch "
                f"{history[-1].epoch}. Restore the folder from a copy, or train it again with "
                "--overwrite."
            )
        warnings.warn(f"{problem}. Writing the model again from the checkpoint.", stacklevel=2)
        self.keep(best, checkpoint)


def check_room_to_train(model: nn.Module, out: Path) -> None:
    """For the model and a checkpoint with Adam's two moments, beside those that they replace."""
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    moments = 2 * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    copies = 1 if (out / CHECKPOINT.name).exists() else 2
    check_writable(out, copies * (2 * weights + moments))


def save_backbone(
    backbone: Backbone, checkpoint: Checkpoint, inherited: SplitHashes, out: Path
) -> None:
    """`inherited` are the hashes of the run that it started from, which learned their labels."""
    with writing(out, [TRAINED_ON_FILE]) as draft:
        write_backbone(backbone, draft, checkpoint["options"])
        write_checkpoint(draft, checkpoint)
        if inherited.train:
            write_hashes(inherited, draft)


def write_checkpoint(draft: Path, state: Checkpoint) -> None:
    """Into a folder from `writing`."""
    buffer = io.BytesIO()  # torch.save hides why a file could not be written
    torch.save({"format_version": CHECKPOINT.version, **state}, buffer)
    (draft / CHECKPOINT.name).write_bytes(buffer.getbuffer())


def read_checkpoint(folder: Path) -> Checkpoint:
    settle(folder)
    path = folder / CHECKPOINT.name
    with reporting_damage(path):
        with zipfile.ZipFile(path) as archive:  # torch.load does not read the checksums
            if archive.testzip():
                raise ValueError("its checksum is wrong")
        state = dict(torch.load(path, map_location="cpu", weights_only=True))
    CHECKPOINT.check_version(folder, state)
    return state


def checkpoint_to_resume(
    out: Path, kind: Kind, *, resume: bool, overwrite: bool
) -> Checkpoint | None:
    """None for a fresh start, once `out` is seen to be free."""
    if resume and overwrite:
        raise ValueError("--resume continues a run and --overwrite replaces it. Choose one.")
    settle(out)
    can_resume = (out / CHECKPOINT.name).exists()
    if resume and can_resume:
        check_can_hold(out, kind)
        checkpoint = read_checkpoint(out)
        found = "trained model" if "history" in checkpoint else "pretrained backbone"
        if found != kind:
            raise FileExistsError(f"{out} holds a {found}. Choose another --out.")
        return checkpoint
    other_way = f" It has no {CHECKPOINT.name} to resume from." * resume
    check_free(out, kind, overwrite, " Or --resume it." if can_resume else other_way)
    return None
