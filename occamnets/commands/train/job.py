"""What every way to train shares: the data, the hold on `--out`, and the run that it writes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from occamnets._common.folders import claiming
from occamnets.data.dataset import check_images_open, labelled_images
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import DataSource, Sample, Splits, class_names
from occamnets.debias import Refitted
from occamnets.model.blueprint import Blueprint
from occamnets.model.net import OccamNet
from occamnets.store.checkpoint import Checkpoint
from occamnets.store.run import Run, describe_data
from occamnets.store.trained_on import SplitHashes
from occamnets.store.writer import Epoch, RunWriter, best_epoch, check_room_to_train
from occamnets.training.models import names_a_folder
from occamnets.training.options import LwbcOptions, PretrainOptions, RefitOptions, TrainOptions
from occamnets.training.validation import Selector

Options = TypeVar("Options", TrainOptions, LwbcOptions, RefitOptions)


@contextmanager
def claiming_together(out: Path, accelerator: Accelerator) -> Iterator[None]:
    """The process that writes holds the claim for all of them."""
    accelerator.wait_for_everyone()  # `out` may lie in the data that the others are listing
    with claiming(out) if accelerator.is_main_process else nullcontext():
        accelerator.wait_for_everyone()
        yield
        accelerator.wait_for_everyone()


@dataclass
class Job(Generic[Options]):
    """One `occamnets train`. A method calls `start`, fills `history`, and has `writer` keep it."""

    data: DataSource
    splits: Splits
    hashes: SplitHashes
    fingerprint: int
    balanced: list[Sample]
    out: Path
    options: Options
    accelerator: Accelerator
    workers: int
    cache: Path | None = None
    checkpoint: Checkpoint | None = None  # to resume from

    run: Run = field(init=False)
    history: list[Epoch] = field(default_factory=list)
    refitted: Refitted | None = None
    features_computed: int | None = None  # images that were new to the cache

    def __post_init__(self) -> None:
        self.classes = class_names(self.splits)
        self.selector = Selector(self.options.select, self.splits)

    def start(self, model: nn.Module, preprocessing: Preprocessing) -> None:
        """Checks the disk and every image, and sets `run`."""
        if self.accelerator.is_main_process:
            check_room_to_train(model, self.out)
        paths = [
            sample.path for sample in (*self.splits["train"], *self.splits["val"], *self.balanced)
        ]
        check_images_open(paths, progress=self.accelerator.is_local_main_process)
        self.run = Run(
            model,
            self.classes,
            run_preprocessing(preprocessing, self.options, paths, self.checkpoint),
            asdict(self.options),
            validation={},
            data_fingerprint=self.fingerprint,
            data=describe_data(self.data, self.splits, self.out),
            hashes=self.hashes,
        )

    def in_order(self, samples: list[Sample]) -> DataLoader[Any]:
        """Batches of `(images, labels)`, with no augmentation."""
        images = labelled_images(samples, self.classes, self.run.preprocessing)
        return DataLoader(images, self.options.batch_size, num_workers=self.workers)

    def validate(self, epoch: int, loss: float | None = None) -> None:
        """Adds the model's figures to `history`."""
        size = self.options.batch_size
        outcomes = self.selector.validate(self.run, size, self.workers, self.accelerator)
        self.history.append(self.selector.score(epoch, outcomes, loss))

    def writer(self, blueprint: Blueprint) -> RunWriter:
        return RunWriter(self.run, blueprint, self.out, self.cache)

    @property
    def exits(self) -> list[str]:
        return self.run.model.exit_names if isinstance(self.run.model, OccamNet) else []

    @property
    def frozen(self) -> bool:
        return not isinstance(self.options, TrainOptions) or self.options.training.freeze_backbone

    @property
    def weights_from(self) -> str | None:
        """The run whose committee weights the images."""
        return None if self.run.groups else self.run.options.get("committee")

    def to_dict(self) -> dict[str, Any]:
        return {
            "run": str(self.out),
            "classes": self.classes,
            "exits": self.exits,
            "method": self.options.method,
            "select": self.options.select,
            "groups": self.run.groups,
            "weights_from": self.weights_from,
            "train_images": len(self.splits["train"]),
            "validation_images": len(self.splits["val"]),
            "frozen": self.frozen,
            "features_computed": self.features_computed,
            "committee": self.run.committee and self.run.committee.summary(),
            "refit": self.refitted and self.refitted.to_dict(),
            "validation": best_epoch(self.history).to_dict(),
            "history": [epoch.to_dict() for epoch in self.history],
        }


def run_preprocessing(
    own: Preprocessing,
    options: TrainOptions | LwbcOptions | RefitOptions | PretrainOptions,
    paths: Sequence[Path],
    checkpoint: Checkpoint | None = None,
) -> Preprocessing:
    """The model's `own`, suited to the images. Weights that we trained keep what they had."""
    if names_a_folder(options.model):
        if options.fit not in (None, own.fit):
            raise ValueError(f"{options.model} was trained with --fit {own.fit}. Drop --fit.")
        return own
    if checkpoint is None:
        return own.suited_to(paths, options.fit)
    # Version 0.1.0 recorded none, and always cropped.
    return replace(own, **checkpoint.get("preprocessing", {"fit": "crop"}))
