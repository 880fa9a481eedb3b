from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from occamnets.cli import common
from occamnets.data.samples import abridged
from occamnets.training import train as job
from occamnets.training.devices import default_workers, make_accelerator
from occamnets.training.objective import MethodName
from occamnets.training.options import Options, Selection
from occamnets.training.recipes import RecipeName


def _from_recipe(help: str, default: float, min: float = 0, max: float | None = None) -> Any:
    return typer.Option(min=min, max=max, help=help, show_default=f"{default:g}, or the recipe's")


def train(
    context: typer.Context,
    data: common.Data,
    model: Annotated[str, typer.Option(metavar="NAME", help=common.MODEL_HELP)],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder to write.")],
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Start from the backbone's published weights.")
    ] = False,
    size: common.Size = None,
    exits: common.Exits = None,
    max_head_width: common.MaxHeadWidth = None,
    plain: Annotated[
        bool, typer.Option("--plain", help="No exits: the model to compare with.")
    ] = False,
    method: Annotated[
        MethodName, typer.Option(help="The loss. All but erm work against bias.")
    ] = "erm",
    strength: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="The decay of sd, gamma of upweight, step size of gdro, or weight of pgi.",
            show_default="the recipe's",
        ),
    ] = None,
    jtt: Annotated[
        bool, typer.Option("--jtt", help="Infer groups, even if DATA has some.")
    ] = False,
    select: Annotated[
        Selection, typer.Option(help="The validation accuracy that chooses the epoch.")
    ] = "accuracy",
    recipe: Annotated[
        RecipeName, typer.Option(help="The optimiser, augmentation and the defaults below.")
    ] = "default",
    epochs: Annotated[
        int | None, _from_recipe("Passes over the training images.", 10, min=1)
    ] = None,
    batch_size: Annotated[int | None, _from_recipe("Images for each process.", 64, min=1)] = None,
    lr: Annotated[float | None, _from_recipe("The peak learning rate.", 1e-3)] = None,
    weight_decay: Annotated[float | None, _from_recipe("The optimiser's.", 0.01)] = None,
    tau: Annotated[
        float | None, _from_recipe("The loss's tau_0. Lower makes gates stricter.", 0.1, max=1)
    ] = None,
    augment: Annotated[
        bool, typer.Option(help="Augment training images as the recipe does.")
    ] = True,
    seed: common.Seed = 0,
    precision: Annotated[
        Literal["no", "bf16", "fp16"] | None,
        typer.Option(help="Mixed precision.", show_default="16 bits on CUDA"),
    ] = None,
    workers: common.Workers = default_workers(),
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from RUN's last finished epoch, if any.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run.")] = False,
    as_json: common.Json = False,
) -> None:
    """Train an OccamNet or a plain model, and keep the epoch that validates best."""
    if context.args and not exits:
        raise typer.BadParameter(f"Unexpected arguments: {' '.join(context.args)}")
    options = Options.over_recipe(
        recipe,
        model=model,
        pretrained=pretrained,
        size=size,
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
        strength=strength,
        jtt=jtt,
        select=select,
    )
    accelerator = make_accelerator(precision)
    result = job.train(
        data,
        out,
        options,
        accelerator,
        resume=resume,
        overwrite=overwrite,
        workers=workers,
        on_start=lambda overview: common.note(_introduce(overview)),
        on_epoch=lambda epoch: common.note(f"Epoch {_describe(epoch)}"),
    )
    if accelerator.is_main_process:
        common.show(result, f"{out} holds epoch {_describe(result['validation'])}", as_json)
    accelerator.end_training()


def _introduce(overview: dict[str, Any]) -> str:
    exits = f"exits at {', '.join(overview['exits'])}" if overview["exits"] else "no exits"
    lines = [
        f"Training on {overview['train_images']:,} images and validating on "
        f"{overview['validation_images']:,}, with {exits}.",
        f"{len(overview['classes']):,} classes: {abridged(overview['classes'])}",
    ]
    if groups := overview["groups"]:
        source = "from the data" if groups["source"] == "data" else "inferred by JTT"
        lines.append(
            f"{overview['method']} uses {groups['count']:,} group(s), {source}; "
            f"{groups['minority_images']:,} image(s) are in a minority."
        )
    if "group" in overview["select"]:
        lines.append(f"{overview['select']} accuracy chooses the epoch, using validation groups.")
    return "\n".join(lines)


def _describe(epoch: dict[str, Any]) -> str:
    parts = [f"{epoch['epoch']}: loss {epoch['loss']:.3f}"]
    parts.append(f"validation accuracy {epoch['accuracy']:.1%}")
    if "score" in epoch:
        parts.append(f"selection score {epoch['score']:.1%}")
    if epoch["exit_rates"]:
        parts.append(common.format_rates(epoch["exit_rates"]))
    return ", ".join(parts)
