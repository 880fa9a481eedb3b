"""A job on labelled images: its splits, its validation, and the run that it writes."""

import math
import warnings
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import DataLoader

from occamnets._common.display import note, with_progress
from occamnets._common.files import writing
from occamnets.data.dataset import labelled_images, read_splits
from occamnets.data.images import warn_of_copies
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
from occamnets.sources.saved import load_run
from occamnets.store import formats
from occamnets.store.model import write_model
from occamnets.store.run import (
    Run,
    check_hides_no_images,
    describe_data,
    hashes_by_path,
    write_committee,
    write_description,
)
from occamnets.training.job import Checkpoint, Job, write_checkpoint


@dataclass
class Epoch:
    """One epoch's figures on the validation images."""

    epoch: int
    accuracy: float
    exit_rates: list[float] = field(default_factory=list)
    loss: float | None = None  # the mean on the training images
    score: float | None = None  # the measure that `--select` named, if that is not accuracy
    group_balanced_accuracy: float | None = None  # these three need images with groups
    worst_group_accuracy: float | None = None
    worst_group_images: int | None = None

    @property
    def selection_score(self) -> float:
        return self.accuracy if self.score is None else self.score

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass
class SupervisedJob(Job):
    """One `occamnets train`. A way to fit calls `start`, adds to `history`, and calls `keep`."""

    cache: Path | None = None  # the file of a frozen backbone's features
    balanced_data: DataSource | None = None  # more images for refit to learn from

    def __post_init__(self) -> None:
        super().__post_init__()
        select = self.options.select
        self.balanced = _all_but_test(self.balanced_data) if self.balanced_data else []
        self.splits = self._split()
        self.classes = class_names(self.splits)
        self.history: list[Epoch] = []
        self.refitted: Refitted | None = None
        self.features_computed: int | None = None  # images that were new to the cache

        self._groups = [sample.group for sample in self.splits["val"]]
        self._conflicting = None
        if select == "conflicting":
            cues = count_cues(self.splits["train"])
            self._conflicting = bias_conflicting(self.splits["val"], cues)
        needed = self._groups if "group" in select else self._conflicting
        if needed and not any(needed):
            kind = "that go against the bias" if self._conflicting else "with groups"
            raise ValueError(
                f"--select {select} needs validation images {kind}. List the images in a "
                "CSV file with a 'group' column, or select by accuracy."
            )

    def start(self, model: nn.Module, preprocessing: Preprocessing, blueprint: Blueprint) -> None:
        """Check that the model can be trained and saved, and describe it in `run`."""
        samples = (*self.splits["train"], *self.splits["val"], *self.balanced)
        self.prepare(model, preprocessing, [sample.path for sample in samples])
        self.blueprint = blueprint
        self.run: Run = Run(
            model,
            self.classes,
            self.preprocessing,
            vars(self.options),
            validation={},
            data_fingerprint=self.fingerprint,
            data=describe_data(self.data, self.splits, self.out),
        )

    def in_order(self, samples: list[Sample], persistent: bool = False) -> DataLoader[Any]:
        """Load batches of `(images, labels)`, with no shuffling or augmentation."""
        return DataLoader(
            labelled_images(samples, self.classes, self.preprocessing),
            self.options.batch_size,
            num_workers=self.workers,
            persistent_workers=persistent and self.workers > 0,
        )

    def labels_of(self, samples: list[Sample]) -> Tensor:
        numbers = {name: number for number, name in enumerate(self.classes)}
        return torch.tensor([numbers[sample.label] for sample in samples])

    def validate(self, number: int, loss: float | None = None) -> Epoch:
        """Score the model on the validation images, in the precision that it trains in."""
        answers, show = [], self.accelerator.is_local_main_process
        if self._validation_batches is not None:
            batches = with_progress(self._validation_batches, "Validating", show)
            with self.accelerator.autocast():  # Accelerate wraps `forward`, not `forward_exits`
                answers = [exit_answers(self.run.model, batches)]
        return self.add_epoch(number, ExitAnswers.join(gather_object(answers)), loss)

    def add_epoch(self, number: int, answers: ExitAnswers, loss: float | None = None) -> Epoch:
        """Add to `history` the figures of these answers to the validation images."""
        select = self.options.select
        epoch = Epoch(number, answers.accuracy, list(answers.exit_rates), loss)
        if select != "accuracy" or any(self._groups):
            scores = summarize(answers, groups=self._groups, conflicting=self._conflicting)
            if select != "accuracy":
                epoch.score = getattr(scores, f"{select.replace('-', '_')}_accuracy")
            epoch.group_balanced_accuracy = scores.group_balanced_accuracy
            epoch.worst_group_accuracy = scores.worst_group_accuracy
            if groups := scores.class_groups:
                epoch.worst_group_images = min(groups, key=lambda each: each.accuracy).images
        self.history.append(epoch)
        return epoch

    @property
    def best_epoch(self) -> Epoch:
        """The epoch that validated best, or the latest of those that tie."""
        return max(reversed(self.history), key=lambda epoch: epoch.selection_score)

    def keep(self, checkpoint: Checkpoint | None = None) -> None:
        """Save the model as the best epoch's, and remove what went with an earlier model."""
        was_calibrated = (self.out / formats.CURVE_FILE).exists()
        outdated = [formats.CURVE_FILE, formats.COMMITTEE.name, formats.CHECKPOINT.name]
        own_cache = self.out / formats.FEATURES_FILE
        if self.cache is None or self.cache.resolve() != own_cache.resolve():
            outdated.append(own_cache.name)
        with writing(self.out, outdated) as draft:
            write_model(self.run.model, draft, self.blueprint)
            write_description(replace(self.run, validation=self.best_epoch.to_dict()), draft)
            formats.write_hashes(self.hashes, draft)
            if self.run.committee:
                write_committee(self.run.committee, draft)
            if checkpoint:
                write_checkpoint(draft, checkpoint)
        formats.warn_of_stale_files(self.out)
        if was_calibrated:
            warnings.warn("The new weights are not calibrated. Calibrate again.", stacklevel=2)

    def write_epoch(self, checkpoint: Checkpoint) -> None:
        """Save the latest epoch's checkpoint, and its model too if that is the best so far."""
        checkpoint = checkpoint | {"history": [epoch.to_dict() for epoch in self.history]}
        if self.history[-1] is self.best_epoch:
            self.keep(checkpoint)
        else:
            with writing(self.out) as draft:
                write_checkpoint(draft, checkpoint)
                formats.write_hashes(self.hashes, draft)  # a resumed run may have new files

    def restore(self, checkpoint: Checkpoint) -> None:
        """Check that `out` holds the best epoch, or else write it again from the checkpoint."""
        best, latest = self.best_epoch, self.history[-1]
        try:
            if load_run(self.out).validation == best.to_dict():
                return
            problem = f"{self.out} holds another epoch's model"
        except (OSError, ValueError) as error:
            problem = str(error).partition(". ")[0]
        if best is not latest:
            raise ValueError(
                f"{problem}. The best epoch was {best.epoch}, and the checkpoint has only epoch "
                f"{latest.epoch}. Restore the folder from a copy, or train it again with "
                "--overwrite."
            )
        warnings.warn(f"{problem}. Writing the model again from the checkpoint.", stacklevel=2)
        self.keep(checkpoint)

    @cached_property
    def _validation_batches(self) -> DataLoader[Any] | None:
        """This process's share of the validation images, kept so that its workers last."""
        size = math.ceil(len(self.splits["val"]) / self.accelerator.num_processes)
        share = self.splits["val"][self.accelerator.process_index * size :][:size]
        return self.in_order(share, persistent=True) if share else None

    def _split(self) -> Splits:
        """Divide the data into training and validation images, and set `fingerprint` and `hashes`.

        The data's own splits come first, then those of the run that this one starts from, and then
        a random split by the seed. No image that has been trained on is kept for validation.
        """
        seed, inherited = self.options.seed, self.hashes
        found = read_splits(self.data, with_test=False)
        splits = with_validation(found, seed)
        paths = [sample.path for samples in splits.values() for sample in samples]
        check_hides_no_images(self.out, self.data, paths)
        _check_classes(splits, self.data)
        hashes = hashes_by_path([*paths, *(sample.path for sample in self.balanced)])

        def hashes_of(samples: list[Sample]) -> frozenset[int]:
            return frozenset(hashes[sample.path] for sample in samples)

        # If the seed gives the inherited split, keep it: it may have had copies on both sides.
        if hashes_of(splits["train"]) != inherited.train:
            learned, held = ({p for p in paths if hashes[p] in each} for each in inherited)
            splits = with_validation(found, seed, learned, held)
        # A checkpoint knows images by position, and a list may be sorted anew before a resume.
        splits["train"].sort(key=lambda sample: sample.path)
        self.fingerprint = fingerprint(splits)
        trained = inherited.train | hashes_of(splits["train"] + self.balanced)
        if unseen := [sample for sample in splits["val"] if hashes[sample.path] not in trained]:
            if count := len(splits["val"]) - len(unseen):
                note(f"Leaving out {count:,} validation image(s) that are trained on too.")
            splits["val"] = unseen
        elif hashes_of(splits["val"]) & inherited.train:
            raise ValueError(ALL_LEARNED)
        elif not hashes_of(splits["val"]) <= hashes_of(splits["train"]):
            warnings.warn(
                "The balanced images are validation images too, so validation accuracy will be too "
                "high.",
                stacklevel=2,
            )
        warn_of_copies(splits, "val")
        self.hashes = inherited.union(formats.SplitHashes(trained, hashes_of(splits["val"])))
        return splits


def _all_but_test(data: DataSource) -> list[Sample]:
    found = read_splits(data, with_test=False)
    if not (samples := [sample for each in found.values() for sample in each]):
        raise ValueError(f"{data} has only a test split, which is never trained on. Give others.")
    return samples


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
