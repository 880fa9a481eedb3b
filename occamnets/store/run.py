"""The `Run` that a saved model's `run.json` describes, and the record in `committee.json`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch import Tensor, nn

from occamnets._common.answers import class_count
from occamnets._common.files import read_whole, reporting_damage
from occamnets._common.probe import Shape
from occamnets.data.images import check_images_open, image_hash, image_hashes, open_image
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import CueCounts, DataSource, Sample, Splits, count_cues
from occamnets.debias import Consensus, without_classifier
from occamnets.debias.committee import OnFeatures
from occamnets.model.blueprint import Blueprint
from occamnets.model.metadata import as_metadata, remember, serving_shape
from occamnets.model.net import OccamNet
from occamnets.store.formats import (
    COMMITTEE,
    RUN,
    SplitHashes,
    as_record,
    has_ours,
    kind_of,
    read_hashes,
)
from occamnets.store.model import (
    Backbone,
    blueprint_in,
    count_classes,
    read_backbone,
    read_config,
    read_model,
)


@dataclass(frozen=True)
class Run:
    """A trained model with its class names and preprocessing, as `load_run` returns it."""

    model: nn.Module
    """An `OccamNet`, a plain model or a `Cascade`."""
    classes: list[str]
    """The name of each column of the logits."""
    preprocessing: Preprocessing
    """Call it on an RGB `PIL.Image` for the model's input."""
    options: dict[str, Any]
    """The options that `occamnets train` ran with."""
    validation: dict[str, Any]
    """The kept epoch's `epoch`, `accuracy` and `exit_rates`."""
    data_fingerprint: int
    """A checksum of its splits, or 0 for a model that was trained elsewhere."""
    calibration: dict[str, Any] | None = None
    """What `calibrate` measured for these weights and thresholds, if it has been run."""
    groups: dict[str, Any] | None = None
    """The groups it used: `source` ("data", "jtt", "committee"), `count`, `minority_images`."""
    committee: CommitteeRecord | None = None
    """With `--method lwbc`: the `Consensus` on the training images, with their `paths`."""
    data: dict[str, Any] | None = None
    """Where the training data was, and under `cues` its image counts by group or factor."""
    hashes: SplitHashes = field(default=SplitHashes(), repr=False)
    """The hashes of its `train` and `val` files, by which commands leave training images out."""

    @property
    def image_shape(self) -> Shape:
        """The shape of one input of the model."""
        return self.preprocessing.shape if self.preprocessing else serving_shape(self.model)

    def read(self, *paths: str | os.PathLike[str]) -> Tensor:
        """Read and preprocess the image files at `paths`, as one batch for the model."""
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
    """The keys of `run.json` that commands read. The objects in it have other keys too."""

    classes: list[str] | None
    preprocessing: Preprocessing | None
    options: _Options
    validation: _Routing
    data_fingerprint: int
    calibration: _Routing | None
    groups: _Groups | None
    data: _Data | None


_HISTORY = ("options", "validation", "calibration", "groups", "data")


def read_run(folder: Path, backbone: nn.Module | None = None) -> Run:
    """Read a saved model. Its classes and preprocessing are None where the folder has none."""

    def read() -> Run:
        model, description = read_model(folder, backbone), read_description(folder)
        run = Run(
            model, **description, committee=_read_committee(folder), hashes=read_hashes(folder)
        )
        if run.classes is not None:
            with reporting_damage(folder / RUN.name):
                check_class_count(description, count_classes(model, run.image_shape))
        stated = as_metadata(len(run.classes or ()), run.classes, run.preprocessing)
        remember(model, stated | {"calibration": run.calibration})
        return run

    return read_whole(folder, read)


def write_description(run: Run, draft: Path) -> None:
    RUN.write(draft, {name: getattr(run, name) for name in _Description.__annotations__})


def read_description(folder: Path) -> dict[str, Any]:
    """Read `run.json` as the fields of a `Run`. An earlier release's `save` wrote none."""
    fields = RUN.read(folder, dict[str, Any]) if has_ours(folder, RUN.name) else {}
    with reporting_damage(folder / RUN.name):
        return parse_description(fields)


def parse_description(fields: dict[str, Any]) -> dict[str, Any]:
    """Check the types in a description, and fill in a blank history where it has none."""
    blank = {"options": {"model": "", "seed": 0}, "validation": {"exit_rates": []}}
    fields = dict.fromkeys(_Description.__annotations__) | blank | {"data_fingerprint": 0} | fields
    checked: Any = as_record(_Description, fields)
    for name in _HISTORY:  # restore the keys that are not checked
        checked[name] = checked[name] and fields[name] | checked[name]
    return checked


def recorded_options(folder: Path) -> dict[str, Any]:
    """Read the options that the folder's run was trained with. Empty if they cannot be read."""
    try:
        return dict(read_description(folder)["options"])
    except (OSError, ValueError):
        return {}


def load_backbone(folder: Path) -> Backbone:
    """Read a feature extractor from the folder of `occamnets pretrain` or of a plain model."""
    if (kind := kind_of(folder)) == "pretrained backbone":
        return read_whole(folder, lambda: read_backbone(folder))
    run = read_run(folder) if kind == "trained model" else None
    if run is None or isinstance(run.model, OccamNet) or not run.preprocessing:
        raise ValueError(
            f"{folder} holds no backbone. Give the --out folder of `occamnets pretrain`, or a "
            "plain model that is saved with its preprocessing, as by `occamnets train --plain`."
        )
    model = run.model
    model = model.backbone if isinstance(model, OnFeatures) else without_classifier(model)
    return Backbone(model, run.preprocessing, cast(Blueprint, blueprint_in(read_config(folder))))


def check_class_count(description: dict[str, Any], count: int) -> None:
    if (classes := description["classes"]) is not None and len(classes) != class_count(count):
        raise ValueError(f"it names {len(classes):,} classes, and num_classes is {count:,}")


def describe_data(data: DataSource, splits: Splits, folder: Path) -> dict[str, Any]:
    """Describe the training data as `Run.data` does, for the run in `folder`."""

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
    """Find the data that the run in `folder` was trained on. It may have changed or gone since."""
    if run.data is None:
        return None
    path, images = (
        name and Path(os.path.normpath(folder.resolve() / name))
        for name in (run.data["path"], run.data["image_folder"])
    )
    return DataSource(path, run.data["columns"], images, run.data["skip_bad_files"])


def check_hides_no_images(out: Path, data: DataSource, paths: Iterable[Path]) -> None:
    """Refuse an `out` that holds some of the images, since readers skip a folder with a model."""
    target, folders = out.resolve(), {path.parent for path in paths}
    if data.path.resolve() in target.parents and any(
        folder.resolve().is_relative_to(target) for folder in folders
    ):
        raise ValueError(f"{out} holds some of the images in {data}. Choose another --out.")


def hashes_by_path(paths: Iterable[Path]) -> dict[Path, int]:
    """Hash each image file's content, which is how a run records its splits."""
    unique = list(dict.fromkeys(paths))
    try:
        return dict(zip(unique, image_hashes(unique), strict=True))
    except (OSError, ValueError):
        check_images_open(unique, progress=True)  # whose error lists every bad file
        raise


@dataclass(frozen=True)
class CommitteeRecord(Consensus):
    """A `Consensus`, with the image that each of its entries is about."""

    paths: list[str]
    """Relative to the DATA folder, or to the CSV file's folder."""
    labels: list[str]
    hashes: list[int]
    """The hash of each image's content."""
    conflicting: list[bool] | None
    """Whether each image goes against the bias, if the data says so for all of them."""

    def file_in(self, data: Path, row: int) -> Path | None:
        """Find that row's image in `data`. None if it is missing, or its content has changed."""
        path = _root_of(data) / self.paths[row]
        with suppress(OSError, ValueError):
            if image_hash(path) == self.hashes[row]:
                return path
        return None

    def summary(self) -> dict[str, Any]:
        marks = self.conflicting if any(self.conflicting or ()) else None
        return {
            "members": self.members,
            "images": len(self.right),
            "hard_images": int(self.groups.sum()),
            "histogram": self.histogram().tolist(),
            "conflicting_histogram": marks and self.histogram(marks).tolist(),
            "enrichment": marks and self.enrichment(marks),
        }


class _Stored(TypedDict):
    right: list[int]
    members: int
    alpha: float
    paths: list[str]
    labels: list[str]
    hashes: list[int]
    conflicting: list[bool] | None


def write_committee(record: CommitteeRecord, draft: Path) -> None:
    COMMITTEE.write(draft, vars(record) | {"right": record.right.tolist()})


def _read_committee(folder: Path) -> CommitteeRecord | None:
    if not has_ours(folder, COMMITTEE.name):
        return None
    fields: Any = COMMITTEE.read(folder, _Stored)
    with reporting_damage(folder / COMMITTEE.name):
        if len({len(fields[key]) for key in ("right", "paths", "labels", "hashes")}) > 1:
            raise ValueError("its lists differ in length")
        return CommitteeRecord(torch.tensor(fields.pop("right")), **fields)


def _root_of(data: Path) -> Path:
    return data if data.is_dir() else data.parent


def name_within(data: Path, path: Path) -> str:
    return Path(os.path.relpath(path, _root_of(data))).as_posix()


def consensus_on(samples: Sequence[Sample], data: Path, record: CommitteeRecord) -> Consensus:
    """Put the committee's counts in the order of `samples`, all of which it must have seen."""
    seen = zip(record.paths, record.labels, record.hashes, strict=True)
    positions = {key: i for i, key in enumerate(seen)}
    hashed = zip(samples, image_hashes([sample.path for sample in samples]), strict=True)
    keys = [(name_within(data, sample.path), sample.label, key) for sample, key in hashed]
    if unknown := [key for key in keys if key not in positions]:
        raise ValueError(
            f"The committee did not see {len(unknown):,} of the training images, such as "
            f"{unknown[0][0]} with the label {unknown[0][1]!r}. Train it on this DATA, with this "
            "--seed."
        )
    right = record.right[[positions[key] for key in keys]]
    return Consensus(right, record.members, record.alpha)
