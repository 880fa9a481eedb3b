"""Score an epoch on the validation images."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.utils.data import DataLoader

from occamnets._common.progress import with_progress
from occamnets.data.dataset import labelled_images
from occamnets.data.groups import bias_conflicting, count_cues
from occamnets.data.samples import Splits
from occamnets.evaluation.metrics import summarize
from occamnets.evaluation.outcomes import Outcomes, outcomes_of
from occamnets.store.run import Run
from occamnets.store.writer import Epoch
from occamnets.training.options import Selection


class Selector:
    """Scores epochs by the measure that is to choose among them."""

    def __init__(self, select: Selection, splits: Splits) -> None:
        self._select = select
        self._samples = splits["val"]
        self._groups = [sample.group for sample in self._samples]
        self._loader: DataLoader[Any] | None = None  # kept, and so are its workers
        self._conflicting = None
        if select == "conflicting":
            self._conflicting = bias_conflicting(self._samples, count_cues(splits["train"]))
        if ("group" in self._select and not any(self._groups)) or (
            self._conflicting and not any(self._conflicting)
        ):
            kind = "that go against the bias" if self._conflicting else "with groups"
            raise ValueError(
                f"--select {select} needs validation images {kind}. List the images in a CSV "
                "file with a 'group' column, or select by accuracy."
            )

    def validate(
        self, run: Run, batch_size: int, workers: int, accelerator: Accelerator
    ) -> Outcomes:
        """Each process takes a share of the images, in the precision that it trains in."""
        size, own = math.ceil(len(self._samples) / accelerator.num_processes), []
        if share := self._samples[accelerator.process_index * size :][:size]:
            if self._loader is None:
                dataset = labelled_images(share, run.classes, run.preprocessing)
                self._loader = DataLoader(
                    dataset, batch_size, num_workers=workers, persistent_workers=workers > 0
                )
            batches = with_progress(self._loader, "Validating", accelerator.is_local_main_process)
            with accelerator.autocast():  # Accelerate wraps `forward`, but not `forward_exits`
                own = [outcomes_of(run.model, batches)]
        return Outcomes.join(gather_object(own))

    def score(self, number: int, outcomes: Outcomes, loss: float | None = None) -> Epoch:
        epoch = Epoch(number, outcomes.accuracy, list(outcomes.exit_rates), loss)
        if self._select == "accuracy" and not any(self._groups):
            return epoch
        scores = summarize(outcomes, groups=self._groups, conflicting=self._conflicting)
        if self._select != "accuracy":
            name = f"{self._select.replace('-', '_')}_accuracy"
            epoch = replace(epoch, score=getattr(scores, name))
        worst = min(scores.class_groups, key=lambda each: each.accuracy, default=None)
        return replace(
            epoch,
            group_balanced_accuracy=scores.group_balanced_accuracy,
            worst_group_accuracy=scores.worst_group_accuracy,
            worst_group_images=worst.images if worst else None,
        )
