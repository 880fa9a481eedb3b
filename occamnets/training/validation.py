"""Score an epoch on the validation images, shared out among the processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.utils.data import DataLoader

from occamnets.data.dataset import labelled_images
from occamnets.data.samples import Sample
from occamnets.evaluation.metrics import summarize
from occamnets.evaluation.outcomes import Outcomes, observe
from occamnets.progress import with_progress
from occamnets.training.options import Options, Selection
from occamnets.training.run import Run


def check_selection(select: Selection, samples: Sequence[Sample]) -> None:
    if "group" in select and all(sample.group is None for sample in samples):
        raise ValueError(
            f"--select {select} needs validation images with groups. List the images in a CSV "
            "file with a 'group' column, or select by accuracy."
        )


def validate(
    run: Run, samples: Sequence[Sample], options: Options, workers: int, accelerator: Accelerator
) -> dict[str, Any]:
    """`score`, if there is one, chooses the epoch in place of `accuracy`."""
    shares = [samples[i :: accelerator.num_processes] for i in range(accelerator.num_processes)]
    own = []
    if share := shares[accelerator.process_index]:
        dataset = labelled_images(share, run.classes, run.preprocessing)
        loader = DataLoader(dataset, options.batch_size, num_workers=workers)
        show = accelerator.is_local_main_process
        own = [observe(run.model, with_progress(loader, "Validating", show))]
    outcomes = Outcomes.join(gather_object(own))
    figures: dict[str, Any] = {
        "accuracy": outcomes.accuracy,
        "exit_rates": list(outcomes.exit_rates),
    }
    if options.select != "accuracy":
        scores = summarize(outcomes, groups=[sample.group for share in shares for sample in share])
        figures["score"] = getattr(scores, f"{options.select.replace('-', '_')}_accuracy")
    return figures
