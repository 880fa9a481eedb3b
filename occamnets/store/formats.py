"""The files that we write, their format versions, and what kind of folder they make."""

from __future__ import annotations

import json
import warnings
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from occamnets._common.files import reporting_damage, write_json
from occamnets._common.folders import settle
from occamnets._common.ownership import check_replaces_only_ours, is_ours

Record = TypeVar("Record")


class Format(NamedTuple):
    """A file that holds its `format_version`. We write `version`, and read any up to it."""

    name: str
    version: int

    def write(self, draft: Path, record: Any) -> None:
        """A dataclass or a dict as JSON, into a folder from `writing`."""
        fields = asdict(record) if is_dataclass(type(record)) else record
        write_json(draft / self.name, fields, self.version)

    def read(self, folder: Path, kind: type[Record]) -> Record:
        """The JSON as a `kind`, with the type of every field checked."""
        if not (path := folder / self.name).is_file():
            problem = f"has no {self.name}" if folder.exists() else "does not exist"
            raise FileNotFoundError(
                f"{folder} {problem}. Give a whole folder that `save` or an occamnets command "
                "wrote."
            )
        with reporting_damage(path):
            fields = dict(json.loads(path.read_bytes()))
        self.check_version(folder, fields)
        with reporting_damage(path):
            return as_record(kind, fields)

    def check_version(self, folder: Path, fields: dict[str, Any]) -> None:
        """Takes `format_version` out of the file's `fields`."""
        with reporting_damage(path := folder / self.name):
            version = int(fields.pop("format_version"))
        if version > self.version:
            raise ValueError(
                f"{path} has format version {version}, from a newer occamnets; this one reads up "
                f"to version {self.version}. Upgrade occamnets."
            )


def as_record(kind: type[Record], fields: Any) -> Record:
    # Not strict, since a user's `wide_heads=1` is saved as it was given.
    return msgspec.convert(fields, kind, strict=False)


CONFIG = Format("config.json", 1)
RUN = Format("run.json", 1)
BACKBONE = Format("backbone.json", 1)
CASCADE = Format("cascade.json", 1)
COMMITTEE = Format("committee.json", 1)
CHECKPOINT = Format("checkpoint.pt", 1)

WEIGHTS_FILE = "model.safetensors"
TRAINED_ON_FILE = "trained-on.safetensors"
FEATURES_FILE = "features.safetensors"
CURVE_FILE = "calibration.png"
CASCADE_PLOT = "speed-up.png"
ONNX_FILE = "model.onnx"
REPORT_FILE = "report.html"

_CHECKSUM = "[0-9a-f]" * 8
LARGE_FILES = (  # of a cascade
    f"step-*-{_CHECKSUM}.onnx",
    f"original-{_CHECKSUM}.onnx",
    f"model-{_CHECKSUM}",
    f"taught-*-{_CHECKSUM}.safetensors",
)

Kind = Literal["pretrained backbone", "trained model", "saved model", "cascade"]

_MODEL = (CONFIG.name, WEIGHTS_FILE)
_TRAINING = (*_MODEL, CHECKPOINT.name, TRAINED_ON_FILE)
# The file that marks each kind of folder, and then the others that writing one replaces. Earlier
# releases could leave two kinds in a folder, which then opens as the first.
_FILES: dict[Kind, tuple[str, ...]] = {
    "pretrained backbone": (BACKBONE.name, *_TRAINING),
    "trained model": (RUN.name, *_TRAINING, COMMITTEE.name, FEATURES_FILE, CURVE_FILE),
    "saved model": _MODEL,
    "cascade": (CASCADE.name, TRAINED_ON_FILE, *LARGE_FILES),
}


def _kinds_in(folder: Path) -> list[Kind]:
    settle(folder)
    kinds = [kind for kind, files in _FILES.items() if is_ours(folder / files[0]) is not False]
    return kinds[:1] if "trained model" in kinds else kinds


def kind_of(folder: Path) -> Kind | None:
    """Which of our kinds of folder this is, even if it is damaged."""
    return next(iter(_kinds_in(folder)), None)


def holds_cascade(folder: Path) -> bool:
    """Even beside the model that it was made from, unless that is a whole run."""
    return "cascade" in _kinds_in(folder)


def check_can_hold(folder: Path, kind: Kind) -> None:
    """Raise FileExistsError unless `kind` can be written there. Every writer asks this first.

    A folder holds one model, which only another of its kind replaces. No one else's file is lost.
    """
    for found in _kinds_in(folder):
        if found != kind and (found, kind) != ("saved model", "trained model"):
            raise FileExistsError(
                f"{folder} holds a {found} ({_FILES[found][0]}), which a {kind} cannot replace. "
                "Choose another folder. Nothing was written."
            )
    check_replaces_only_ours(folder, _FILES[kind])


def check_free(out: Path, kind: Kind, overwrite: bool, other_way: str = "") -> None:
    """The same for a command, which replaces even its own kind only with `overwrite`."""
    check_can_hold(out, kind)
    weights = {WEIGHTS_FILE, CHECKPOINT.name}.intersection(_FILES[kind])
    found = kind_of(out)
    if (found or any((out / name).exists() for name in weights)) and not overwrite:
        raise FileExistsError(
            f"{out} already holds a {found or kind}. Choose another --out, or replace it with "
            f"--overwrite.{other_way}"
        )


def warn_of_stale_files(folder: Path) -> None:
    """For whatever has just changed the folder's model."""
    for name, remedy in ((ONNX_FILE, "Export it again"), (REPORT_FILE, "Write it again")):
        if (folder / name).exists():
            warnings.warn(f"{folder / name} is now out of date. {remedy}.", stacklevel=2)
