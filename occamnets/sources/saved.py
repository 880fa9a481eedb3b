"""Load any folder that this package wrote, and save a model, its thresholds or a cascade."""

import os
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from occamnets._common.copying import is_plain, plain_copy
from occamnets._common.files import read_whole, reporting_damage, writing
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.serve.folder import saved_files
from occamnets.serve.results import OperatingPoint
from occamnets.serve.routers import Cascade
from occamnets.store.formats import (
    CASCADE,
    CASCADE_PLOT,
    CURVE_FILE,
    SplitHashes,
    check_can_hold,
    holds_cascade,
    kind_of,
    warn_of_stale_files,
)
from occamnets.store.model import find_blueprint, read_backbone, read_model, write_occamnet
from occamnets.store.round_trip import check_round_trip
from occamnets.store.run import (
    Run,
    check_class_count,
    parse_description,
    read_run,
    write_description,
)


def load(folder: str | os.PathLike[str], backbone: nn.Module | None = None) -> Any:
    """Load the model in any folder that occamnets wrote, in eval mode. Nothing is unpickled.

    It is an `OccamNet`, a `Cascade`, the plain model of a run that has no exits, or the backbone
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


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Open a folder that `occamnets train` or `speed-up` wrote, with its classes."""
    path = Path(folder)
    return cascade_run(Cascade.load(path), path) if holds_cascade(path) else read_run(path)


def cascade_run(cascade: Cascade, folder: Path) -> Run:
    """Describe the cascade from `folder` as a run, by what its metadata records."""
    stated = cascade.metadata.get("preprocessing")
    if "classes" not in cascade.metadata or not (
        isinstance(stated, dict) and stated.keys() >= {"size", "mean", "std"}
    ):
        raise ValueError(
            f"The cascade in {folder} does not say how to read image files. Make it with "
            "`occamnets speed-up`, or before you save it set its metadata to "
            '{"classes": [...], "preprocessing": {"size": ..., "mean": ..., "std": ...}}. That '
            'resizes the whole image. If yours were cropped, add "crop_share": 0.875 for '
            "Resize(256) and CenterCrop(224), or 1 for the whole central square."
        )
    defaults = {"options": {"model": "", "seed": 0}, "data_fingerprint": 0, "data": None}
    known = ("classes", "preprocessing", *defaults)
    given = {name: value for name, value in cascade.metadata.items() if name in known}
    if "crop_share" not in stated:
        given["preprocessing"] = {"crop_share": 1.0, "fit": "squash"} | stated
    with reporting_damage(folder / CASCADE.name):
        description = parse_description(defaults | given | {"validation": {"exit_rates": []}})
        check_class_count(description, cascade.num_classes)
    return Run(cascade, **description, hashes=SplitHashes(cascade.trained_on))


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
        kind = kind_of(path)
        run = read_run(path) if kind == "trained model" and blueprint else None
        # Only a run's own model may be saved there, since another's classes may not fit.
        if run and _equal(dict(model.named_parameters()), dict(run.model.named_parameters())):
            if not _equal(dict(model.named_buffers()), dict(run.model.named_buffers())):
                write_description(replace(run, calibration=None), draft)
                outdated.append(CURVE_FILE)
        else:
            check_can_hold(path, "saved model")
        write_occamnet(model, draft, blueprint)
    if outdated or kind == "saved model":
        warn_of_stale_files(path)
    if blueprint is None:
        warnings.warn(
            f"{type(model.backbone).__name__} is not a stock timm or torchvision model, so the "
            "folder cannot rebuild it. Load it with occamnets.load(folder, backbone=...), giving "
            "a model built as this one was.",
            stacklevel=2,
        )


def _equal(one: dict[str, torch.Tensor], other: dict[str, torch.Tensor]) -> bool:
    return one.keys() == other.keys() and all(one[key].cpu().equal(other[key]) for key in one)


def save_cascade(cascade: Cascade, source: Run, out: Path) -> None:
    """Write a cascade with its plot, and with what `cascade_run` needs of the `source` run."""
    cascade.trained_on = source.hashes.train
    cascade.metadata = {
        "classes": source.classes,
        "preprocessing": asdict(source.preprocessing),
        # These two let the splits of a run without hashes be drawn again.
        "options": {name: source.options[name] for name in ("model", "seed")},
        "data_fingerprint": source.data_fingerprint,
        "data": source.data,  # its `cues` tell each class's majority group
    }
    with writing(out, saved_files(out)) as draft:
        cascade.save(draft)
        cascade.report.plot(draft / CASCADE_PLOT)
    warn_of_stale_files(out)


def save_calibration(run: Run, point: OperatingPoint, folder: Path) -> None:
    """Write a run's new thresholds to its folder, with how they were chosen and their curve."""
    summary = {name: value for name, value in point.to_dict().items() if name != "curve"}
    with writing(folder) as draft:
        save(cast(OccamNet, run.model), draft)
        write_description(replace(run, calibration=summary), draft)
        point.plot(draft / CURVE_FILE)
    warn_of_stale_files(folder)
