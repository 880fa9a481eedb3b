from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.data.samples import DataSource
from occamnets.jobs import pretrain as job
from occamnets.training.devices import default_workers, make_accelerator
from occamnets.training.options import PretrainOptions


@common.reads_data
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
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the images.")] = 100,
    batch_size: common.BatchSize = 128,
    lr: Annotated[float, typer.Option(min=0, help="The peak learning rate.")] = 1e-3,
    least_crop: Annotated[
        float, typer.Option(min=0.01, max=1, help="The least share of an image that a view shows.")
    ] = 0.08,
    seed: common.Seed = 0,
    precision: common.Precision = None,
    workers: common.Workers = default_workers(),
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Train a backbone without labels, by BYOL, for `train --method lwbc --model FOLDER`."""
    accelerator = make_accelerator(precision)
    result = job.pretrain(
        data,
        out,
        PretrainOptions(model, pretrained, size, epochs, batch_size, lr, least_crop, seed, fit),
        accelerator,
        resume=resume,
        overwrite=overwrite,
        workers=workers,
        on_epoch=lambda epoch, loss: common.note(f"Epoch {epoch}: loss {loss:.3f}"),
    )
    if accelerator.is_main_process:
        text = f"{out} holds a backbone trained on {result.images:,} images"
        common.show(result.to_dict(), text, as_json)
    accelerator.end_training()
