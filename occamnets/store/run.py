"""A run: a saved model with its classes and preprocessing, as `occamnets train` writes it."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import torch
from PIL import Image
from torch import Tensor, nn

from occamnets._common.files import reporting_damage
from occamnets._common.folders import read_whole
from occamnets.data.groups import CueCounts, count_cues
from occamnets.data.images import open_image
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import DataSource, Splits
from occamnets.debias import without_classifier
from occamnets.debias.committee.heads import OnFeatures
from occamnets.model.net import OccamNet
from occamnets.serve.cascade import Cascade
from occamnets.store.backbone import Backbone, read_backbone
from occamnets.store.findings import Findings, read_findings
from occamnets.store.formats import CASCADE, RUN, as_record, holds_cascade, kind_of
from occamnets.store.model import read_model
from occamnets.store.trained_on import SplitHashes, read_hashes


@dataclass(frozen=True)
class Run:
    """A trained model, and what it takes to use it on pictures."""

    model: nn.Module
    """An `OccamNet`; a plain model from `--plain` or `--method lwbc`; or `speed-up`'s `Cascade`."""
    classes: list[str]
    """The name of each column of the logits."""
    preprocessing: Preprocessing
    """Call it on an RGB `PIL.Image` for the model's input."""
    options: dict[str, Any]
    """What `occamnets train` was given."""
    validation: dict[str, Any]
    """The kept epoch's `epoch`, `accuracy` and `exit_rates`."""
    data_fingerprint: int
    calibration: dict[str, Any] | None = None
    """What `occamnets calibrate` chose, if it has been run."""
    groups: dict[str, Any] | None = None
    """Of those that it used: `source` ("data", "jtt", "committee"), `count`, `minority_images`."""
    committee: Findings | None = None
    """With `--method lwbc`: the `Consensus` on the training images, with their `paths`."""
    data: dict[str, Any] | None = None
    """Where the training data was, and `cues`: its images by group or factor, class and value."""
    hashes: SplitHashes = field(default=SplitHashes(), repr=False)
    """The hashes of its `train` and `val` files, by which commands leave the first out."""

    @property
    def occamnet(self) -> OccamNet:
        """The model, for work that needs exits."""
        if isinstance(self.model, Cascade):
            raise ValueError("This folder holds a cascade. Give the run that it was made from.")
        if not isinstance(self.model, OccamNet):
            raise ValueError("This run's model has no exits. Train one without --plain or lwbc.")
        return self.model

    def read(self, *paths: str | os.PathLike[str]) -> Tensor:
        """A batch for the model, from image files."""
        return torch.stack([self.preprocessing(open_image(Path(path))) for path in paths])


class _Options(TypedDict):
    model: str
    seed: int


class _Routing(TypedDict):
    exit_rates: list[float]


class _Groups(TypedDict):
    source: str


class _Data(TypedDict):
    path: str  # from the run's folder, as `image_folder` is, so that they may move together
    columns: dict[str, str]
    image_folder: str | None
    skip_bad_files: bool
    cues: CueCounts


class _Description(TypedDict):
    """The keys of `run.json` that commands read. Its objects have more."""

    classes: list[str]
    preprocessing: Preprocessing
    options: _Options
    validation: _Routing
    data_fingerprint: int
    calibration: _Routing | None
    groups: _Groups | None
    data: _Data | None


_OPTIONAL = dict.fromkeys(("calibration", "groups", "data"))


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Open a folder that `occamnets train` or `speed-up` wrote, with its classes."""
    path = Path(folder)
    if holds_cascade(path):
        return cascade_run(Cascade.load(path), path)
    return read_whole(path, lambda: _read_run(path))


def recorded_options(folder: Path) -> dict[str, Any]:
    """What the folder's run was trained with. Empty if it has no description that can be read."""
    try:
        return dict(_read_description(folder)["options"])
    except (OSError, ValueError):
        return {}


def load_backbone(folder: Path) -> Backbone:
    """From what `occamnets pretrain` wrote, or from a run with no exits."""

    def read() -> Backbone:
        if (kind := kind_of(folder)) == "pretrained backbone":
            return read_backbone(folder)
        if kind == "trained model":
            model, blueprint = read_model(folder)
        if kind != "trained model" or isinstance(model, OccamNet):
            raise ValueError(
                f"{folder} holds no backbone. Give the --out folder of `occamnets pretrain`, or of "
                "`occamnets train --plain`."
            )
        model = model.backbone if isinstance(model, OnFeatures) else without_classifier(model)
        return Backbone(model, _read_description(folder)["preprocessing"], blueprint)

    return read_whole(folder, read)


def cascade_run(cascade: Cascade, folder: Path) -> Run:
    """The cascade of that folder, with the classes and the preprocessing in its metadata."""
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
        description = _checked(defaults | given | {"validation": {"exit_rates": []}})
        _check_classes(description, cascade.num_classes)
    return Run(cascade, **description, hashes=SplitHashes(cascade.trained_on))


def cascade_metadata(source: Run) -> dict[str, Any]:
    """What `cascade_run` needs to know of the run that a cascade was made from."""
    return {
        "classes": source.classes,
        "preprocessing": asdict(source.preprocessing),
        # For a run without hashes, whose splits these can draw again.
        "options": {name: source.options[name] for name in ("model", "seed")},
        "data_fingerprint": source.data_fingerprint,
        # For its `cues`, which tell the majorities.
        "data": source.data,
    }


def describe_data(data: DataSource, splits: Splits, folder: Path) -> dict[str, Any]:
    """`Run.data`, for the run in `folder`."""

    def from_folder(path: Path) -> str:
        path, start = path.absolute(), folder.resolve()
        return Path(os.path.relpath(path, start) if path.drive == start.drive else path).as_posix()

    return {
        "path": from_folder(data.path),
        "columns": dict(data.columns),
        "image_folder": data.image_folder and from_folder(data.image_folder),
        "skip_bad_files": data.skip_bad_files,
        "cues": count_cues(splits["train"]),
    }


def recorded_data(run: Run, folder: Path) -> DataSource | None:
    """Where the run in `folder` was trained from. It may have gone or changed since."""
    if run.data is None:
        return None
    path, images = (
        name and Path(os.path.normpath(folder.resolve() / name))
        for name in (run.data["path"], run.data["image_folder"])
    )
    return DataSource(path, run.data["columns"], images, run.data["skip_bad_files"])


def write_description(run: Run, draft: Path) -> None:
    fields = {name: getattr(run, name) for name in _Description.__annotations__}
    RUN.write(draft, fields | {"preprocessing": asdict(run.preprocessing)})


def _read_run(folder: Path) -> Run:
    description, (model, blueprint) = _read_description(folder), read_model(folder)
    count = model.num_classes if isinstance(model, OccamNet) else blueprint.arguments["num_classes"]
    with reporting_damage(folder / RUN.name):
        _check_classes(description, count)
    committee = read_findings(folder) if isinstance(model, OnFeatures) else None
    return Run(model, **description, committee=committee, hashes=read_hashes(folder))


def _read_description(folder: Path) -> dict[str, Any]:
    if not (folder / RUN.name).is_file():
        raise FileNotFoundError(
            f"{folder} has no {RUN.name}, which holds class names and preprocessing. Give the "
            "--out folder of `occamnets train` or `occamnets speed-up`."
        )
    fields = RUN.read(folder, dict[str, Any])
    with reporting_damage(folder / RUN.name):
        return _checked(fields)


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Run`, with its objects whole."""
    checked: Any = as_record(_Description, _OPTIONAL | fields)
    checked["preprocessing"](Image.new("RGB", (8, 8)))  # its values must fit together
    for name in ("options", "validation", *_OPTIONAL):
        checked[name] = checked[name] and fields[name] | checked[name]
    return checked


def _check_classes(description: dict[str, Any], count: int) -> None:
    if len(description["classes"]) != count:
        raise ValueError(
            f"it names {len(description['classes']):,} classes, and num_classes is {count:,}"
        )
