"""The hashes of the image files that a model was trained on, which identify them anywhere."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch

from occamnets._common.files import reporting_damage
from occamnets.store.formats import TRAINED_ON_FILE
from occamnets.store.weights import read_weights, write_weights


class SplitHashes(NamedTuple):
    """The `image_hash` of each file in a run's splits. Empty where they were not recorded."""

    train: frozenset[int] = frozenset()
    """With those of every run that it was made from."""
    val: frozenset[int] = frozenset()

    def union(self, other: SplitHashes) -> SplitHashes:
        train = self.train | other.train
        return SplitHashes(train, (self.val | other.val) - train)


def write_hashes(hashes: SplitHashes, draft: Path) -> None:
    train, val = (torch.tensor(sorted(each), dtype=torch.int64) for each in hashes)
    write_weights(draft / TRAINED_ON_FILE, {"hashes": train} | ({"val": val} if len(val) else {}))


def read_hashes(folder: Path) -> SplitHashes:
    if not (file := folder / TRAINED_ON_FILE).is_file():
        return SplitHashes()
    state, _ = read_weights(file)
    with reporting_damage(file):
        val = state["val"].tolist() if "val" in state else ()
        return SplitHashes(frozenset(state["hashes"].tolist()), frozenset(val))
