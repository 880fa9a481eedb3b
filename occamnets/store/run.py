"""What a biased committee made of a run's training images: its `committee.json`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import torch
from PIL import Image
from torch import Tensor, nn

from occamnets._common.files import read_whole, reporting_damage
from occamnets.data.images import image_hash, image_hashes, open_image
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import CueCounts, DataSource, Sample, Splits, count_cues
from occamnets.debias import Consensus, without_classifier
from occamnets.debias.committee import OnFeatures
from occamnets.model.net import OccamNet
from occamnets.serve.routers import Cascade
from occamnets.store.formats import COMMITTEE, RUN, SplitHashes, as_record, kind_of, read_hashes
from occamnets.store.model import Backbone, read_backbone, read_model


@dataclass(frozen=True)
class CommitteeRecord(Consensus):
    """A `Consensus`, with the image that each of its entries is about."""

    paths: list[str]
    """From the DATA folder, or from the CSV file's."""
    labels: list[str]
    hashes: list[int]
    """Of their content."""
    conflicting: list[bool] | None
    """Whether each goes against the bias, if the data told that of all of them."""

    def file_in(self, data: Path, row: int) -> Path | None:
        """None if DATA lacks that image, or has another by its name."""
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


def write_committee(findings: CommitteeRecord, draft: Path) -> None:
    COMMITTEE.write(draft, vars(findings) | {"right": findings.right.tolist()})


def read_committee(folder: Path) -> CommitteeRecord:
    fields: Any = COMMITTEE.read(folder, _Stored)
    with reporting_damage(folder / COMMITTEE.name):
        if len({len(fields[key]) for key in ("right", "paths", "labels", "hashes")}) > 1:
            raise ValueError("its lists differ in length")
        return CommitteeRecord(torch.tensor(fields.pop("right")), **fields)


def _root_of(data: Path) -> Path:
    return data if data.is_dir() else data.parent


def name_within(data: Path, path: Path) -> str:
    return Path(os.path.relpath(path, _root_of(data))).as_posix()


def consensus_on(samples: Sequence[Sample], data: Path, findings: CommitteeRecord) -> Consensus:
    """In the order of `samples`."""
    seen = zip(findings.paths, findings.labels, findings.hashes, strict=True)
    positions = {key: i for i, key in enumerate(seen)}
    hashed = zip(samples, image_hashes([sample.path for sample in samples]), strict=True)
    keys = [(name_within(data, sample.path), sample.label, key) for sample, key in hashed]
    if unknown := [key for key in keys if key not in positions]:
        raise ValueError(
            f"The committee did not see {len(unknown):,} of the training images, such as "
            f"{unknown[0][0]} with the label {unknown[0][1]!r}. Train it on this DATA, with this "
            "--seed."
        )
    right = findings.right[[positions[key] for key in keys]]
    return Consensus(right, findings.members, findings.alpha)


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
    committee: CommitteeRecord | None = None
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
    committee = read_committee(folder) if isinstance(model, OnFeatures) else None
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
