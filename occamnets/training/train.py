"""`occamnets train`: from labelled image files to a run folder."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.utils.data import DataLoader

from occamnets.data.dataset import check_images_open, labelled_images, read_splits
from occamnets.data.samples import Sample, Splits, class_names, fingerprint, with_validation
from occamnets.evaluation.metrics import Evaluation, Outcomes, observe, summarize
from occamnets.inference.tuning import tuned_copy
from occamnets.loss.occam_loss import OccamLoss
from occamnets.model import saving
from occamnets.progress import with_progress
from occamnets.training.checkpoint import CHECKPOINT_FILE, read_checkpoint, write_checkpoint
from occamnets.training.loop import Schedule, Trainer
from occamnets.training.models import build_occamnet
from occamnets.training.run import (
    CURVE_FILE,
    RUN_FILE,
    Run,
    described_epoch,
    warn_if_exported,
    write_description,
)

_RUN_FILES = (CHECKPOINT_FILE, RUN_FILE, saving.CONFIG_FILE, saving.WEIGHTS_FILE)


@dataclass(frozen=True)
class Options:
    """What decides a run's result. Each field is the command's option of that name."""

    model: str
    pretrained: bool
    size: int | None
    exits: list[str] | None
    max_head_width: int | None
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    tau: float
    augment: bool
    seed: int


def train(
    data: Path,
    out: Path,
    options: Options,
    accelerator: Accelerator,
    *,
    resume: bool,
    overwrite: bool,
    workers: int,
    on_start: Callable[[dict[str, Any]], None],
    on_epoch: Callable[[dict[str, Any]], None],
) -> dict[str, Any]:
    """Keep in `out` the epoch that is best on validation data, and the state after the latest."""
    checkpoint = _checkpoint_to_resume(out, resume, overwrite)
    splits = _training_splits(data, options.seed)
    classes, data_fingerprint = class_names(splits), fingerprint(splits)
    if checkpoint:
        _check_same_run(checkpoint, options, data_fingerprint, out)
    paths = [sample.path for sample in splits["train"] + splits["val"]]
    check_images_open(paths, progress=accelerator.is_local_main_process)

    torch.manual_seed(options.seed)
    with accelerator.local_main_process_first():  # one download for each machine
        model, preprocessing = build_occamnet(
            options.model,
            len(classes),
            pretrained=options.pretrained,
            size=options.size,
            exits=options.exits,
            max_head_width=options.max_head_width,
        )
    recipe = saving.find_recipe(model)
    if recipe is None:
        raise ValueError(
            f"A saved {options.model} could not be rebuilt from its name, so the run would not "
            "open. Choose another model, or train this one in Python."
        )
    run = Run(model, classes, preprocessing, asdict(options), {}, data_fingerprint)
    transform = preprocessing.augmented if options.augment else preprocessing
    trainer = Trainer(
        model,
        OccamLoss(tau_0=options.tau),
        labelled_images(splits["train"], classes, transform),
        Schedule(
            options.epochs, options.batch_size, options.lr, options.weight_decay, options.seed
        ),
        accelerator,
        workers,
        channels_last=tuned_copy(model).channels_last,
    )
    history: list[dict[str, Any]] = []
    if checkpoint:
        trainer.load_state_dict(checkpoint["trainer"])
        history = checkpoint["history"]

    overview = {
        "run": str(out),
        "classes": classes,
        "exits": model.exit_names,
        "train_images": len(splits["train"]),
        "validation_images": len(splits["val"]),
    }
    if accelerator.is_main_process:
        on_start(overview)

    def keep_if_best() -> None:
        if accelerator.is_main_process and history and history[-1] is _best(history):
            saving.write(model, out, recipe)
            write_description(replace(run, validation=history[-1]), out)
            warn_if_exported(out)
            if (out / CURVE_FILE).exists():
                (out / CURVE_FILE).unlink()
                warnings.warn("The new weights are not calibrated. Calibrate again.", stacklevel=2)

    # Killed between its checkpoint and its model? Else leave the model, which may be calibrated.
    if history and described_epoch(out) != history[-1]:
        keep_if_best()
    while trainer.epochs_done < options.epochs:
        loss = trainer.train_epoch()
        if not math.isfinite(loss):
            raise ValueError(f"The loss became {loss}. Start again with a lower --lr.")
        scores = _validate(run, splits["val"], options.batch_size, workers, accelerator)
        history.append(
            {
                "epoch": trainer.epochs_done,
                "loss": loss,
                "accuracy": scores.accuracy,
                "exit_rates": list(scores.exit_rates),
            }
        )
        if accelerator.is_main_process:
            state = {"options": run.options, "data": data_fingerprint, "history": history}
            write_checkpoint(out, state | {"trainer": trainer.state_dict()})
            keep_if_best()
            on_epoch(history[-1])
    accelerator.wait_for_everyone()
    return overview | {"validation": _best(history), "history": history}


def _best(history: list[dict[str, Any]]) -> dict[str, Any]:
    return max(reversed(history), key=lambda epoch: epoch["accuracy"])  # the later of equals


def _checkpoint_to_resume(out: Path, resume: bool, overwrite: bool) -> dict[str, Any] | None:
    if resume and overwrite:
        raise ValueError("--resume continues a run and --overwrite replaces it. Choose one.")
    if resume and (out / CHECKPOINT_FILE).exists():
        return read_checkpoint(out)
    if not overwrite and any((out / name).exists() for name in _RUN_FILES):
        other_way = f"It has no {CHECKPOINT_FILE} to resume from." if resume else "Or --resume it."
        raise FileExistsError(
            f"{out} already holds a run. Choose another --out, or replace it with --overwrite. "
            f"{other_way}"
        )
    existing = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ValueError(
            f"{existing} is not a folder that can be written to. Choose another --out."
        )
    return None


def _training_splits(data: Path, seed: int) -> Splits:
    splits = with_validation(read_splits(data, with_test=False), seed)
    if "train" not in splits:
        raise ValueError(f"{data} has no train split. Add one.")
    trained = class_names({"train": splits["train"]})
    if len(trained) < 2:
        raise ValueError(
            f"{data} has only one class to train on, {trained[0]!r}. Training needs at least "
            "two classes: give the folder that holds all the class folders."
        )
    if untrained := sorted(set(class_names(splits)) - set(trained)):
        warnings.warn(f"These classes have no training images: {untrained}.", stacklevel=2)
    if both := {s.path for s in splits["train"]} & {s.path for s in splits["val"]}:
        warnings.warn(
            f"{len(both)} image(s) are listed under both train and val, such as {min(both)}, so "
            "validation accuracy will be too high.",
            stacklevel=2,
        )
    return splits


def _check_same_run(checkpoint: dict[str, Any], options: Options, data: int, out: Path) -> None:
    for name, started_with in checkpoint["options"].items():
        if name != "epochs" and started_with != getattr(options, name):
            raise ValueError(
                f"{out} was started with --{name.replace('_', '-')} = {started_with}, not "
                f"{getattr(options, name)}. Resume with the same options; only --epochs may change."
            )
    if checkpoint["data"] != data:
        raise ValueError(
            f"{out} was started on other images or labels. Resume with the same data, or choose "
            "another --out."
        )


def _validate(
    run: Run, samples: Sequence[Sample], batch_size: int, workers: int, accelerator: Accelerator
) -> Evaluation:
    share = samples[accelerator.process_index :: accelerator.num_processes]
    dataset = labelled_images(share, run.classes, run.preprocessing)
    batches = with_progress(
        DataLoader(dataset, batch_size, num_workers=workers),
        "Validating",
        show=accelerator.is_local_main_process,
    )
    return summarize(Outcomes.join(gather_object([observe(run.model, batches)])))
