"""Train a model by backpropagation, with any debiasing loss and the groups that it needs."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor, nn

from occamnets._common.display import with_progress
from occamnets._common.inputs import Groups
from occamnets._common.probe import classifier_of
from occamnets.data.dataset import labelled_images
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import groups_of
from occamnets.debias import jtt_groups
from occamnets.debias.features import Replay
from occamnets.model.blueprint import Blueprint
from occamnets.model.loss import OccamLoss
from occamnets.model.net import OccamNet
from occamnets.sources.names import build_occamnet, build_plain
from occamnets.sources.saved import load_run
from occamnets.store.formats import read_hashes
from occamnets.store.model import find_blueprint
from occamnets.store.run import consensus_on
from occamnets.training.job import Checkpoint, takes_channels_last
from occamnets.training.loop import LoadedBatches, Objective, Schedule, Trainer, build_objective
from occamnets.training.options import RECIPES, Options, TrainingRecipe
from occamnets.training.supervised import Epoch, SupervisedJob


def train_by_backprop(
    job: SupervisedJob, on_start: Callable[[], None], on_epoch: Callable[[Epoch], None]
) -> None:
    """Train for the epochs that remain, and save after each. The main process calls the hooks."""
    options, checkpoint = job.options, job.checkpoint
    if options.committee and Path(options.committee).resolve() == job.out.resolve():
        raise ValueError(
            f"{job.out} holds the committee that this run needs. Choose another --out."
        )
    if checkpoint and options.tau is None:  # earlier releases had a number by default
        options.tau = checkpoint["options"]["tau"]
    trainer, saved_groups = _prepare(job)
    if checkpoint:
        trainer.load_state_dict(checkpoint["trainer"])
        job.history = [Epoch(**epoch) for epoch in checkpoint["history"]]
    if job.accelerator.is_main_process:
        if checkpoint:
            job.restore(checkpoint)
        on_start()
    for loss in job.epochs(trainer):
        epoch = job.validate(trainer.epochs_done, loss)
        if job.accelerator.is_main_process:
            job.write_epoch(job.checkpoint_of(trainer) | saved_groups)
            on_epoch(epoch)


def infer_groups(
    plain: nn.Module,
    batches: LoadedBatches,
    in_order: Iterable[Any],
    schedule: Schedule,
    accelerator: Accelerator,
    seed: int,
) -> Groups:
    """Infer groups by JTT: train `plain` for an epoch, and set apart its hardest fifth of images.

    `in_order` holds the images of `batches`, unshuffled and not augmented.
    """
    brief = replace(schedule, epochs=1, milestones=schedule.milestones and ())
    objective = Objective(nn.CrossEntropyLoss())
    trainer = Trainer(plain, objective, batches, brief, accelerator, seed=seed, channels_last=False)
    trainer.train_epoch("Finding groups, epoch")
    accelerator.free_memory()
    hard = jtt_groups(plain, with_progress(in_order, "Ranking", accelerator.is_local_main_process))
    if not hard.any():
        warnings.warn("There are too few images for a hard group, so all are in one.", stacklevel=2)
    return Groups.of_two(broadcast(hard.to(accelerator.device)).bool().cpu())


def _prepare(job: SupervisedJob) -> tuple[Trainer, Checkpoint]:
    """Return the trainer, and what each checkpoint records of the groups or sample weights."""
    options, checkpoint, recipe = job.options, job.checkpoint, _recipe(job.options)
    method = recipe.method(options.method, options.plain, options.strength)
    source, groups, weights = _known_groups_or_weights(job, method.needs_groups)
    per_image = groups.numbers if groups else weights
    saved_groups: Checkpoint = {"groups": None if per_image is None else per_image.tolist()}
    if checkpoint:
        same_data = checkpoint.get("groups") == saved_groups["groups"]
        with suppress(ValueError):  # a damaged record is written again
            # Files may have changed under the same names, which the fingerprint does not show.
            before = read_hashes(job.out).train
            same_data &= not before & job.hashes.val
            job.hashes = job.hashes._replace(train=job.hashes.train | before)
        job.check_resumes(checkpoint, same_data)
    model, preprocessing, blueprint = _build_model(job, options.plain)
    if checkpoint:  # before it is parallelised, since that may change its last exit
        model.load_state_dict(checkpoint["trainer"]["model"])
    job.start(model, preprocessing, blueprint)

    if method.needs_groups and groups is None:
        groups = Groups.of_two(checkpoint["hard"]) if checkpoint else _jtt_groups(job, recipe)
        source, saved_groups = "jtt", {"hard": groups.minority}
    job.run = replace(job.run, groups=groups and {"source": source, **groups.describe()})
    replay = _replay(job, recipe)
    batches = job.shuffled(replay.rows, workers=0) if replay else _augmented(job, recipe)
    objective = build_objective(
        method,
        model,
        None if options.plain else OccamLoss(tau_0=options.tau),
        groups,
        weights=weights,
        total_steps=options.epochs * len(batches),
        record_gate_targets=recipe.tau is not None,
    )
    trainer = Trainer(
        model,
        objective,
        batches,
        recipe.schedule,
        job.accelerator,
        seed=options.seed,
        channels_last=takes_channels_last(model, job.preprocessing.size),
        last_layers=replay,
    )
    return trainer, saved_groups


def _recipe(options: Options) -> TrainingRecipe:
    """Return the named recipe, with the run's own schedule and choice of augmentation."""
    named = RECIPES[options.recipe]
    schedule = replace(
        named.schedule, epochs=options.epochs, lr=options.lr, weight_decay=options.weight_decay
    )
    augmentation = named.augmentation if options.augment else "none"
    return replace(named, schedule=schedule, augmentation=augmentation)


def _known_groups_or_weights(
    job: SupervisedJob, needs_groups: bool
) -> tuple[str, Groups | None, Tensor | None]:
    """Return their source, and the groups or the sample weights. JTT's groups come later."""
    folder, samples = job.options.committee, job.splits["train"]
    if folder is None:
        uses_jtt = job.options.jtt or "hard" in (job.checkpoint or ())
        return "data", groups_of(samples) if needs_groups and not uses_jtt else None, None
    committee = load_run(folder).committee
    if committee is None:
        raise ValueError(f"{folder} has no committee. Train it with --method lwbc.")
    consensus = consensus_on(samples, job.data.path, committee)
    if not needs_groups:
        return "committee", None, consensus.weights
    if len(consensus.groups.unique()) == 1:
        warnings.warn("The committee puts all of the images in one group.", stacklevel=2)
    return "committee", Groups.of_two(consensus.groups.bool()), None


def _build_model(job: SupervisedJob, plain: bool) -> tuple[nn.Module, Preprocessing, Blueprint]:
    options, count, recipe = job.options, len(job.classes), _recipe(job.options)
    arguments: dict[str, Any] = {"pretrained": options.pretrained, "size": options.size}
    torch.manual_seed(options.seed)
    blueprint: Blueprint | None
    with job.accelerator.local_main_process_first():  # one download for each machine
        if plain:
            model, preprocessing, blueprint = build_plain(options.model, count, **arguments)
        else:
            arguments.update(exits=options.exits, max_head_width=options.max_head_width)
            if recipe.freeze_backbone:  # a new head learns more than one layer can
                arguments.update(keep_head=False)
            model, preprocessing = build_occamnet(options.model, count, **arguments)
            blueprint = find_blueprint(model)
    if blueprint is None:
        raise ValueError(
            f"A saved {options.model} could not be rebuilt from its name, so the run would not "
            "open. Choose another model, or train this one in Python."
        )
    if recipe.freeze_backbone and plain:
        model.requires_grad_(False).register_forward_pre_hook(_stay_in_eval_mode)
        classifier_of(model)[1].requires_grad_()
    elif recipe.freeze_backbone:
        cast(OccamNet, model).freeze_backbone()
    if recipe.whole_images:
        preprocessing = replace(preprocessing, crop_share=1.0)
        if not options.pretrained:  # published weights need their own normalisation
            preprocessing = replace(preprocessing, mean=(0, 0, 0), std=(1, 1, 1))
    return model, preprocessing, blueprint


def _stay_in_eval_mode(model: nn.Module, _: Any) -> None:
    model.eval()


def _jtt_groups(job: SupervisedJob, recipe: TrainingRecipe) -> Groups:
    plain, seed = _build_model(job, plain=True)[0], job.options.seed
    batches, in_order = _augmented(job, recipe), job.in_order(job.splits["train"])
    return infer_groups(plain, batches, in_order, recipe.schedule, job.accelerator, seed)


def _replay(job: SupervisedJob, recipe: TrainingRecipe) -> Replay | None:
    """Compute a frozen backbone's features once, if several epochs would each get the same ones."""
    done = job.checkpoint["trainer"]["epochs_done"] if job.checkpoint else 0
    is_fixed = recipe.freeze_backbone and recipe.augmentation == "none"
    if not is_fixed or job.options.epochs - done <= 1 or job.accelerator.num_processes > 1:
        return None
    samples, model = job.splits["train"], job.run.model.to(job.accelerator.device)
    return Replay.of(model, job.in_order(samples), job.labels_of(samples), job.preprocessing.size)


def _augmented(job: SupervisedJob, recipe: TrainingRecipe) -> LoadedBatches:
    transform = partial(job.preprocessing.augmented, kind=recipe.augmentation)
    return job.shuffled(labelled_images(job.splits["train"], job.classes, transform), job.workers)
