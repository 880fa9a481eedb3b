"""Open any folder that we write."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from torch import nn

from occamnets._common.folders import read_whole
from occamnets.inference.cascade import Cascade
from occamnets.model import saving
from occamnets.runs.folder import kind_of
from occamnets.runs.plain import holds_plain, read_plain
from occamnets.runs.run import load_backbone


def load(folder: str | os.PathLike[str], backbone: nn.Module | None = None) -> Any:
    """What you call on images, from any folder that we write, in eval mode. Nothing is unpickled.

    That is an `OccamNet`, a `Cascade`, the plain model of a run that has no exits, or the backbone
    that `occamnets pretrain` trained.

    Args:
        backbone: the model as it was before `wrap` or `speed_up`, if it is not a stock one. Its
            weights are not used. The result is on its device, and otherwise on the CPU.
    """
    path = Path(folder)
    if (kind := kind_of(path)) == "cascade":
        return Cascade.load(path, model=backbone)
    if kind == "pretrained backbone":
        return load_backbone(path).model.eval()
    if read_whole(path, lambda: holds_plain(path)):
        return read_whole(path, lambda: read_plain(path)[0])
    return saving.load(path, backbone)
