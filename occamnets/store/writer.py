"""Every change that a command makes to a folder. Each is one step, which a kill cannot split."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from occamnets._common.files import check_writable
from occamnets._common.folders import writing
from occamnets.model.blueprint import Blueprint
from occamnets.serve.cascade import Cascade
from occamnets.store.backbone import Backbone, write_backbone
from occamnets.store.cascade import saved_files
from occamnets.store.checkpoint import Checkpoint, write_checkpoint
from occamnets.store.findings import write_findings
from occamnets.store.formats import (
    CASCADE_PLOT,
    CHECKPOINT,
    COMMITTEE,
    CURVE_FILE,
    FEATURES_FILE,
    TRAINED_ON_FILE,
    warn_of_stale_files,
)
from occamnets.store.model import write_model
from occamnets.store.run import Run, cascade_metadata, load_run, write_description
from occamnets.store.saving import save
from occamnets.store.trained_on import SplitHashes, write_hashes
from occamnets.tune.operating_point import OperatingPoint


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
                write_findings(self.run.committee, draft)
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


def save_calibration(run: Run, point: OperatingPoint, folder: Path) -> None:
    """The thresholds go with the weights, and how they were chosen into the description."""
    summary = {name: value for name, value in point.to_dict().items() if name != "curve"}
    with writing(folder) as draft:
        save(run.occamnet, draft)
        write_description(replace(run, calibration=summary), draft)
        point.plot(draft / CURVE_FILE)
    warn_of_stale_files(folder)


def save_cascade(cascade: Cascade, source: Run, out: Path) -> None:
    cascade.metadata, cascade.trained_on = cascade_metadata(source), source.hashes.train
    with writing(out, saved_files(out)) as draft:
        cascade.save(draft)
        cascade.report.plot(draft / CASCADE_PLOT)
    warn_of_stale_files(out)


def save_backbone(
    backbone: Backbone, checkpoint: Checkpoint, inherited: SplitHashes, out: Path
) -> None:
    """`inherited` are the hashes of the run that it started from, which learned their labels."""
    with writing(out, [TRAINED_ON_FILE]) as draft:
        write_backbone(backbone, draft, checkpoint["options"])
        write_checkpoint(draft, checkpoint)
        if inherited.train:
            write_hashes(inherited, draft)
