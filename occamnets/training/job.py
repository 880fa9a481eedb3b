"""What every way to train shares: the data, the hold on `--out`, and the run that it writes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import nn
from torch.utils.data import DataLoader

from occamnets._common.display import note, with_progress
from occamnets._common.files import claiming
from occamnets.data.dataset import labelled_images, read_splits
from occamnets.data.images import check_images_open, warn_of_copies
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import (
    ALL_LEARNED,
    DataSource,
    Sample,
    Splits,
    bias_conflicting,
    class_names,
    count_cues,
    fingerprint,
    with_validation,
)
from occamnets.debias import Refitted
from occamnets.evaluation.answers import ExitAnswers, exit_answers
from occamnets.evaluation.metrics import summarize
from occamnets.model.blueprint import Blueprint
from occamnets.model.net import OccamNet
from occamnets.sources.names import names_a_folder
from occamnets.store.formats import SplitHashes
from occamnets.store.run import Run, check_hides_no_images, describe_data, hashes_by_path
from occamnets.training.options import (
    LwbcOptions,
    PretrainOptions,
    RefitOptions,
    Selection,
    TrainOptions,
)
from occamnets.training.writer import Checkpoint, Epoch, RunWriter, best_epoch, check_room_to_train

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


class TrainingSplits(NamedTuple):
    splits: Splits
    hashes: SplitHashes
    fingerprint: int
    """Of the splits before any image was left out of validation, as a checkpoint records it."""


def training_splits(
    data: DataSource, seed: int, out: Path, inherited: SplitHashes, also_trained: Collection[Path]
) -> TrainingSplits:
    """DATA's own splits, or else those of the run that this one starts from, or else the seed's.

    Args:
        data: its test split is not read.
        seed: chooses the images to hold out.
        out: the run's folder, which must not hide any of them.
        inherited: the hashes of the runs that this one starts from.
        also_trained: files outside DATA's train split that it learns from.
    """
    found = read_splits(data, with_test=False)
    splits = with_validation(found, seed)
    paths = [sample.path for samples in splits.values() for sample in samples]
    check_hides_no_images(out, data, paths)
    _check_classes(splits, data)
    hashes = hashes_by_path([*paths, *also_trained])

    def hashes_of(name: str) -> frozenset[int]:
        return frozenset(hashes[sample.path] for sample in splits[name])

    # The seed's split stands if it is the inherited one, which may have had copies on both sides.
    if hashes_of("train") != inherited.train:
        learned, held = ({p for p in paths if hashes[p] in each} for each in inherited)
        splits = with_validation(found, seed, learned, held)
    # A checkpoint knows images by position, and a list may be sorted anew before a resume.
    splits["train"].sort(key=lambda sample: sample.path)
    drawn = fingerprint(splits)
    trained = inherited.train.union(hashes_of("train"), map(hashes.__getitem__, also_trained))
    if unseen := [sample for sample in splits["val"] if hashes[sample.path] not in trained]:
        if count := len(splits["val"]) - len(unseen):
            note(f"Leaving out {count:,} validation image(s) that are trained on too.")
        splits["val"] = unseen
    elif hashes_of("val") & inherited.train:
        raise ValueError(ALL_LEARNED)
    elif not hashes_of("val") <= hashes_of("train"):
        warnings.warn(
            "The balanced images are validation images too, so validation accuracy will be too "
            "high.",
            stacklevel=2,
        )
    warn_of_copies(splits, "val")
    return TrainingSplits(splits, inherited.union(SplitHashes(trained, hashes_of("val"))), drawn)


def _check_classes(splits: Splits, data: DataSource) -> None:
    if "train" not in splits:
        raise ValueError(f"{data} has no train split. Add one.")
    trained = class_names({"train": splits["train"]})
    if len(trained) < 2:
        raise ValueError(
            f"{data} has only one class to train on, {trained[0]!r}. Training needs at least "
            "two classes: give the folder that holds all the class folders."
        )
    if untrained := sorted(set(class_names(splits)) - set(trained)):
        warnings.warn(f"These classes have no training images: {untrained}.", stacklevel=2)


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
    ) -> ExitAnswers:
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
                own = [exit_answers(run.model, batches)]
        return ExitAnswers.join(gather_object(own))

    def score(self, number: int, outcomes: ExitAnswers, loss: float | None = None) -> Epoch:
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
