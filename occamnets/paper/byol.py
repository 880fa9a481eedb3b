"""Self-supervised training by BYOL (Grill et al., 2020), from lightly's parts."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import torch
from accelerate import Accelerator
from PIL import Image
from torch import Tensor, nn

from occamnets._common.probe import noise, probing
from occamnets.data.preprocessing import Preprocessing
from occamnets.training.loop import Batches, Schedule, Trainer
from occamnets.training.objective import Objective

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


class TwoViews:
    """Two augmentations of a picture, joined along the channels so that they batch as one image."""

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
    """From each view, predicts what a slow average of itself makes of the other."""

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


class _Disagreement(NegativeCosineSimilarity):
    def forward(self, output: tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
        return 1 + super().forward(*output)


def byol_trainer(
    backbone: nn.Module,
    size: int,
    batches: Batches,
    schedule: Schedule,
    accelerator: Accelerator,
    *,
    seed: int,
    channels_last: bool = True,
) -> Trainer:
    """It trains `backbone`, which gives features, in place. The batches are of `TwoViews`."""
    model = BYOL(backbone, size, schedule.epochs * len(batches))
    objective = Objective(_Disagreement())
    return Trainer(
        model, objective, batches, schedule, accelerator, seed=seed, channels_last=channels_last
    )
