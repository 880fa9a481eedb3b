"""`occamnets pretrain`: from image files with no labels to a backbone."""

from pathlib import Path
from typing import Annotated

import typer

from occamnets._common.devices import default_workers, make_accelerator
from occamnets.commands import common
from occamnets.data.samples import DataSource
from occamnets.evaluation.photos import training_images
from occamnets.store.run import check_hides_no_images
from occamnets.training.job import Job
from occamnets.training.options import pretrain_options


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
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Train a backbone without labels, by BYOL, for `train --method lwbc --model FOLDER`."""
    options = pretrain_options(locals())
    from occamnets.paper import byol  # it needs lightly, which is optional

    accelerator = make_accelerator(precision, device)
    paths = training_images(data)
    check_hides_no_images(out, data, paths)
    job = Job(options, data, out, accelerator, workers)
    with job.claiming("pretrained backbone", resume, overwrite):
        losses = byol.pretrain(job, paths)
    if accelerator.is_main_process:
        text = f"{out} holds a backbone trained on {len(paths):,} images"
        common.show({"out": str(out), "images": len(paths), "losses": losses}, text, as_json)
    accelerator.end_training()
