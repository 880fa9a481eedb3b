"""Choose the images that a model is scored or calibrated on, leaving out its training images."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from occamnets._common.display import note
from occamnets.data.dataset import (
    ImageFiles,
    image_files,
    is_unlabelled,
    labelled_images,
    read_splits,
)
from occamnets.data.images import check_images_open, image_hashes, warn_of_copies
from occamnets.data.samples import UNSPLIT, DataSource, Sample, Splits, fingerprint, with_validation
from occamnets.store.formats import SplitHashes, kind_of, read_hashes
from occamnets.store.run import Run, hashes_by_path, read_run, recorded_data

_ADDITIONS_TRIED = 5


class Photos(NamedTuple):
    """The image files of one split."""

    split: str
    paths: list[Path]
    samples: list[Sample] | None  # None without labels

    @property
    def groups(self) -> list[str | None] | None:
        groups = [sample.group for sample in self.samples or ()]
        return groups if any(groups) else None

    @classmethod
    def labelled(cls, split: str, samples: list[Sample]) -> Photos:
        return cls(split, [sample.path for sample in samples], samples)

    @classmethod
    def joined(cls, split: str, parts: Collection[Photos]) -> Photos:
        samples = [sample for part in parts for sample in part.samples or ()]
        return cls(split, [path for part in parts for path in part.paths], samples or None)

    def divided(self, trained_on: Collection[int]) -> tuple[Photos, Photos]:
        """Divide the photos into those whose hashes are in `trained_on`, and the rest."""
        hashes = hashes_by_path(self.paths) if trained_on else {}
        seen = [hashes.get(path) in trained_on for path in self.paths]
        return self._only(seen), self._only([not each for each in seen])

    def _only(self, mask: list[bool]) -> Photos:
        samples = self.samples and list(compress(self.samples, mask))
        return Photos(self.split, list(compress(self.paths, mask)), samples)

    def batches(self, run: Run, batch_size: int, workers: int) -> DataLoader[Any]:
        if self.samples:
            return labelled_batches(run, self.samples, batch_size, workers)
        return unlabelled_batches(run, self.paths, batch_size, workers)


def photos_for_run(
    run: Run, folder: Path, data: DataSource, split: str | None, labels: bool
) -> tuple[Run, Photos]:
    """Choose the images that set a run's thresholds: by default `val`, never ones it learned.

    The run is returned too, as `with_hashes` completes it.
    """
    found = _read_photos(data, split, labels)
    run = with_hashes(run, folder, data, needs_held_out=split != "test")
    name = split or (None if UNSPLIT in found else "val")
    photos = choose_split(found, data, name, run.hashes.train, keep_trained=False)
    check_images_open(photos.paths)
    return run, photos


def photos_for_name(data: DataSource, split: str | None, labels: bool, pretrained: bool) -> Photos:
    """Choose the images that set the thresholds of a model that was trained elsewhere.

    By default they are never the test split, nor a train split that the weights may have learned.
    """
    found = _read_photos(data, split, labels)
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
    return Photos.joined(" and ".join(names), [found[name] for name in names])


def every_photo(data: DataSource, split: str | None, labels: bool = True) -> Photos:
    """Join the splits that are read for `split`, whose labels may name a model's classes."""
    return Photos.joined(UNSPLIT, _read_photos(data, split, labels).values())


def with_sources(
    data: DataSource, column: str | None, split: str | None
) -> tuple[DataSource, Callable[[Iterable[Path]], list[str | None]]]:
    """Add a column of sources to `data`, and return a function that looks up files' sources."""
    if column is None:
        return data, lambda paths: [None for _ in paths]
    data = replace(data, columns={**data.columns, "source": column})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are given when the photos are read
        splits = read_splits(data, _needs_test(split))
    named = {s.path.resolve(): s.source for samples in splits.values() for s in samples}
    return data, lambda paths: [named.get(path.resolve()) for path in paths]


def from_other_sources(
    paths: list[Path], sources: list[str | None], tested: list[str | None]
) -> list[Path]:
    """Keep the photos for distillation whose source is not among the `tested` ones."""
    taken = set(tested) - {None}
    if apart := [path for path, source in zip(paths, sources, strict=True) if source not in taken]:
        return apart
    raise ValueError(
        "Every photo of --teach-on shares its source with one of PHOTOS, the calibration set. Give "
        "photos from other sources, or leave out --teach-on."
    )


def choose_split(
    found: dict[str, Photos],
    data: DataSource,
    name: str | None,
    trained_on: Collection[int],
    keep_trained: bool,
) -> Photos:
    """Take the split `name`, or by default the first of test, val and train, or else all."""
    if name in (None, "train", "val") and found.keys() in ({"train"}, {UNSPLIT}):
        (whole,) = found.values()
        seen, unseen = whole.divided(trained_on)
        if seen.paths:  # this is the run's own data, and it held out the rest
            if name != "train":
                _say_left_out(seen)
            found = {"train": seen._replace(split="train"), "val": unseen._replace(split="val")}
    name = name or next((each for each in ("test", "val", "train") if each in found), UNSPLIT)
    if name == UNSPLIT:
        photos = Photos.joined(name, found.values())
    elif name in found:
        photos = found[name]
    else:
        others = ", ".join(found) or "test"
        raise ValueError(f"{data} has no {name} split. Choose with --split from: {others}.")
    if not keep_trained:
        seen, photos = photos.divided(trained_on)
        if not photos.paths:
            raise ValueError(
                "The run was trained on all of these images, so they say nothing of new ones. Give "
                "images that it has not seen."
            )
        _say_left_out(seen)
    # Without hashes, copies of training images can only be looked for in DATA.
    guessed = None if trained_on or name == UNSPLIT else found.get("train")
    warn_of_copies({each.split: each.samples or [] for each in (guessed, photos) if each}, name)
    return photos


def _say_left_out(seen: Photos) -> None:
    if seen.paths:
        note(f"Leaving out {len(seen.paths):,} image(s) that the run was trained on.")


def _read_photos(data: DataSource, split: str | None, labels: bool) -> dict[str, Photos]:
    """Read each split, with its labels if it has them and they are wanted."""
    if labels and not is_unlabelled(data):
        splits = read_splits(data, _needs_test(split))
        return {name: Photos.labelled(name, samples) for name, samples in splits.items()}
    files = image_files(data, _needs_test(split))
    return {name: Photos(name, paths, None) for name, paths in files.items()}


def _needs_test(split: str | None) -> bool:
    return split not in (None, "train", "val")


def labelled_batches(
    run: Run, samples: Sequence[Sample], batch_size: int, workers: int
) -> DataLoader[Any]:
    dataset = labelled_images(samples, run.classes, run.preprocessing)
    check_images_open([sample.path for sample in samples])
    return DataLoader(dataset, batch_size, num_workers=workers)


def unlabelled_batches(
    run: Run, paths: Sequence[Path], batch_size: int, workers: int
) -> DataLoader[Any]:
    check_images_open(paths)
    workers = min(workers, (len(paths) - 1) // batch_size)  # none for a single batch
    return DataLoader(ImageFiles(paths, run.preprocessing), batch_size, num_workers=workers)


def with_hashes(
    run: Run,
    folder: Path,
    data: DataSource,
    needs_held_out: bool = True,
    train_data: DataSource | None = None,
) -> Run:
    """Fill in the hashes of a run's splits if it is too old to have recorded them.

    Its splits are drawn again, if `train_data`, `data` or its recorded path still has the file
    names and labels that it was given. If not, this warns, or refuses if the images that it held
    out of `data` are needed.
    """
    if run.hashes.train or not run.data_fingerprint:
        return run
    recorded = recorded_data(run, folder)
    for source in filter(None, (train_data, data, recorded)):
        with suppress(OSError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the command reads its own data again
            for splits in _earlier_states(read_splits(source, with_test=False)):
                divided = with_validation(splits, run.options["seed"])
                if "train" in divided and fingerprint(divided) == run.data_fingerprint:
                    train, val = (_hashes(divided, name) for name in ("train", "val"))
                    return replace(run, hashes=SplitHashes(train, val - train))
    is_own = recorded is not None and recorded.path.resolve() == data.path.resolve()
    if needs_held_out and is_own and "val" not in read_splits(data, with_test=False):
        raise ValueError(
            f"{folder} does not record its training images, and {data} has changed since, so those "
            "that it held out are not known. Give other images, undo the change, or train again."
        )
    note(
        f"{folder} does not record its training images. If any are among these, the result will be "
        "too optimistic."
    )
    return run


def inherited_hashes(folder: Path, data: DataSource) -> SplitHashes:
    """Read the hashes of the run or backbone in `folder`, for a new run that starts from it."""
    if kind_of(folder) != "trained model":
        return read_hashes(folder)
    return with_hashes(read_run(folder), folder, data).hashes


def _hashes(splits: Splits, name: str) -> frozenset[int]:
    return frozenset(image_hashes([sample.path for sample in splits[name]]))


def _earlier_states(splits: Splits) -> Iterator[Splits]:
    """Guess what the splits were before files were added, from the longest gaps in file times."""
    yield splits
    times = {s.path: s.path.stat().st_mtime for samples in splits.values() for s in samples}
    pauses = sorted(pairwise(sorted(set(times.values()))), key=lambda pair: pair[0] - pair[1])
    for last, _ in pauses[:_ADDITIONS_TRIED]:
        yield {name: [s for s in each if times[s.path] <= last] for name, each in splits.items()}
