"""Groups for data that has none: JTT's hard fifth, after one epoch of a plain model."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import nn

from occamnets._common.display import with_progress
from occamnets._common.inputs import Groups
from occamnets.debias import jtt_groups
from occamnets.training.loop import Batches, Schedule, Trainer
from occamnets.training.objective import Objective


def infer_groups(
    plain: nn.Module,
    batches: Batches,
    in_order: Iterable[Any],
    schedule: Schedule,
    accelerator: Accelerator,
    seed: int,
) -> Groups:
    """`in_order` holds the images of `batches`, unshuffled and not augmented."""
    brief = replace(schedule, epochs=1, milestones=schedule.milestones and ())
    objective = Objective(nn.CrossEntropyLoss())
    trainer = Trainer(plain, objective, batches, brief, accelerator, seed=seed, channels_last=False)
    trainer.train_epoch("Finding groups, epoch")
    accelerator.free_memory()
    hard = jtt_groups(plain, with_progress(in_order, "Ranking", accelerator.is_local_main_process))
    if not hard.any():
        warnings.warn("There are too few images for a hard group, so all are in one.", stacklevel=2)
    return Groups.of_two(broadcast(hard.to(accelerator.device)).bool().cpu())
