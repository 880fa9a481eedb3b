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
from torch import Tensor, nn
from torch.utils.data import DataLoader

from occamnets.commands.splits import training_splits
from occamnets.commands.train.trained import Plan, Trained, claiming_together, run_preprocessing
from occamnets.data.dataset import check_images_open, labelled_images
from occamnets.data.groups import Groups, groups_of
from occamnets.data.images import image_hashes
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import DataSource, Sample, Splits, class_names, fingerprint
from occamnets.inference.runtimes.tuning import takes_channels_last
from occamnets.loss.occam_loss import OccamLoss
from occamnets.model import saving
from occamnets.model.blueprint import Blueprint
from occamnets.runs.checkpoint import Checkpoint, checkpoint_to_resume
from occamnets.runs.findings import consensus_on
from occamnets.runs.run import Run, describe_data, load_run
from occamnets.runs.writer import Epoch, RunWriter, check_room_to_train
from occamnets.training.batches import LoadedBatches
from occamnets.training.hard_groups import infer_groups
from occamnets.training.loop import Trainer
from occamnets.training.models import build_occamnet, build_plain, freeze_backbone
from occamnets.training.objective import build_objective
from occamnets.training.options import TrainOptions, check_resumes
from occamnets.training.replay import Replay
from occamnets.training.validation import Selector


def train(
    data: DataSource,
    out: Path,
    options: TrainOptions,
    accelerator: Accelerator,
    *,
    resume: bool,
    overwrite: bool,
    workers: int,
    on_start: Callable[[Plan], None],
    on_epoch: Callable[[Epoch], None],
) -> Trained:
    """Keep in `out` the epoch that is best on validation data, and the state after the latest."""
    if options.committee and Path(options.committee).resolve() == out.resolve():
        raise ValueError(f"{out} holds the committee that this run needs. Choose another --out.")
    splits = training_splits(data, options.seed, out)
    selector = Selector(options.select, splits)
    with claiming_together(out, accelerator):
        checkpoint = checkpoint_to_resume(out, "trained model", resume=resume, overwrite=overwrite)
        if checkpoint and options.tau is None:  # earlier releases had numbers by default
            options = replace(options, tau=checkpoint["options"]["tau"])
        job = _Job(options, splits, class_names(splits), accelerator, workers)
        trainer, writer, state = _prepare(job, data, out, checkpoint)
        plan = Plan(writer.run, splits, out, options.training.freeze_backbone)
        history = [Epoch(**epoch) for epoch in checkpoint["history"]] if checkpoint else []
        if accelerator.is_main_process:
            if checkpoint:
                writer.restore(history, checkpoint)
            on_start(plan)
        while trainer.epochs_done < options.epochs:
            loss = trainer.train_epoch()
            if not math.isfinite(loss):
                raise ValueError(f"The loss became {loss}. Start again with a lower --lr.")
            outcomes = selector.validate(plan.run, options.batch_size, workers, accelerator)
            history.append(selector.score(trainer.epochs_done, outcomes, loss))
            if accelerator.is_main_process:
                writer.write_epoch(history, state | {"trainer": trainer.state_dict()})
                on_epoch(history[-1])
    return Trained(plan, history)


def _prepare(
    job: _Job, data: DataSource, out: Path, checkpoint: Checkpoint | None
) -> tuple[Trainer, RunWriter, Checkpoint]:
    """With what each checkpoint must keep of the groups. Quick checks come before slow work."""
    options, splits = job.options, job.splits
    jtt = options.jtt or "hard" in (checkpoint or ())
    source, groups, weights = _known_emphasis(options, data, splits["train"], jtt)
    emphasis = groups.numbers if groups else weights
    state: Checkpoint = {"groups": None if emphasis is None else emphasis.tolist()}
    if checkpoint:
        started_on = checkpoint["data"], checkpoint.get("groups")
        same_data = started_on == (fingerprint(splits), state["groups"])
        check_resumes(options, checkpoint, out, same_data)
    model, preprocessing, blueprint = job.build_model(options.plain)
    if checkpoint:  # before it is parallelised, since that may change its last exit
        model.load_state_dict(checkpoint["trainer"]["model"])
    if job.accelerator.is_main_process:
        check_room_to_train(model, out)
    paths = [sample.path for sample in splits["train"] + splits["val"]]
    check_images_open(paths, progress=job.accelerator.is_local_main_process)
    preprocessing = run_preprocessing(preprocessing, options, paths, checkpoint)

    if options.method_choice.needs_groups and groups is None:
        groups = (
            Groups.of_two(checkpoint["hard"]) if checkpoint else job.infer_groups(preprocessing)
        )
        source, state = "jtt", {"hard": groups.minority}
    run = Run(model, job.classes, preprocessing, asdict(options), {}, fingerprint(splits))
    run = replace(run, data=describe_data(data, splits, out))
    run = replace(run, groups=groups and {"source": source, **groups.describe()})
    epochs_left = options.epochs - (checkpoint["trainer"]["epochs_done"] if checkpoint else 0)
    trainer = job.make_trainer(run, groups, weights, job.replay(run) if epochs_left > 1 else None)
    if checkpoint:
        trainer.load_state_dict(checkpoint["trainer"])
    is_writer = job.accelerator.is_main_process
    hashes = image_hashes([sample.path for sample in splits["train"]]) if is_writer else []
    return (
        trainer,
        RunWriter(run, blueprint, out, hashes),
        state | {"preprocessing": asdict(preprocessing)},
    )


@dataclass(frozen=True)
class _Job:
    options: TrainOptions
    splits: Splits
    classes: list[str]
    accelerator: Accelerator
    workers: int

    def build_model(self, plain: bool) -> tuple[nn.Module, Preprocessing, Blueprint]:
        options = self.options
        arguments: dict[str, Any] = {"pretrained": options.pretrained, "size": options.size}
        torch.manual_seed(options.seed)
        blueprint: Blueprint | None
        with self.accelerator.local_main_process_first():  # one download for each machine
            if plain:
                model, preprocessing, blueprint = build_plain(
                    options.model, len(self.classes), **arguments
                )
            else:
                arguments.update(exits=options.exits, max_head_width=options.max_head_width)
                if options.training.freeze_backbone:  # a new head learns more than one layer can
                    arguments.update(keep_head=False)
                model, preprocessing = build_occamnet(options.model, len(self.classes), **arguments)
                blueprint = saving.find_blueprint(model)
        if blueprint is None:
            raise ValueError(
                f"A saved {options.model} could not be rebuilt from its name, so the run would not "
                "open. Choose another model, or train this one in Python."
            )
        if options.training.freeze_backbone:
            freeze_backbone(model)
        return model, options.training.adapt(preprocessing, options.pretrained), blueprint

    def replay(self, run: Run) -> Replay | None:
        """Where each epoch would compute the same features again."""
        training, accelerator = self.options.training, self.accelerator
        is_fixed = training.freeze_backbone and training.augmentation == "none"
        if not is_fixed or accelerator.num_processes > 1:
            return None
        labels = torch.tensor([self.classes.index(sample.label) for sample in self.splits["train"]])
        model, images = run.model.to(accelerator.device), self._in_order(run.preprocessing)
        return Replay.of(model, images, labels, run.preprocessing.size)

    def make_trainer(
        self, run: Run, groups: Groups | None, weights: Tensor | None, replay: Replay | None
    ) -> Trainer:
        options, training = self.options, self.options.training
        batches = (
            LoadedBatches(replay.rows, options.batch_size, options.seed, self.accelerator)
            if replay
            else self._batches(run.preprocessing)
        )
        objective = build_objective(
            options.method_choice,
            run.model,
            None if options.plain else OccamLoss(tau_0=options.tau),
            groups,
            weights=weights,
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
            last_layers=replay.last_layers if replay else None,
        )

    def infer_groups(self, preprocessing: Preprocessing) -> Groups:
        plain, _, _ = self.build_model(plain=True)
        return infer_groups(
            plain,
            self._batches(preprocessing),
            self._in_order(preprocessing),
            self.options.training.schedule,
            self.accelerator,
            self.options.seed,
        )

    def _in_order(self, preprocessing: Preprocessing) -> DataLoader[Any]:
        images = labelled_images(self.splits["train"], self.classes, preprocessing)
        return DataLoader(images, self.options.batch_size, num_workers=self.workers)

    def _batches(self, preprocessing: Preprocessing) -> LoadedBatches:
        transform = partial(preprocessing.augmented, kind=self.options.training.augmentation)
        images = labelled_images(self.splits["train"], self.classes, transform)
        return LoadedBatches(
            images, self.options.batch_size, self.options.seed, self.accelerator, self.workers
        )


def _known_emphasis(
    options: TrainOptions, data: DataSource, samples: list[Sample], jtt: bool
) -> tuple[str, Groups | None, Tensor | None]:
    """Where they come from, and the groups or else the sample weights, unless JTT is to tell."""
    needs_groups = options.method_choice.needs_groups
    if options.committee is None:
        return "data", groups_of(samples) if needs_groups and not jtt else None, None
    findings = load_run(options.committee).committee
    if findings is None:
        raise ValueError(f"{options.committee} has no committee. Train it with --method lwbc.")
    consensus = consensus_on(samples, data.path, findings)
    if not needs_groups:
        return "committee", None, consensus.weights
    if len(consensus.groups.unique()) == 1:
        warnings.warn("The committee puts all of the images in one group.", stacklevel=2)
    return "committee", Groups.of_two(consensus.groups.bool()), None
