"""The hashes of the image files that a run was trained on, by which they are told anywhere."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import torch

from occamnets._common.files import reporting_damage
from occamnets.store.formats import TRAINED_ON_FILE
from occamnets.store.weights import read_weights, write_weights


def write_trained_on(hashes: Collection[int], draft: Path) -> None:
    write_weights(draft / TRAINED_ON_FILE, {"hashes": torch.tensor(sorted(hashes))})


def read_trained_on(folder: Path) -> set[int]:
    """Empty for a run that did not record them."""
    if not (file := folder / TRAINED_ON_FILE).is_file():
        return set()
    state, _ = read_weights(file)
    with reporting_damage(file):
        return set(state["hashes"].tolist())
