"""The state from which training resumes."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from occamnets._common.files import check_version, reporting_damage
from occamnets._common.folders import settle
from occamnets.runs.folder import CHECKPOINT_FILE, Kind, check_free

FORMAT_VERSION = 1

Checkpoint = dict[str, Any]


def write_checkpoint(draft: Path, state: Checkpoint) -> None:
    """Into a folder from `writing`."""
    buffer = io.BytesIO()  # torch.save hides why a file could not be written
    torch.save({"format_version": FORMAT_VERSION, **state}, buffer)
    (draft / CHECKPOINT_FILE).write_bytes(buffer.getbuffer())


def read_checkpoint(folder: Path) -> Checkpoint:
    settle(folder)
    path = folder / CHECKPOINT_FILE
    with reporting_damage(path):
        with zipfile.ZipFile(path) as archive:  # torch.load does not read the checksums
            if archive.testzip():
                raise ValueError("its checksum is wrong")
        state = dict(torch.load(path, map_location="cpu", weights_only=True))
    check_version(path, state, FORMAT_VERSION)
    return state


def checkpoint_to_resume(
    out: Path, kind: Kind, *, resume: bool, overwrite: bool
) -> Checkpoint | None:
    """None for a fresh start, once `out` is seen to be free."""
    if resume and overwrite:
        raise ValueError("--resume continues a run and --overwrite replaces it. Choose one.")
    settle(out)
    if resume and (out / CHECKPOINT_FILE).exists():
        checkpoint = read_checkpoint(out)
        found = "trained model" if "history" in checkpoint else "pretrained backbone"
        if found != kind:
            raise FileExistsError(f"{out} holds a {found}. Choose another --out.")
        return checkpoint
    other_way = f" It has no {CHECKPOINT_FILE} to resume from." if resume else " Or --resume it."
    check_free(out, kind, overwrite, other_way)
    return None
