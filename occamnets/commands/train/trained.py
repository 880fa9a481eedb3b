"""What the trainers share: their hold on `--out`, and what they tell of a run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from occamnets._common.folders import claiming
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import Splits
from occamnets.debias import Refitted
from occamnets.model.net import OccamNet
from occamnets.runs.checkpoint import Checkpoint
from occamnets.runs.run import Run
from occamnets.runs.writer import Epoch, best_epoch
from occamnets.training.models import names_a_folder
from occamnets.training.options import LwbcOptions, PretrainOptions, RefitOptions, TrainOptions


@contextmanager
def claiming_together(out: Path, accelerator: Accelerator) -> Iterator[None]:
    """The process that writes holds the claim for all of them."""
    accelerator.wait_for_everyone()  # `out` may lie in the data that the others are listing
    with claiming(out) if accelerator.is_main_process else nullcontext():
        accelerator.wait_for_everyone()
        yield
        accelerator.wait_for_everyone()


@dataclass(frozen=True)
class Plan:
    """What is about to be trained, and on what."""

    run: Run
    splits: Splits
    out: Path
    frozen: bool
    features_computed: int | None = None
    """The images that were new to the feature cache, if the trainer has one."""

    @property
    def exits(self) -> list[str]:
        return self.run.model.exit_names if isinstance(self.run.model, OccamNet) else []

    @property
    def weights_from(self) -> str | None:
        """The run whose committee weights the images."""
        return None if self.run.groups else self.run.options.get("committee")


@dataclass(frozen=True)
class Trained:
    plan: Plan
    history: list[Epoch]
    refitted: Refitted | None = None

    def to_dict(self) -> dict[str, Any]:
        plan, run = self.plan, self.plan.run
        return {
            "run": str(plan.out),
            "classes": run.classes,
            "exits": plan.exits,
            "method": run.options["method"],
            "select": run.options["select"],
            "groups": run.groups,
            "weights_from": plan.weights_from,
            "train_images": len(plan.splits["train"]),
            "validation_images": len(plan.splits["val"]),
            "frozen": plan.frozen,
            "features_computed": plan.features_computed,
            "committee": run.committee and run.committee.summary(),
            "refit": self.refitted and self.refitted.to_dict(),
            "validation": best_epoch(self.history).to_dict(),
            "history": [epoch.to_dict() for epoch in self.history],
        }


def run_preprocessing(
    own: Preprocessing,
    options: TrainOptions | LwbcOptions | RefitOptions | PretrainOptions,
    paths: Sequence[Path],
    checkpoint: Checkpoint | None = None,
) -> Preprocessing:
    """The model's `own`, suited to the images. Weights that we trained keep what they had."""
    if names_a_folder(options.model):
        if options.fit not in (None, own.fit):
            raise ValueError(f"{options.model} was trained with --fit {own.fit}. Drop --fit.")
        return own
    if checkpoint is None:
        return own.suited_to(paths, options.fit)
    # Version 0.1.0 recorded none, and always cropped.
    return replace(own, **checkpoint.get("preprocessing", {"fit": "crop"}))
