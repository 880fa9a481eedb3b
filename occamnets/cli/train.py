from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from occamnets.cli import common
from occamnets.data.samples import abridged
from occamnets.training import train as job
from occamnets.training.devices import default_workers, make_accelerator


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
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training images.")] = 10,
    batch_size: Annotated[int, typer.Option(min=1, help="Images for each process.")] = 64,
    lr: Annotated[float, typer.Option(min=0, help="The peak learning rate.")] = 1e-3,
    weight_decay: Annotated[float, typer.Option(min=0, help="AdamW's.")] = 0.01,
    tau: Annotated[
        float, typer.Option(min=0, max=1, help="The loss's tau_0. Lower makes gates stricter.")
    ] = 0.1,
    augment: Annotated[bool, typer.Option(help="Crop and mirror training images.")] = True,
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
    """Train an OccamNet on labelled images, and keep the epoch that validates best."""
    if context.args and not exits:
        raise typer.BadParameter(f"Unexpected arguments: {' '.join(context.args)}")
    options = job.Options(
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
    return (
        f"Training on {overview['train_images']:,} images and validating on "
        f"{overview['validation_images']:,}, with exits at {', '.join(overview['exits'])}.\n"
        f"{len(overview['classes']):,} classes: {abridged(overview['classes'])}"
    )


def _describe(epoch: dict[str, Any]) -> str:
    return (
        f"{epoch['epoch']}: loss {epoch['loss']:.3f}, validation accuracy {epoch['accuracy']:.1%}, "
        f"{common.format_rates(epoch['exit_rates'])}"
    )
