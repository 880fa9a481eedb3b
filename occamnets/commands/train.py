"""`occamnets train`: its options, and the choice among its ways to fit."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from occamnets._common.devices import default_workers, make_accelerator
from occamnets.commands import common
from occamnets.evaluation.photos import inherited_hashes
from occamnets.sources.names import names_a_folder
from occamnets.store.formats import SplitHashes
from occamnets.store.run import recorded_options
from occamnets.training.backprop import train_in_a_loop
from occamnets.training.frozen import balanced_samples, train_lwbc, train_refit
from occamnets.training.job import Job, claiming_together, training_splits
from occamnets.training.messages import describe_result
from occamnets.training.options import (
    LwbcOptions,
    Method,
    RefitOptions,
    Selection,
    TrainOptions,
    method_setting,
    options_to_train,
)
from occamnets.training.recipes import RecipeName
from occamnets.training.writer import checkpoint_to_resume

_FITS: dict[type, Callable[[Job[Any]], None]] = {
    TrainOptions: train_in_a_loop,
    RefitOptions: train_refit,
    LwbcOptions: train_lwbc,
}


def _of_method(help: str) -> Any:
    return typer.Option(min=0, help=help, show_default="the recipe's")


def _from_recipe(help: str, default: object, min: float = 0, max: float | None = None) -> Any:
    return typer.Option(min=min, max=max, help=help, show_default=f"{default}, or the recipe's")


@common.reads_data
def train(
    context: typer.Context,
    data: common.Data,
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help=f"{common.MODEL_HELP} For refit, also a run. For lwbc, also the folder of "
            "pretrain or of a plain run.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder to write.")],
    pretrained: common.Pretrained = False,
    size: common.Size = None,
    fit: common.Fit = None,
    exits: common.Exits = None,
    max_head_width: common.MaxHeadWidth = None,
    plain: Annotated[
        bool, typer.Option("--plain", help="Train the model with no exits, as a baseline.")
    ] = False,
    method: Annotated[
        Method,
        typer.Option(
            help="All but erm work against bias. Try refit first: it finds a shortcut, and fits "
            "the last layers to do without it."
        ),
    ] = "erm",
    strength: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="How far refit works against the shortcut. More costs accuracy on images like "
            "the training set's, and 0 is an ordinary fit.",
            show_default="1",
        ),
    ] = None,
    sd_decay: Annotated[float | None, _of_method("sd's penalty on large logits.")] = None,
    upweight_gamma: Annotated[
        float | None, _of_method("upweight weighs an image by its group's size to minus this.")
    ] = None,
    gdro_step: Annotated[
        float | None, _of_method("How fast gdro moves weight to the worst groups.")
    ] = None,
    pgi_weight: Annotated[float | None, _of_method("The weight of pgi's penalty.")] = None,
    balanced: Annotated[
        Path | None,
        typer.Option(
            metavar="DATA",
            help="More images for refit, in which the shortcut tells nothing of the class.",
        ),
    ] = None,
    jtt: Annotated[
        bool,
        typer.Option(
            "--jtt",
            help="Take the fifth of the images that a briefly trained model finds hardest as the "
            "minority group, even if DATA has groups.",
        ),
    ] = False,
    committee: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN",
            help="An lwbc run on DATA, whose committee gives the groups or else sample weights.",
        ),
    ] = None,
    members: Annotated[
        int | None, _from_recipe("The classifiers in lwbc's committee.", 30, min=1)
    ] = None,
    draws: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Images drawn for each of lwbc's members.",
            show_default="10 times the classes, or the recipe's",
        ),
    ] = None,
    features: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A cache of the frozen features for lwbc, refit or --recipe linear, which runs "
            "may share.",
            show_default="for lwbc, RUN/features.safetensors",
        ),
    ] = None,
    select: Annotated[
        Selection, typer.Option(help="The validation accuracy that chooses the epoch.")
    ] = "accuracy",
    recipe: Annotated[
        RecipeName | None,
        typer.Option(
            help="The optimiser, augmentation, size and the defaults below. linear fits "
            "only the last layers, at 320 px; pretrained trains convolutional exits on the frozen "
            "backbone; finetune trains every layer.",
            show_default="default; with --pretrained, linear, or pretrained for a debiasing loss",
        ),
    ] = None,
    epochs: Annotated[
        int | None, _from_recipe("Passes over the training images.", 10, min=1)
    ] = None,
    batch_size: Annotated[
        int | None, _from_recipe("Images in a batch, for each process.", 64, min=1)
    ] = None,
    lr: Annotated[float | None, _from_recipe("The peak learning rate.", 1e-3)] = None,
    weight_decay: Annotated[
        float | None, _from_recipe("How strongly the optimiser pulls the weights towards 0.", 0.01)
    ] = None,
    tau: Annotated[
        float | None,
        _from_recipe(
            "Learn the gates, the first to let out about this share of images whatever it costs.",
            "each exit opens as far as it loses next to nothing",
            max=1,
        ),
    ] = None,
    augment: Annotated[
        bool, typer.Option(help="Augment training images as the recipe does.")
    ] = True,
    seed: common.Seed = 0,
    precision: common.Precision = None,
    workers: common.Workers = default_workers(),
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Train an OccamNet or a plain model, and keep the epoch that validates best."""
    if context.args and not exits:
        raise typer.BadParameter(f"Unexpected arguments: {' '.join(context.args)}")
    if resume:  # their defaults may have changed since the run began
        started_with = recorded_options(out)
        recipe = recipe or started_with.get("recipe")
        size, lr = size or started_with.get("size"), started_with.get("lr") if lr is None else lr
    accelerator = make_accelerator(precision, device)
    several = accelerator.num_processes > 1
    options = options_to_train(
        recipe,
        {"resume": resume, "precision": precision, "several_processes": several},
        model=model,
        pretrained=pretrained,
        size=size,
        fit=fit,
        exits=common.comma_separated([*(exits or ()), *context.args]),
        max_head_width=max_head_width,
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        weight_decay=weight_decay,
        tau=tau,
        augment=augment,
        seed=seed,
        plain=plain,
        method=method,
        strength=method_setting(
            method,
            refit=strength,
            sd=sd_decay,
            upweight=upweight_gamma,
            gdro=gdro_step,
            pgi=pgi_weight,
        ),
        balanced=balanced and str(balanced),
        jtt=jtt,
        select=select,
        committee=committee and str(committee),
        members=members,
        draws=draws,
    )
    if features and isinstance(options, TrainOptions):
        raise ValueError(f"--method {method} has no use for --features. Drop it.")
    if features and (features.is_dir() or out.resolve().is_relative_to(features.resolve())):
        raise ValueError("--features names a file, such as features.safetensors, not a folder.")
    inherited = inherited_hashes(Path(model), data) if names_a_folder(model) else SplitHashes()
    if committee:
        inherited = inherited.union(inherited_hashes(committee, data))
    more = balanced_samples(data, balanced) if balanced else []
    divided = training_splits(data, seed, out, inherited, [sample.path for sample in more])
    job: Job[Any] = Job(
        data, *divided, more, out, cast(Any, options), accelerator, workers, features
    )
    with claiming_together(out, accelerator):
        job.checkpoint = checkpoint_to_resume(
            out, "trained model", resume=resume, overwrite=overwrite
        )
        _FITS[type(options)](job)
    if accelerator.is_main_process:
        common.show(job.to_dict(), describe_result(job), as_json)
    accelerator.end_training()
