"""`occamnets train` and `occamnets pretrain`: their options, and what they print."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import typer

from occamnets._common.devices import default_workers, make_accelerator
from occamnets._common.display import note
from occamnets.commands import common
from occamnets.data.samples import GROUP_SOURCES, DataSource
from occamnets.data.spelling import abridged
from occamnets.evaluation.result import image_count
from occamnets.model.net import OccamNet
from occamnets.training.backprop import train_by_backprop
from occamnets.training.frozen import train_lwbc, train_refit
from occamnets.training.job import Job
from occamnets.training.loop import MethodName
from occamnets.training.options import RECIPE_NAMES, RECIPES, options_of, train_options
from occamnets.training.supervised import Epoch, SupervisedJob

Method = Literal[MethodName, "lwbc", "refit"]
Selection = Literal["accuracy", "class-balanced", "group-balanced", "conflicting", "worst-group"]


def _of_method(help: str) -> Any:
    return typer.Option(min=0, help=help, show_default="the recipe's")


def _from_recipe(help: str, default: object, min: float = 0, max: float | None = None) -> Any:
    return typer.Option(min=min, max=max, help=help, show_default=f"{default}, or the recipe's")


def train(
    context: typer.Context,
    data: common.Data,
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help=f"{common.MODEL_HELP} refit also takes a saved folder, and lwbc the folder of "
            "`pretrain` or of a plain run.",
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
            help="erm is ordinary training, and the others are debiasing methods. Try refit first: "
            "it finds a shortcut, and retrains the last layers to do without it."
        ),
    ] = "erm",
    strength: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="How strongly refit corrects for the shortcut. Higher values cost in-distribution "
            "accuracy, and 0 is an ordinary fit.",
            show_default="1",
        ),
    ] = None,
    sd_decay: Annotated[
        float | None, _of_method("The weight of spectral decoupling's penalty on logits.")
    ] = None,
    upweight_gamma: Annotated[
        float | None,
        _of_method("upweight gives each image the weight (its group's size) ** -gamma."),
    ] = None,
    gdro_step: Annotated[
        float | None, _of_method("The step size of Group DRO's group weights.")
    ] = None,
    pgi_weight: Annotated[float | None, _of_method("The weight of PGI's penalty.")] = None,
    balanced: Annotated[
        Path | None,
        typer.Option(
            metavar="DATA",
            help="A group-balanced set for refit, in which the shortcut does not predict the "
            "class.",
        ),
    ] = None,
    jtt: Annotated[
        bool,
        typer.Option(
            "--jtt",
            help="Infer the groups as Just Train Twice does, even if DATA has some: the 20% of "
            "images on which a briefly trained model has the highest loss are the minority.",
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
        int | None, _from_recipe("The number of classifiers in lwbc's committee.", 30, min=1)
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
        Selection, typer.Option(help="The validation score by which the best epoch is chosen.")
    ] = "accuracy",
    recipe: Annotated[
        Literal[RECIPE_NAMES] | None,  # type: ignore[valid-type]
        typer.Option(
            help="A named set of training settings. linear fits only the last layers, at 320 px; "
            "pretrained trains convolutional exits on the frozen backbone; finetune trains every "
            "layer.",
            show_default="default; with --pretrained, linear, or pretrained for a debiasing loss",
        ),
    ] = None,
    epochs: Annotated[int | None, _from_recipe("The number of epochs.", 10, min=1)] = None,
    batch_size: Annotated[
        int | None, _from_recipe("Images in a batch, for each process.", 64, min=1)
    ] = None,
    lr: Annotated[float | None, _from_recipe("The peak learning rate.", 1e-3)] = None,
    weight_decay: Annotated[float | None, _from_recipe("The weight decay.", 0.01)] = None,
    tau: Annotated[
        float | None,
        _from_recipe(
            "Train the paper's learned gates. The first lets about this share of the images leave, "
            "whatever that costs in accuracy.",
            "thresholds that lose almost no accuracy",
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
) -> common.Result | None:
    """Train an OccamNet or a plain model, and keep the epoch that validates best."""
    arguments = dict(locals())
    if context.args and not exits:
        raise typer.BadParameter(f"Unexpected arguments: {' '.join(context.args)}")
    arguments["exits"] = common.comma_separated([*(exits or ()), *context.args])
    arguments.update(balanced=balanced and str(balanced), committee=committee and str(committee))
    accelerator = make_accelerator(precision, device)
    options = train_options(arguments, several_processes=accelerator.num_processes > 1)
    more = common.read_like(data, balanced)
    job = SupervisedJob(options, data, out, accelerator, workers, features, more)
    on_start = partial(_say_start, job)
    with job.claiming("trained model", resume, overwrite):
        if method == "lwbc":
            train_lwbc(job, on_start)
        elif options.recipe == "linear":
            train_refit(job, on_start)
        else:
            train_by_backprop(job, on_start, lambda e: note(f"Epoch {e.epoch}: {_figures(e)}"))
    accelerator.end_training()
    return (_summary(job), _describe_result(job)) if accelerator.is_main_process else None


def pretrain(
    data: Annotated[
        DataSource,
        typer.Argument(
            metavar="DATA",
            help="Images at any depth or, if it has splits, its training images.",
        ),
    ],
    model: Annotated[str, typer.Option(metavar="NAME", help=common.MODEL_HELP)],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The folder to write.")],
    pretrained: common.Pretrained = False,
    size: common.Size = None,
    fit: common.Fit = None,
    epochs: Annotated[int, typer.Option(min=1, help="The number of epochs.")] = 100,
    batch_size: common.BatchSize = 128,
    lr: Annotated[float, typer.Option(min=0, help="The peak learning rate.")] = 1e-3,
    least_crop: Annotated[
        float,
        typer.Option(
            min=0.01, max=1, help="The smallest share of an image that a random crop keeps."
        ),
    ] = 0.08,
    seed: common.Seed = 0,
    precision: common.Precision = None,
    workers: common.Workers = default_workers(),
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
) -> common.Result | None:
    """Train a backbone without labels, by BYOL, for `train --method lwbc --model FOLDER`."""
    options = options_of("pretrain", locals(), defaults={})
    from occamnets.paper import byol  # it needs lightly, which is optional

    accelerator = make_accelerator(precision, device)
    images, losses = byol.pretrain(Job(options, data, out, accelerator, workers), resume, overwrite)
    accelerator.end_training()
    result = {"out": str(out), "images": images, "losses": losses}
    text = f"{out} holds a backbone trained on {images:,} images"
    return (result, text) if accelerator.is_main_process else None


def _summary(job: SupervisedJob) -> dict[str, Any]:
    """Return what `--json` prints, as far as training has got."""
    options, run = job.options, job.run
    is_lwbc = options.method == "lwbc"
    return {
        "run": str(job.out),
        "classes": job.classes,
        "exits": [] if is_lwbc or options.plain else cast(OccamNet, run.model).exit_names,
        "method": options.method,
        "select": options.select,
        "groups": run.groups,
        "weights_from": None if run.groups else run.options.get("committee"),
        "train_images": len(job.splits["train"]),
        "validation_images": len(job.splits["val"]),
        "frozen": is_lwbc or options.recipe == "linear" or RECIPES[options.recipe].freeze_backbone,
        "features_computed": job.features_computed,
        "committee": run.committee and run.committee.summary(),
        "refit": job.refitted and job.refitted.to_dict(),
        "validation": job.best_epoch.to_dict() if job.history else None,
        "history": [epoch.to_dict() for epoch in job.history],
    }


def _say_start(job: SupervisedJob) -> None:
    options, summary = job.options, _summary(job)
    exits = f"exits at {', '.join(summary['exits'])}" if summary["exits"] else "no exits"
    note(
        f"Training on {summary['train_images']:,} images and validating on "
        f"{summary['validation_images']:,}, with {exits}, by the {options.recipe} recipe."
    )
    note(f"{len(job.classes):,} classes: {abridged(job.classes)}")
    if summary["frozen"] and options.method not in ("lwbc", "refit"):
        note("The backbone is frozen. --recipe finetune would train every layer.")
    if groups := summary["groups"]:
        note(
            f"{options.method} uses {groups['count']:,} group(s), {GROUP_SOURCES[groups['source']]}"
            f"; {groups['minority_images']:,} image(s) are in a minority."
        )
    if summary["weights_from"]:
        note(f"The committee of {summary['weights_from']} weights the images.")
    if job.features_computed is not None:
        note(f"{job.features_computed:,} image(s) were new to the feature cache.")
    if options.select not in ("accuracy", "class-balanced"):
        note(
            f"{options.select} accuracy selects the epoch, so this run uses the validation images' "
            "group labels."
        )


def _describe_result(job: SupervisedJob) -> str:
    best, lines = job.best_epoch, []
    if refitted := job.refitted:
        lines.append(str(refitted))
        if refitted.found and refitted.found.likely and job.options.method == "erm":
            lines.append(
                "`occamnets report` shows the shortcut's images, and --method refit corrects for "
                "it."
            )
    kept = "the fit" if refitted else f"epoch {best.epoch}"
    lines.append(f"{job.out} holds {kept}: {_figures(best)}")
    if committee := job.run.committee:
        summary = committee.summary()
        lines.append(
            f"Most of the {committee.members} members were wrong on {summary['hard_images']:,} of "
            f"the {summary['images']:,} training images."
        )
        if summary["enrichment"] is not None:
            lines.append(
                f"Enrichment: bias-conflicting images have {summary['enrichment']:.1f} times "
                "their share of the weight."
            )
    return "\n".join(lines)


def _figures(epoch: Epoch) -> str:
    parts = [] if epoch.loss is None else [f"loss {epoch.loss:.3f}"]
    parts.append(f"validation accuracy {epoch.accuracy:.1%}")
    if epoch.worst_group_images:
        parts.append(f"group-balanced {epoch.group_balanced_accuracy:.1%}")
        images = image_count(epoch.worst_group_images, " image(s)")
        parts.append(f"worst group {epoch.worst_group_accuracy:.1%} of {images}")
    if epoch.score is not None:
        parts.append(f"selection score {epoch.score:.1%}")
    if epoch.exit_rates:
        parts.append(common.format_rates(epoch.exit_rates))
    return ", ".join(parts)
