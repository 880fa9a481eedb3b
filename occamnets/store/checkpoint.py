"""The state from which training resumes."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from occamnets._common.files import reporting_damage
from occamnets._common.folders import settle
from occamnets.store.formats import CHECKPOINT, Kind, check_can_hold, check_free

Checkpoint = dict[str, Any]


def write_checkpoint(draft: Path, state: Checkpoint) -> None:
    """Into a folder from `writing`."""
    buffer = io.BytesIO()  # torch.save hides why a file could not be written
    torch.save({"format_version": CHECKPOINT.version, **state}, buffer)
    (draft / CHECKPOINT.name).write_bytes(buffer.getbuffer())


def read_checkpoint(folder: Path) -> Checkpoint:
    settle(folder)
    path = folder / CHECKPOINT.name
    with reporting_damage(path):
        with zipfile.ZipFile(path) as archive:  # torch.load does not read the checksums
            if archive.testzip():
                raise ValueError("its checksum is wrong")
        state = dict(torch.load(path, map_location="cpu", weights_only=True))
    CHECKPOINT.check_version(folder, state)
    return state


def checkpoint_to_resume(
    out: Path, kind: Kind, *, resume: bool, overwrite: bool
) -> Checkpoint | None:
    """None for a fresh start, once `out` is seen to be free."""
    if resume and overwrite:
        raise ValueError("--resume continues a run and --overwrite replaces it. Choose one.")
    settle(out)
    can_resume = (out / CHECKPOINT.name).exists()
    if resume and can_resume:
        check_can_hold(out, kind)
        checkpoint = read_checkpoint(out)
        found = "trained model" if "history" in checkpoint else "pretrained backbone"
        if found != kind:
            raise FileExistsError(f"{out} holds a {found}. Choose another --out.")
        return checkpoint
    other_way = f" It has no {CHECKPOINT.name} to resume from." * resume
    check_free(out, kind, overwrite, " Or --resume it." if can_resume else other_way)
    return None
