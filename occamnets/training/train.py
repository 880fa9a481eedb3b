"""`occamnets train`: from labelled image files to a run folder."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from occamnets.data.dataset import check_images_open, labelled_images, read_splits
from occamnets.data.groups import Groups, groups_of
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import Splits, class_names, fingerprint, with_validation
from occamnets.inference.tuning import takes_channels_last
from occamnets.loss.occam_loss import OccamLoss
from occamnets.model import saving
from occamnets.model.recipe import Recipe
from occamnets.training.batches import LoadedBatches
from occamnets.training.hard_groups import infer_groups
from occamnets.training.loop import Trainer
from occamnets.training.models import build_occamnet, build_plain
from occamnets.training.objective import build_objective
from occamnets.training.options import Options
from occamnets.training.run import Run
from occamnets.training.run_writer import RunWriter, best_epoch, checkpoint_to_resume
from occamnets.training.validation import check_selection, validate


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
    checkpoint = checkpoint_to_resume(out, resume, overwrite) or {}
    splits = _training_splits(data, options.seed)
    check_selection(options.select, splits["val"])
    method = options.method_choice
    groups = groups_of(splits["train"]) if method.needs_groups and not options.jtt else None
    if checkpoint:
        options.check_resumes(checkpoint["options"], out)
        _check_same_data(checkpoint, splits, groups, out)
    paths = [sample.path for sample in splits["train"] + splits["val"]]
    check_images_open(paths, progress=accelerator.is_local_main_process)

    job = _Job(options, splits, class_names(splits), accelerator, workers)
    model, preprocessing, recipe = job.build_model(options.plain)
    state: dict[str, Any]
    source, state = "data", {"groups": groups and groups.numbers.tolist()}
    if method.needs_groups and groups is None:
        groups = Groups.of_two(checkpoint["hard"]) if checkpoint else job.infer_groups()
        source, state = "jtt", {"hard": groups.minority}
    run = Run(model, job.classes, preprocessing, asdict(options), {}, fingerprint(splits))
    run = replace(run, groups=groups and {"source": source, **groups.describe()})
    trainer = job.make_trainer(run, groups)
    if checkpoint:
        trainer.load_state_dict(checkpoint["trainer"])
    history, writer = checkpoint.get("history", []), RunWriter(run, recipe, out)

    overview = {
        "run": str(out),
        "classes": run.classes,
        "exits": [] if options.plain else run.occamnet.exit_names,
        "method": options.method,
        "groups": run.groups,
        "select": options.select,
        "train_images": len(splits["train"]),
        "validation_images": len(splits["val"]),
    }
    if accelerator.is_main_process:
        on_start(overview)
        writer.catch_up(history)
    while trainer.epochs_done < options.epochs:
        loss = trainer.train_epoch()
        if not math.isfinite(loss):
            raise ValueError(f"The loss became {loss}. Start again with a lower --lr.")
        figures = validate(run, splits["val"], options, workers, accelerator)
        history.append({"epoch": trainer.epochs_done, "loss": loss, **figures})
        if accelerator.is_main_process:
            writer.write_epoch(history, state | {"trainer": trainer.state_dict()})
            on_epoch(history[-1])
    accelerator.wait_for_everyone()
    return overview | {"validation": best_epoch(history), "history": history}


@dataclass(frozen=True)
class _Job:
    options: Options
    splits: Splits
    classes: list[str]
    accelerator: Accelerator
    workers: int

    def build_model(self, plain: bool) -> tuple[nn.Module, Preprocessing, Recipe]:
        options = self.options
        arguments: dict[str, Any] = {"pretrained": options.pretrained, "size": options.size}
        torch.manual_seed(options.seed)
        recipe: Recipe | None
        with self.accelerator.local_main_process_first():  # one download for each machine
            if plain:
                model, preprocessing, recipe = build_plain(
                    options.model, len(self.classes), **arguments
                )
            else:
                arguments.update(exits=options.exits, max_head_width=options.max_head_width)
                model, preprocessing = build_occamnet(options.model, len(self.classes), **arguments)
                recipe = saving.find_recipe(model)
        if recipe is None:
            raise ValueError(
                f"A saved {options.model} could not be rebuilt from its name, so the run would not "
                "open. Choose another model, or train this one in Python."
            )
        return model, options.training.adapt(preprocessing, options.pretrained), recipe

    def make_trainer(self, run: Run, groups: Groups | None) -> Trainer:
        options, training = self.options, self.options.training
        batches = self._batches(run.preprocessing)
        objective = build_objective(
            options.method_choice,
            run.model,
            None if options.plain else OccamLoss(tau_0=options.tau),
            groups,
            total_steps=options.epochs * len(batches),
            record_gate_targets=training.record_gate_targets,
        )
        return Trainer(
            run.model,
            objective,
            batches,
            training.schedule,
            self.accelerator,
            seed=options.seed,
            channels_last=takes_channels_last(run.model, run.preprocessing.size),
        )

    def infer_groups(self) -> Groups:
        plain, preprocessing, _ = self.build_model(plain=True)
        images = labelled_images(self.splits["train"], self.classes, preprocessing)
        return infer_groups(
            plain,
            self._batches(preprocessing),
            DataLoader(images, self.options.batch_size, num_workers=self.workers),
            self.options.training.schedule,
            self.accelerator,
            self.options.seed,
        )

    def _batches(self, preprocessing: Preprocessing) -> LoadedBatches:
        transform = partial(preprocessing.augmented, kind=self.options.training.augmentation)
        images = labelled_images(self.splits["train"], self.classes, transform)
        return LoadedBatches(
            images, self.options.batch_size, self.options.seed, self.accelerator, self.workers
        )


def _training_splits(data: Path, seed: int) -> Splits:
    splits = with_validation(read_splits(data, with_test=False), seed)
    if "train" not in splits:
        raise ValueError(f"{data} has no train split. Add one.")
    # A checkpoint knows images by position, and a list may be sorted anew before a resume.
    splits["train"].sort(key=lambda sample: sample.path)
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


def _check_same_data(
    checkpoint: dict[str, Any], splits: Splits, groups: Groups | None, out: Path
) -> None:
    same_groups = checkpoint.get("groups") == (groups and groups.numbers.tolist())
    if checkpoint["data"] != fingerprint(splits) or not same_groups:
        raise ValueError(
            f"{out} was started on other images, labels or groups. Resume with the same data, or "
            "choose another --out."
        )
