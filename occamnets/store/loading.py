"""Open any folder that we write."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from torch import nn

from occamnets._common.folders import read_whole
from occamnets.serve.cascade import Cascade
from occamnets.store.backbone import read_backbone
from occamnets.store.formats import kind_of
from occamnets.store.model import read_model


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
        return read_whole(path, lambda: read_backbone(path).model)
    return read_whole(path, lambda: read_model(path, backbone)[0])
