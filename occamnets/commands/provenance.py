"""Find out which image files a run was trained on."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from occamnets.commands import common
from occamnets.data.dataset import check_images_open, read_splits
from occamnets.data.images import image_hashes
from occamnets.data.samples import DataSource, Splits, fingerprint, with_validation
from occamnets.store.formats import kind_of
from occamnets.store.run import Run, load_run, recorded_data
from occamnets.store.trained_on import SplitHashes, read_hashes

_ADDITIONS_TRIED = 5


def hashes_by_path(paths: Iterable[Path]) -> dict[Path, int]:
    unique = list(dict.fromkeys(paths))
    try:
        return dict(zip(unique, image_hashes(unique), strict=True))
    except (OSError, ValueError):
        check_images_open(unique, progress=True)  # whose error lists every bad file
        raise


def with_hashes(run: Run, folder: Path, *sources: DataSource | None) -> Run:
    """The run in `folder`, with the hashes of its splits even if it is too old to record them.

    Its splits are then drawn again, if the `sources` or its recorded path still have the file
    names and labels that it was given.
    """
    if run.hashes.train or not run.data_fingerprint:
        return run
    for source in filter(None, (*sources, recorded_data(run, folder))):
        with suppress(OSError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the command reads its own data again
            for splits in _earlier_states(read_splits(source, with_test=False)):
                divided = with_validation(splits, run.options["seed"])
                if "train" in divided and fingerprint(divided) == run.data_fingerprint:
                    train, val = (_hashes(divided, name) for name in ("train", "val"))
                    return replace(run, hashes=SplitHashes(train, val - train))
    return run


def check_hashes(run: Run, folder: Path, data: DataSource, needs_held_out: bool = True) -> None:
    """Say if a run has no hashes. Refuse if its held-out images are then lost among DATA's."""
    if run.hashes.train or not run.data_fingerprint:
        return
    recorded = recorded_data(run, folder)
    is_own = recorded is not None and recorded.path.resolve() == data.path.resolve()
    if needs_held_out and is_own and "val" not in read_splits(data, with_test=False):
        raise ValueError(
            f"{folder} does not record its training images, and {data} has changed since, so those "
            "that it held out are not known. Give other images, undo the change, or train again."
        )
    common.note(f"{folder} does not record its training images. Any here will flatter the result.")


def inherited_hashes(folder: Path, data: DataSource) -> SplitHashes:
    """The hashes of the run or backbone in `folder`, for a run that starts from it on `data`."""
    if kind_of(folder) != "trained model":
        return read_hashes(folder)
    run = with_hashes(load_run(folder), folder, data)
    check_hashes(run, folder, data)
    return run.hashes


def _hashes(splits: Splits, name: str) -> frozenset[int]:
    return frozenset(image_hashes([sample.path for sample in splits[name]]))


def _earlier_states(splits: Splits) -> Iterator[Splits]:
    """The splits as they are, then without the files written after each of the longest pauses."""
    yield splits
    times = {s.path: s.path.stat().st_mtime for samples in splits.values() for s in samples}
    pauses = sorted(pairwise(sorted(set(times.values()))), key=lambda pair: pair[0] - pair[1])
    for last, _ in pauses[:_ADDITIONS_TRIED]:
        yield {name: [s for s in each if times[s.path] <= last] for name, each in splits.items()}
