"""Which of DATA's images each command takes, and loaders for them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from occamnets.data.checks import warn_of_copies
from occamnets.data.dataset import (
    ImageFiles,
    check_images_open,
    image_files,
    is_only_folders,
    labelled_images,
    read_splits,
)
from occamnets.data.folders import has_labels
from occamnets.data.images import image_hashes
from occamnets.data.samples import (
    UNSPLIT,
    DataSource,
    Sample,
    Splits,
    class_names,
    fingerprint,
    with_validation,
)
from occamnets.store.run import Run, recorded_data
from occamnets.store.trained_on import read_trained_on


class Photos(NamedTuple):
    split: str
    paths: list[Path]
    samples: list[Sample] | None  # None without labels

    @property
    def groups(self) -> list[str | None] | None:
        groups = [sample.group for sample in self.samples or ()]
        return groups if any(groups) else None

    def without(self, trained_on: set[int]) -> Photos:
        """Those whose hashes are not among these."""
        unseen = [key not in trained_on for key in image_hashes(self.paths)]
        if not any(unseen):
            raise ValueError(
                "The run was trained on all of these images, so they say nothing of new ones. Give "
                "images that it has not seen."
            )
        if count := unseen.count(False):
            warnings.warn(
                f"Leaving out {count:,} image(s) that the run was trained on.", stacklevel=2
            )
        samples = self.samples and list(compress(self.samples, unseen))
        return Photos(self.split, list(compress(self.paths, unseen)), samples)

    def batches(self, run: Run, batch_size: int, workers: int) -> DataLoader[Any]:
        if self.samples:
            return labelled_batches(run, self.samples, batch_size, workers)
        return unlabelled_batches(run, self.paths, batch_size, workers)


def training_splits(data: DataSource, seed: int, out: Path) -> Splits:
    splits = with_validation(read_splits(data, with_test=False), seed)
    check_hides_no_images(out, data, (s.path for each in splits.values() for s in each))
    if "train" not in splits:
        raise ValueError(f"{data} has no train split. Add one.")
    # A checkpoint knows images by position, and a list may be sorted anew before a resume.
    splits["train"].sort(key=lambda sample: sample.path)
    trained = class_names({"train": splits["train"]})
    if len(trained) < 2:
        raise ValueError(
            f"{data} has only one class to train on, {trained[0]!r}. Training needs at least "
            "two classes: give the folder that holds all the class folders."
        )
    if untrained := sorted(set(class_names(splits)) - set(trained)):
        warnings.warn(f"These classes have no training images: {untrained}.", stacklevel=2)
    warn_of_copies(splits, "val")
    return splits


def check_hides_no_images(out: Path, data: DataSource, paths: Iterable[Path]) -> None:
    """The readers of DATA pass over a folder that holds a model."""
    target, folders = out.resolve(), {path.parent for path in paths}
    if data.path.resolve() in target.parents and any(
        folder.resolve().is_relative_to(target) for folder in folders
    ):
        raise ValueError(f"{out} holds some of the images in {data}. Choose another --out.")


def training_images(data: DataSource) -> list[Path]:
    """The train split's files, or all where there are no splits. They need no labels."""
    found = image_files(data, with_test=False)
    if not (paths := found.get("train") or found.get(UNSPLIT)):
        raise ValueError(f"{data} has no train split. Add one.")
    return sorted(paths)


def choose_split(run: Run, data: DataSource, name: str | None) -> tuple[str, list[Sample]]:
    """By default the test split, else the validation or held-out images, else everything."""
    splits = read_splits(data, with_test=name not in ("train", "val"))
    undivided = splits.keys() in ({"train"}, {UNSPLIT})
    if undivided and name != UNSPLIT and (divided := own_splits(run, splits)):
        splits = divided
    elif undivided and name in ("train", "val"):
        raise ValueError(
            f"{data} has no val split, and does not hold just the images that this run was "
            "trained on, so those held out cannot be told. Use --split all, or that data."
        )
    name = name or next((n for n in ("test", "val", UNSPLIT, "train") if n in splits), UNSPLIT)
    if name == UNSPLIT:
        splits = {name: [sample for samples in splits.values() for sample in samples]}
    if not splits.get(name):
        others = ", ".join(splits) or "test"
        raise ValueError(f"{data} has no {name} split. Choose with --split from: {others}.")
    warn_of_copies({n: splits[n] for n in ("train", name) if n in splits}, name)
    return name, splits[name]


def own_splits(run: Run, splits: Splits) -> Splits | None:
    """As training divided them, if these are the very images that the run was given."""
    try:
        divided = with_validation(splits, run.options["seed"])
    except ValueError:  # too few to have trained on
        return None
    return divided if "train" in divided and fingerprint(divided) == run.data_fingerprint else None


def _calibration_split(run: Run, data: DataSource, name: str | None) -> tuple[str, list[Sample]]:
    """By default the validation split, or all of an unsplit set that training did not use."""
    if name is None:
        splits = read_splits(data, with_test=False)
        other_images = splits.keys() == {UNSPLIT} and not own_splits(run, splits)
        name = UNSPLIT if other_images else "val"
    return choose_split(run, data, name)


def _unlabelled_split(run: Run, data: DataSource, name: str | None) -> tuple[str, list[Path]]:
    """The same choice, of image files, where there need be no labels."""
    found = image_files(data, with_test=False) if name is None and is_only_folders(data) else {}
    if whole := next((n for n in ("val", UNSPLIT) if n in found), None):
        return whole, found[whole]
    name, samples = _calibration_split(run, data, name)
    return name, [sample.path for sample in samples]


def photos_for_run(
    run: Run, folder: Path, data: DataSource, split: str | None, labels: bool
) -> Photos:
    """For choosing thresholds, and so without any that the run in `folder` was trained on."""
    if labels and not _is_unlabelled(data):
        split, samples = _calibration_split(run, data, split)
        photos = Photos(split, [sample.path for sample in samples], samples)
    else:
        photos = Photos(*_unlabelled_split(run, data, split), None)
    check_images_open(photos.paths, progress=True)
    if trained_on := read_trained_on(folder):
        return photos.without(trained_on)
    if own := own_training(run, folder, data):
        return photos.without(set(image_hashes([sample.path for sample in own[1]])))
    warnings.warn(
        f"{folder} does not record its training images. Any among these flatter the result.",
        stacklevel=2,
    )
    return photos


def own_training(
    run: Run, folder: Path, data: DataSource
) -> tuple[DataSource, list[Sample]] | None:
    """The very images that the run was trained on, if they are in `data` or where they were."""
    for source in filter(None, (data, recorded_data(run, folder))):
        with suppress(OSError, ValueError):
            if splits := own_splits(run, read_splits(source, with_test=False)):
                return source, splits["train"]
    return None


def photos_for_name(data: DataSource, split: str | None, labels: bool, pretrained: bool) -> Photos:
    """By default never the test split, nor a train split that the weights may have learned."""
    with_test = split not in (None, "train", "val")
    labelled = read_splits(data, with_test) if labels and not _is_unlabelled(data) else {}
    found = {name: [sample.path for sample in each] for name, each in labelled.items()}
    found = found or image_files(data, with_test)
    if split is None:
        usable = [name for name in (UNSPLIT, "train", "val") if name in found]
        names = usable if pretrained else usable[-1:]
    else:
        names = [name for name in found if split in (name, UNSPLIT)]
    if not names:
        raise ValueError(
            f"{data} has no {split or 'train or val'} split. Choose with --split from: "
            f"{', '.join(found) or 'test'}."
        )
    samples = [sample for name in names for sample in labelled.get(name, ())]
    return Photos(" and ".join(names), [p for name in names for p in found[name]], samples or None)


def _is_unlabelled(data: DataSource) -> bool:
    return is_only_folders(data) and not has_labels(data.path)


def labelled_batches(
    run: Run, samples: Sequence[Sample], batch_size: int, workers: int
) -> DataLoader[Any]:
    dataset = labelled_images(samples, run.classes, run.preprocessing)
    check_images_open([sample.path for sample in samples], progress=True)
    return DataLoader(dataset, batch_size, num_workers=workers)


def unlabelled_batches(
    run: Run, paths: Sequence[Path], batch_size: int, workers: int
) -> DataLoader[Any]:
    check_images_open(paths, progress=True)
    workers = min(workers, (len(paths) - 1) // batch_size)  # none for a single batch
    return DataLoader(ImageFiles(paths, run.preprocessing), batch_size, num_workers=workers)
