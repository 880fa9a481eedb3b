"""`occamnets pretrain`: from image files with no labels to a backbone."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Final

import torch
import typer
from accelerate import Accelerator
from torch.utils.data import StackDataset

from occamnets._common.devices import default_workers, make_accelerator
from occamnets._common.display import note
from occamnets.backends.pytorch import takes_channels_last
from occamnets.commands import common
from occamnets.data.dataset import ImageFiles
from occamnets.data.images import check_images_open
from occamnets.data.samples import DataSource, names_checksum
from occamnets.evaluation.photos import inherited_hashes, training_images
from occamnets.sources.names import names_a_folder, open_backbone
from occamnets.store.formats import SplitHashes
from occamnets.store.model import Backbone
from occamnets.store.run import check_hides_no_images
from occamnets.training.job import claiming_together, run_preprocessing
from occamnets.training.loop import LoadedBatches, Schedule, Trainer
from occamnets.training.options import PretrainOptions, check_resumes
from occamnets.training.writer import (
    Checkpoint,
    check_room_to_train,
    checkpoint_to_resume,
    save_backbone,
)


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
    accelerator = make_accelerator(precision, device)
    options = PretrainOptions(
        model, pretrained, size, epochs, batch_size, lr, least_crop, seed, fit
    )
    paths = training_images(data)
    check_hides_no_images(out, data, paths)
    state = {"options": asdict(options), "data": names_checksum([path.name for path in paths])}
    inherited = inherited_hashes(Path(model), data) if names_a_folder(model) else SplitHashes()
    with claiming_together(out, accelerator):
        kind: Final = "pretrained backbone"
        checkpoint = checkpoint_to_resume(out, kind, resume=resume, overwrite=overwrite)
        if checkpoint:
            check_resumes(options, checkpoint, out, checkpoint["data"] == state["data"])
        backbone, trainer = _prepare(paths, out, options, checkpoint, accelerator, workers)
        state["preprocessing"] = asdict(backbone.preprocessing)

        losses = []
        if checkpoint:
            trainer.load_state_dict(checkpoint["trainer"])
            losses = checkpoint["losses"]
            if accelerator.is_main_process:  # which mends a missing or damaged file
                save_backbone(backbone, checkpoint, inherited, out)
        while trainer.epochs_done < options.epochs:
            losses.append(trainer.train_epoch())
            if not math.isfinite(losses[-1]):
                raise ValueError(f"The loss became {losses[-1]}. Start again with a lower --lr.")
            if accelerator.is_main_process:
                latest = {"losses": losses, "trainer": trainer.state_dict()}
                save_backbone(backbone, state | latest, inherited, out)
                note(f"Epoch {trainer.epochs_done}: loss {losses[-1]:.3f}")
    if accelerator.is_main_process:
        text = f"{out} holds a backbone trained on {len(paths):,} images"
        common.show({"out": str(out), "images": len(paths), "losses": losses}, text, as_json)
    accelerator.end_training()


def _prepare(
    paths: list[Path],
    out: Path,
    options: PretrainOptions,
    checkpoint: Checkpoint | None,
    accelerator: Accelerator,
    workers: int,
) -> tuple[Backbone, Trainer]:
    from occamnets.paper.byol import TwoViews, byol_trainer

    torch.manual_seed(options.seed)
    with accelerator.local_main_process_first():  # one download for each machine
        backbone = open_backbone(options.model, options.pretrained, options.size)
    if accelerator.is_main_process:
        check_room_to_train(backbone.model, out)
    check_images_open(paths, progress=accelerator.is_local_main_process)
    preprocessing = run_preprocessing(backbone.preprocessing, options, paths, checkpoint)
    backbone = backbone._replace(preprocessing=preprocessing)
    views = ImageFiles(paths, TwoViews(backbone.preprocessing, options.least_crop))
    unlabelled = StackDataset(views, [0] * len(paths))  # type: ignore[arg-type]
    return backbone, byol_trainer(
        backbone.model,
        backbone.preprocessing.size,
        LoadedBatches(unlabelled, options.batch_size, options.seed, accelerator, workers),
        Schedule(options.epochs, options.lr, weight_decay=0.01),
        accelerator,
        seed=options.seed,
        channels_last=takes_channels_last(backbone.model, backbone.preprocessing.size),
    )
