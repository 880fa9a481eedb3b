"""Before any long work: find the files that cannot be read, and those that are there twice."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from occamnets._common.progress import with_progress
from occamnets.data.images import fault_of, image_hash
from occamnets.data.samples import Splits

_FILES_AT_ONCE = 64
_TAIL_BYTES = 256


def readable(paths: Sequence[Path], skip_bad_files: bool, progress: bool = True) -> list[Path]:
    """Decodes them all. One error lists the bad ones, unless those are to be left out."""
    shares = [paths[i : i + _FILES_AT_ONCE] for i in range(0, len(paths), _FILES_AT_ONCE)]
    with ThreadPoolExecutor(min(32, os.cpu_count() or 1)) as threads:
        results = chain.from_iterable(threads.map(lambda s: list(map(fault_of, s)), shares))
        checked = with_progress(results, "Checking images", progress, len(paths))
        faults = {path: fault for path, fault in zip(paths, checked, strict=True) if fault}
    good = [path for path in paths if path not in faults]
    listed = "".join(f"\n  {path}: {fault}" for path, fault in faults.items())
    if faults and not (skip_bad_files and good):
        remedy = "Replace or remove them, or pass --skip-bad-files" if good else "Replace them"
        raise ValueError(f"Cannot read {len(faults):,} image(s):{listed}\n{remedy}.")
    if faults:
        warnings.warn(f"Skipped {len(faults):,} unreadable image(s):{listed}", stacklevel=2)
    return good


def readable_splits(splits: Splits) -> Splits:
    """Without the bad files."""
    paths = [sample.path for samples in splits.values() for sample in samples]
    good = set(readable(paths, skip_bad_files=True))
    kept = {name: [s for s in samples if s.path in good] for name, samples in splits.items()}
    if empty := [name for name, samples in kept.items() if not samples]:
        raise ValueError(f"No image of the {empty[0]} split can be read. Replace them.")
    return kept


def warn_of_copies(splits: Splits, scored: str) -> None:
    """Of an image with two labels, or in both the train split and the `scored` one."""
    places: dict[Path, set[tuple[str, str]]] = defaultdict(set)
    for name, samples in splits.items():
        for sample in samples:
            places[sample.path].add((name, sample.label))
    leaked, mislabelled = [], []
    for copies in _same_content(list(places)):
        names, labels = map(set, zip(*set().union(*map(places.__getitem__, copies)), strict=True))
        files = " = ".join(map(str, copies[:2]))
        leaked += [files] * (scored != "train" and {"train", scored} <= names)
        mislabelled += [f"{files} ({' and '.join(map(repr, sorted(labels)))})"] * (len(labels) > 1)
    warn_of_repeats(leaked, f"both train and {scored}", scored)
    if mislabelled:
        warnings.warn(
            f"{len(mislabelled):,} image(s) have more than one label, such as {mislabelled[0]}. "
            "Keep one for each: a model gives one answer.",
            stacklevel=2,
        )


def warn_of_repeats(images: Sequence[object], where: str, scored: str) -> None:
    if images:
        warnings.warn(
            f"{len(images):,} image(s) are listed under {where}, such as {images[0]}, so {scored} "
            "accuracy will be too high. Remove the copies.",
            stacklevel=2,
        )


def _same_content(paths: list[Path]) -> list[list[Path]]:
    """Files with the same bytes, together. The cheap tests spare reading most of them."""
    groups = [[path for path in paths if path.is_file() and path.stat().st_size]]
    for test in (lambda path: path.stat().st_size, _tail, image_hash):
        groups = [part for group in groups for part in _divided(group, test)]
    return groups


def _divided(paths: list[Path], test: Callable[[Path], Hashable]) -> Iterable[list[Path]]:
    parts = defaultdict(list)
    for path in paths:
        parts[len(paths) > 1 and test(path)].append(path)
    return parts.values()


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read()
