"""Self-supervised training by BYOL (Grill et al., 2020), from lightly's parts."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import StackDataset

from occamnets._common.display import note
from occamnets._common.files import writing
from occamnets._common.probe import noise, probing
from occamnets.data.dataset import ImageFiles, image_files
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import UNSPLIT, names_checksum
from occamnets.sources.names import open_backbone
from occamnets.store.formats import TRAINED_ON_FILE, write_hashes
from occamnets.store.model import write_backbone
from occamnets.store.run import check_hides_no_images
from occamnets.training.job import Checkpoint, Job, takes_channels_last, write_checkpoint
from occamnets.training.loop import Objective, Schedule, Trainer

try:
    from lightly.loss import NegativeCosineSimilarity
    from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
    from lightly.models.utils import update_momentum
    from lightly.transforms import BYOLView1Transform, BYOLView2Transform
    from lightly.utils.scheduler import cosine_schedule
except ModuleNotFoundError as error:
    raise ImportError('BYOL needs lightly: pip install "occamnets[byol]"') from error

_MOMENTUM = 0.99  # at the start. BYOL's 0.996 is for runs of 300,000 steps.
_SIZE_FOR_BLUR = 224


def pretrain(job: Job, resume: bool, overwrite: bool) -> tuple[int, list[float]]:
    """Train a backbone on the job's images, and return their number and each epoch's loss."""
    found = image_files(job.data, with_test=False)
    if not (paths := sorted(found.get("train") or found.get(UNSPLIT) or [])):
        raise ValueError(f"{job.data} has no train split. Add one.")
    check_hides_no_images(job.out, job.data, paths)
    with job.claiming("pretrained backbone", resume, overwrite):
        return len(paths), _train(job, paths)


def _train(job: Job, paths: list[Path]) -> list[float]:
    options, checkpoint, accelerator = job.options, job.checkpoint, job.accelerator
    job.fingerprint = names_checksum([path.name for path in paths])
    if checkpoint:
        job.check_resumes(checkpoint)
    torch.manual_seed(options.seed)
    with accelerator.local_main_process_first():  # one download for each machine
        backbone = open_backbone(options.model, options.pretrained, options.size)
    job.prepare(backbone.model, backbone.preprocessing, paths)
    backbone = backbone._replace(preprocessing=job.preprocessing)
    views, size = TwoViews(job.preprocessing, options.least_crop), job.preprocessing.size
    unlabelled = StackDataset(ImageFiles(paths, views), [0] * len(paths))  # type: ignore[arg-type]
    batches = job.shuffled(unlabelled, job.workers)
    trainer = Trainer(
        BYOL(backbone.model, size, options.epochs * len(batches)),
        Objective(CosineDistance()),
        batches,
        Schedule(options.epochs, options.lr, weight_decay=0.01),
        accelerator,
        seed=options.seed,
        channels_last=takes_channels_last(backbone.model, size),
    )

    def save(state: Checkpoint) -> None:
        with writing(job.out, [TRAINED_ON_FILE]) as draft:
            write_backbone(backbone, draft, state["options"])
            write_checkpoint(draft, state)
            if job.hashes.train:  # the run that it started from has learned those images' labels
                write_hashes(job.hashes, draft)

    losses = checkpoint["losses"] if checkpoint else []
    if checkpoint:
        trainer.load_state_dict(checkpoint["trainer"])
        if accelerator.is_main_process:  # mends a missing or damaged file
            save(checkpoint)
    for loss in job.epochs(trainer):
        losses.append(loss)
        if accelerator.is_main_process:
            save(job.checkpoint_of(trainer) | {"losses": losses})
            note(f"Epoch {trainer.epochs_done}: loss {loss:.3f}")
    return losses


class TwoViews:
    """Augments an image twice, and stacks the views along the channels so they batch as one."""

    def __init__(self, preprocessing: Preprocessing, least_crop: float) -> None:
        self._preprocessing, size = preprocessing, preprocessing.size
        self._views = [
            view(
                input_size=size,
                min_scale=least_crop,
                sigmas=(0.1 * size / _SIZE_FOR_BLUR, 2 * size / _SIZE_FOR_BLUR),
                normalize={"mean": [*preprocessing.mean], "std": [*preprocessing.std]},
            )
            for view in (BYOLView1Transform, BYOLView2Transform)
        ]

    def __call__(self, image: Image.Image) -> Tensor:
        image = self._preprocessing.prepared(image)
        return torch.cat([view(image) for view in self._views])


class BYOL(nn.Module):
    """Predicts, from each view, a moving average of the network's projection of the other."""

    def __init__(self, backbone: nn.Module, size: int, total_steps: int) -> None:
        super().__init__()
        with probing(backbone):
            width = backbone(noise(backbone, (3, size, size))).shape[1]
        hidden, projected = min(4 * width, 4096), min(width, 256)
        self.online = nn.Sequential(backbone, BYOLProjectionHead(width, hidden, projected))
        self.predictor = BYOLPredictionHead(projected, hidden, projected)
        self.target = deepcopy(self.online).requires_grad_(False)
        self._steps, self._total_steps = 0, total_steps

    def forward(self, views: Tensor) -> tuple[Tensor, Tensor]:
        momentum = cosine_schedule(self._steps, self._total_steps, _MOMENTUM, 1)
        update_momentum(self.online, self.target, momentum)
        self._steps += 1
        images = torch.cat(views.chunk(2, dim=1))
        return self.predictor(self.online(images)), self.target(images).roll(len(views), dims=0)

    def get_extra_state(self) -> int:
        return self._steps

    def set_extra_state(self, state: Any) -> None:
        self._steps = state


class CosineDistance(NegativeCosineSimilarity):
    def forward(self, output: tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
        return 1 + super().forward(*output)
