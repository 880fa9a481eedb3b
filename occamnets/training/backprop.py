"""`occamnets train` by backpropagation, which keeps the best epoch and the latest's state."""

from __future__ import annotations

import math
import warnings
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.inputs import Groups
from occamnets.backends.pytorch import takes_channels_last
from occamnets.data.dataset import labelled_images
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import (
    DataSource,
    Sample,
    groups_of,
)
from occamnets.model.blueprint import Blueprint
from occamnets.model.loss import OccamLoss
from occamnets.sources.names import build_occamnet, build_plain, freeze_backbone
from occamnets.sources.saved import load_run
from occamnets.store.formats import read_hashes
from occamnets.store.model import find_blueprint
from occamnets.store.run import consensus_on
from occamnets.training.job import Job
from occamnets.training.jtt import infer_groups
from occamnets.training.loop import LoadedBatches, Trainer
from occamnets.training.messages import say_epoch, say_start
from occamnets.training.objective import build_objective
from occamnets.training.options import TrainOptions, check_resumes
from occamnets.training.replay import Replay
from occamnets.training.writer import Checkpoint, Epoch, RunWriter


def train_in_a_loop(job: Job[TrainOptions]) -> None:
    checkpoint, is_writer = job.checkpoint, job.accelerator.is_main_process
    if job.options.committee and Path(job.options.committee).resolve() == job.out.resolve():
        raise ValueError(
            f"{job.out} holds the committee that this run needs. Choose another --out."
        )
    if checkpoint and job.options.tau is None:  # earlier releases had numbers by default
        job.options = replace(job.options, tau=checkpoint["options"]["tau"])
    trainer, writer, state = _prepare(job)
    job.history = [Epoch(**epoch) for epoch in checkpoint["history"]] if checkpoint else []
    if is_writer:
        if checkpoint:
            writer.restore(job.history, checkpoint)
        say_start(job)
    while trainer.epochs_done < job.options.epochs:
        loss = trainer.train_epoch()
        if not math.isfinite(loss):
            raise ValueError(f"The loss became {loss}. Start again with a lower --lr.")
        job.validate(trainer.epochs_done, loss)
        if is_writer:
            writer.write_epoch(job.history, state | {"trainer": trainer.state_dict()})
            say_epoch(job.history[-1])


def _prepare(job: Job[TrainOptions]) -> tuple[Trainer, RunWriter, Checkpoint]:
    """With what each checkpoint must keep of the groups. Quick checks come before slow work."""
    options, checkpoint = job.options, job.checkpoint
    jtt = options.jtt or "hard" in (checkpoint or ())
    source, groups, weights = _known_emphasis(options, job.data, job.splits["train"], jtt)
    emphasis = groups.numbers if groups else weights
    state: Checkpoint = {"groups": None if emphasis is None else emphasis.tolist()}
    if checkpoint:
        started_on = checkpoint["data"], checkpoint.get("groups")
        same_data = started_on == (job.fingerprint, state["groups"])
        with suppress(ValueError):  # a damaged record is written again
            # Files may have changed under the same names, which the fingerprint does not show.
            before = read_hashes(job.out).train
            same_data &= not before & job.hashes.val
            job.hashes = job.hashes._replace(train=job.hashes.train | before)
        check_resumes(options, checkpoint, job.out, same_data)
    model, preprocessing, blueprint = _build_model(job, options.plain)
    if checkpoint:  # before it is parallelised, since that may change its last exit
        model.load_state_dict(checkpoint["trainer"]["model"])
    job.start(model, preprocessing)

    if options.method_choice.needs_groups and groups is None:
        groups = Groups.of_two(checkpoint["hard"]) if checkpoint else _infer_groups(job)
        source, state = "jtt", {"hard": groups.minority}
    job.run = replace(job.run, groups=groups and {"source": source, **groups.describe()})
    epochs_left = options.epochs - (checkpoint["trainer"]["epochs_done"] if checkpoint else 0)
    trainer = _make_trainer(job, groups, weights, _replay(job) if epochs_left > 1 else None)
    if checkpoint:
        trainer.load_state_dict(checkpoint["trainer"])
    return trainer, job.writer(blueprint), state | {"preprocessing": asdict(job.run.preprocessing)}


def _build_model(job: Job[TrainOptions], plain: bool) -> tuple[nn.Module, Preprocessing, Blueprint]:
    options, count = job.options, len(job.classes)
    arguments: dict[str, Any] = {"pretrained": options.pretrained, "size": options.size}
    torch.manual_seed(options.seed)
    blueprint: Blueprint | None
    with job.accelerator.local_main_process_first():  # one download for each machine
        if plain:
            model, preprocessing, blueprint = build_plain(options.model, count, **arguments)
        else:
            arguments.update(exits=options.exits, max_head_width=options.max_head_width)
            if job.frozen:  # a new head learns more than one layer can
                arguments.update(keep_head=False)
            model, preprocessing = build_occamnet(options.model, count, **arguments)
            blueprint = find_blueprint(model)
    if blueprint is None:
        raise ValueError(
            f"A saved {options.model} could not be rebuilt from its name, so the run would not "
            "open. Choose another model, or train this one in Python."
        )
    if job.frozen:
        freeze_backbone(model)
    return model, options.training.adapt(preprocessing, options.pretrained), blueprint


def _replay(job: Job[TrainOptions]) -> Replay | None:
    """Where each epoch would compute the same features again."""
    is_fixed = job.frozen and job.options.training.augmentation == "none"
    if not is_fixed or job.accelerator.num_processes > 1:
        return None
    samples, model = job.splits["train"], job.run.model.to(job.accelerator.device)
    labels = torch.tensor([job.classes.index(sample.label) for sample in samples])
    return Replay.of(model, job.in_order(samples), labels, job.run.preprocessing.size)


def _make_trainer(
    job: Job[TrainOptions], groups: Groups | None, weights: Tensor | None, replay: Replay | None
) -> Trainer:
    options, model = job.options, job.run.model
    batches = (
        LoadedBatches(replay.rows, options.batch_size, options.seed, job.accelerator)
        if replay
        else _augmented(job)
    )
    objective = build_objective(
        options.method_choice,
        model,
        None if options.plain else OccamLoss(tau_0=options.tau),
        groups,
        weights=weights,
        total_steps=options.epochs * len(batches),
        record_gate_targets=options.training.record_gate_targets,
    )
    return Trainer(
        model,
        objective,
        batches,
        options.training.schedule,
        job.accelerator,
        seed=options.seed,
        channels_last=takes_channels_last(model, job.run.preprocessing.size),
        last_layers=replay.last_layers if replay else None,
    )


def _infer_groups(job: Job[TrainOptions]) -> Groups:
    plain, _, _ = _build_model(job, plain=True)
    in_order, schedule = job.in_order(job.splits["train"]), job.options.training.schedule
    return infer_groups(
        plain, _augmented(job), in_order, schedule, job.accelerator, job.options.seed
    )


def _augmented(job: Job[TrainOptions]) -> LoadedBatches:
    options = job.options
    transform = partial(job.run.preprocessing.augmented, kind=options.training.augmentation)
    images = labelled_images(job.splits["train"], job.classes, transform)
    return LoadedBatches(images, options.batch_size, options.seed, job.accelerator, job.workers)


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
