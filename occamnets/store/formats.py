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

Kind = Literal["trained model", "pretrained backbone", "cascade"]

# In this order, since a backbone has a run's weights and checkpoint too.
_MARKS: dict[Kind, tuple[str, ...]] = {
    "pretrained backbone": (BACKBONE.name,),
    "trained model": (RUN.name, CONFIG.name, WEIGHTS_FILE, CHECKPOINT.name),
    "cascade": (CASCADE.name,),
}


def kind_of(folder: Path) -> Kind | None:
    settle(folder)
    kinds = (kind for kind, names in _MARKS.items() if any((folder / n).exists() for n in names))
    return next(kinds, None)


def holds_cascade(folder: Path) -> bool:
    """Even beside the model that it was made from, unless that is a whole run."""
    settle(folder)
    return (folder / CASCADE.name).is_file() and not (folder / RUN.name).is_file()


def check_free(out: Path, kind: Kind, overwrite: bool, other_way: str = "") -> None:
    """`overwrite` lets a command replace only the kind of folder that it writes."""
    found = kind_of(out)
    if found not in (None, kind):
        raise FileExistsError(f"{out} holds a {found}. Choose another --out.")
    if found and not overwrite:
        raise FileExistsError(
            f"{out} already holds a {found}. Choose another --out, or replace it with --overwrite."
            f"{other_way}"
        )


def warn_of_stale_files(folder: Path) -> None:
    """For whatever has just changed the folder's model."""
    for name, remedy in ((ONNX_FILE, "Export it again"), (REPORT_FILE, "Write it again")):
        if (folder / name).exists():
            warnings.warn(f"{folder / name} is now out of date. {remedy}.", stacklevel=2)
