"""The state from which a run resumes."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import torch

from occamnets._common.files import check_version, replacing, reporting_damage

FORMAT_VERSION = 1
CHECKPOINT_FILE = "checkpoint.pt"


def write_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    with replacing(folder / CHECKPOINT_FILE) as partial:
        torch.save({"format_version": FORMAT_VERSION, **state}, partial)


def read_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / CHECKPOINT_FILE
    with reporting_damage(path):
        with zipfile.ZipFile(path) as archive:  # torch.load does not read the checksums
            if archive.testzip():
                raise ValueError("its checksum is wrong")
        state = dict(torch.load(path, map_location="cpu", weights_only=True))
    check_version(path, state, FORMAT_VERSION)
    return state
