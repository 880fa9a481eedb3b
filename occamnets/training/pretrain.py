"""`occamnets pretrain`: from image files with no labels to a backbone."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch.utils.data import StackDataset

from occamnets.data.dataset import ImageFiles, check_images_open, training_images
from occamnets.data.samples import names_checksum
from occamnets.inference.runtimes.tuning import takes_channels_last
from occamnets.training.batches import LoadedBatches
from occamnets.training.checkpoint import write_checkpoint
from occamnets.training.frozen import open_backbone, write_backbone
from occamnets.training.options import check_same_options
from occamnets.training.run import RUN_FILE
from occamnets.training.run_writer import checkpoint_to_resume
from occamnets.training.schedule import Schedule


@dataclass(frozen=True)
class PretrainOptions:
    """Each field is the command's option of that name."""

    model: str
    pretrained: bool
    size: int | None
    epochs: int
    batch_size: int
    lr: float
    least_crop: float
    seed: int


def pretrain(
    data: Path,
    out: Path,
    options: PretrainOptions,
    accelerator: Accelerator,
    *,
    resume: bool,
    overwrite: bool,
    workers: int,
    on_epoch: Callable[[int, float], None],
) -> dict[str, Any]:
    """Keep the latest epoch's backbone in `out`."""
    from occamnets.training.byol import TwoViews, byol_trainer  # only this needs lightly

    if (out / RUN_FILE).exists():
        raise FileExistsError(f"{out} holds a trained classifier. Choose another --out.")
    checkpoint = checkpoint_to_resume(out, resume, overwrite)
    paths = training_images(data)
    state = {"options": asdict(options), "data": names_checksum([path.name for path in paths])}
    if checkpoint:
        check_same_options(asdict(options), checkpoint["options"], out)
        if checkpoint["data"] != state["data"]:
            raise ValueError(f"{out} was started on other images. Resume with the same DATA.")
    check_images_open(paths, progress=accelerator.is_local_main_process)

    torch.manual_seed(options.seed)
    with accelerator.local_main_process_first():  # one download for each machine
        backbone = open_backbone(options.model, options.pretrained, options.size)
    views = ImageFiles(paths, TwoViews(backbone.preprocessing, options.least_crop))
    unlabelled = StackDataset(views, [0] * len(paths))  # type: ignore[arg-type]
    trainer = byol_trainer(
        backbone.model,
        backbone.preprocessing.size,
        LoadedBatches(unlabelled, options.batch_size, options.seed, accelerator, workers),
        Schedule(options.epochs, options.lr, weight_decay=0.01),
        accelerator,
        seed=options.seed,
        channels_last=takes_channels_last(backbone.model, backbone.preprocessing.size),
    )
    losses = []
    if checkpoint:
        trainer.load_state_dict(checkpoint["trainer"])
        losses = checkpoint["losses"]
    while trainer.epochs_done < options.epochs:
        losses.append(trainer.train_epoch())
        if not math.isfinite(losses[-1]):
            raise ValueError(f"The loss became {losses[-1]}. Start again with a lower --lr.")
        if accelerator.is_main_process:
            write_backbone(backbone, out, asdict(options))
            write_checkpoint(out, state | {"losses": losses, "trainer": trainer.state_dict()})
            on_epoch(trainer.epochs_done, losses[-1])
    accelerator.wait_for_everyone()
    return {"out": str(out), "images": len(paths), "losses": losses}
