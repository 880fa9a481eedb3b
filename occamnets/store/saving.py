"""Save a model or a cascade."""

from __future__ import annotations

import os
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from occamnets._common.folders import writing
from occamnets.backbone.copying import is_plain, plain_copy
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.serve.cascade import Cascade
from occamnets.store.formats import CURVE_FILE, check_can_hold, kind_of, warn_of_stale_files
from occamnets.store.occamnet import find_blueprint, write_occamnet
from occamnets.store.round_trip import check_round_trip
from occamnets.store.run import Run, load_run, write_description


def save(model: OccamNet | Cascade, folder: str | os.PathLike[str]) -> None:
    """Write `config.json` and `model.safetensors` to `folder`, in one step.

    A stock timm or torchvision backbone then loads from the folder alone, offline. For any
    other this warns, and `load` needs `backbone=`. A cascade is written as by its own `save`.
    Pruned and parametrised weights are written as the plain ones that they come to.

    It replaces a model that was saved there, and updates the thresholds of a run's own model.

    Raises:
        FileExistsError: the folder holds a cascade, a backbone, another run or others' files of
            these names.
        ValueError: the exits were edited, so `load` would build a different model.
    """
    if isinstance(model, Cascade):
        model.save(folder)
        return
    check_occamnet(model, "save")
    model, path = model if is_plain(model) else plain_copy(model), Path(folder)
    check_round_trip(model)
    blueprint = find_blueprint(model)
    outdated: list[str] = []
    with writing(path, outdated) as draft:
        replaces_model = kind_of(path) == "saved model"
        if kind_of(path) == "trained model" and blueprint and (run := _own_run(model, path)):
            if not _equal(dict(model.named_buffers()), dict(run.model.named_buffers())):
                write_description(replace(run, calibration=None), draft)
                outdated.append(CURVE_FILE)
        else:
            check_can_hold(path, "saved model")
        write_occamnet(model, draft, blueprint)
    if outdated or replaces_model:
        warn_of_stale_files(path)
    if blueprint is None:
        warnings.warn(
            f"{type(model.backbone).__name__} is not a stock timm or torchvision model, so the "
            "folder cannot rebuild it. Load it with occamnets.load(folder, backbone=...), giving "
            "a model built as this one was.",
            stacklevel=2,
        )


def _own_run(model: OccamNet, folder: Path) -> Run | None:
    """The folder's run, if it has these parameters. Its classes and size may not fit others."""
    run = load_run(folder)
    is_own = _equal(dict(model.named_parameters()), dict(run.model.named_parameters()))
    return run if is_own else None


def _equal(one: dict[str, torch.Tensor], other: dict[str, torch.Tensor]) -> bool:
    return one.keys() == other.keys() and all(one[key].cpu().equal(other[key]) for key in one)
