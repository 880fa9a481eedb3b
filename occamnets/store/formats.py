"""The files that this package writes: their names, versions and checksums."""

import json
import re
import warnings
import zipfile
from collections.abc import Iterable
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from occamnets._common.files import checksum, reporting_damage, settle

Record = TypeVar("Record")


class Format(NamedTuple):
    """A file that holds its `format_version`. We write `version`, and read any up to it."""

    name: str
    version: int

    def write(self, draft: Path, record: Any) -> None:
        """Write a dataclass or a dict as JSON, into a folder from `writing`."""
        fields = asdict(record) if is_dataclass(type(record)) else record
        fields = {"format_version": self.version, **fields}
        text = json.dumps(fields, indent=2, ensure_ascii=False, default=asdict)
        # A path that is not UTF-8 becomes JSON's own escapes.
        (draft / self.name).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")

    def read(self, folder: Path, kind: type[Record]) -> Record:
        """Read the JSON as a `kind`, and check the type of every field."""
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
        """Remove `format_version` from the file's `fields`, and refuse one that is too new."""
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

Kind = Literal["pretrained backbone", "trained model", "cascade"]

_TRAINING = (CONFIG.name, WEIGHTS_FILE, CHECKPOINT.name, TRAINED_ON_FILE)
# The file that marks each kind of folder, and then the others that writing one replaces. Earlier
# releases could leave two kinds in a folder, which then opens as the first.
_FILES: dict[Kind, tuple[str, ...]] = {
    "pretrained backbone": (BACKBONE.name, *_TRAINING),
    "trained model": (*_TRAINING, RUN.name, COMMITTEE.name, FEATURES_FILE, CURVE_FILE),
    "cascade": (CASCADE.name, TRAINED_ON_FILE, *LARGE_FILES),
}


# Each of our JSON files has a `format_version`, and one of these.
_KEYS = {"exits", "plain", "data_fingerprint", "recipe", "report", "members", "steps"}


_CHECKSUM_IN_NAME = re.compile(r".+-[0-9a-f]{8}")


def _kinds_in(folder: Path) -> list[Kind]:
    settle(folder)
    kinds = [kind for kind, files in _FILES.items() if has_ours(folder, files[0])]
    is_run = has_ours(folder, RUN.name) and "pretrained backbone" not in kinds
    return ["trained model"] if is_run else kinds


def has_ours(folder: Path, name: str) -> bool:
    """Whether the folder has this file, and it is not seen to be another program's."""
    return _is_ours(folder / name) is not False


def kind_of(folder: Path) -> Kind | None:
    """Tell which kind of model the folder holds, even if its files are damaged."""
    return next(iter(_kinds_in(folder)), None)


def holds_cascade(folder: Path) -> bool:
    """Whether the folder holds a cascade. One that lies in a run's folder does not count."""
    return "cascade" in _kinds_in(folder)


def check_can_hold(folder: Path, kind: Kind, files: Iterable[str] = ()) -> None:
    """Raise FileExistsError unless `kind` can be written there. Every writer asks this first.

    A folder holds one model, which only another of its kind replaces. No one else's file is lost.
    `files` are those that will be written, if they are not all of the kind's.
    """
    for found in _kinds_in(folder):
        if found != kind:
            raise FileExistsError(
                f"{folder} holds a {found} ({_FILES[found][0]}), which a {kind} cannot replace. "
                "Choose another folder. Nothing was written."
            )
    check_replaces_only_ours(folder, files or _FILES[kind])


def check_free(out: Path, kind: Kind, overwrite: bool, other_way: str = "") -> None:
    """Check a command's --out as `check_can_hold` does, and replace nothing without `overwrite`."""
    check_can_hold(out, kind)
    weights = {WEIGHTS_FILE, CHECKPOINT.name}.intersection(_FILES[kind])
    found = kind_of(out)
    if (found or any((out / name).exists() for name in weights)) and not overwrite:
        raise FileExistsError(
            f"{out} already holds a {found or kind}. Choose another --out, or replace it with "
            f"--overwrite.{other_way}"
        )


def check_replaces_only_ours(folder: Path, patterns: Iterable[str]) -> None:
    """Raise FileExistsError if something else wrote one of the files that match `patterns`.

    A file that cannot be identified, such as a damaged one, is ours if another of them is.
    """
    ours = {path: _is_ours(path) for each in patterns for path in sorted(folder.glob(each))}
    for path, verdict in ours.items():
        if verdict is False or not any(ours.values()):
            raise FileExistsError(
                f"{folder} has another {path.name}, which occamnets did not write or cannot read. "
                "Choose another folder, or move that file away. Nothing was written."
            )


def _is_ours(path: Path) -> bool | None:
    """Whether occamnets wrote the file. None if the file does not show."""
    if _CHECKSUM_IN_NAME.fullmatch(path.stem):  # as a cascade's large files have
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    if path.suffix == ".json":
        try:
            fields = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            return start.split()[:2] == [b"{", b'"format_version":'] or None
        return isinstance(fields, dict) and "format_version" in fields and bool(_KEYS & {*fields})
    if path.suffix == ".pt":
        if zipfile.is_zipfile(path):
            return b"format_version" in start
        return None if b"PK".startswith(start[:2]) else False
    metadata = _metadata(path)
    return None if metadata is None else "crc32" in metadata


def warn_of_stale_files(folder: Path) -> None:
    """Warn of any export or report in a folder whose model has just changed."""
    for name, remedy in ((ONNX_FILE, "Export it again"), (REPORT_FILE, "Write it again")):
        if (folder / name).exists():
            warnings.warn(f"{folder / name} is now out of date. {remedy}.", stacklevel=2)


def write_weights(path: Path, state: dict[str, Tensor], *signatures: Tensor) -> None:
    """Write safetensors with a checksum, to a path from `replacing` or `writing`.

    A signature is an output on a fixed image, by which a reader checks the model that it built.
    The model's own comes first, and then those of its exits.
    """
    # Copies, because safetensors refuses tied and channels-last tensors.
    state = {key: value.to("cpu", copy=True).contiguous() for key, value in state.items()}
    own, *of_exits = [each.tolist() for each in signatures] or [[]]
    metadata = {"crc32": checksum(state), "signature": json.dumps(own)}
    if of_exits:
        metadata["exit_signatures"] = json.dumps(of_exits)
    path.write_bytes(safetensors.torch.save(state, metadata))


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a state dict and verify its checksum, which another tool's file does not have."""
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}. Copy the whole folder.")
    with reporting_damage(path):
        # Not by its path: safetensors would map the file, and opens no path that is not UTF-8.
        state = safetensors.torch.load(path.read_bytes())
        metadata = _metadata(path) or {}
        if "crc32" in metadata and metadata["crc32"] != checksum(state):
            raise ValueError("its checksum is wrong")
    return state


def read_signatures(path: Path) -> list[Tensor]:
    """Read the model's signature and then its exits', as far as the file has them."""
    metadata = _metadata(path) or {}
    with reporting_damage(path):
        whole = [json.loads(metadata["signature"])] if "crc32" in metadata else []
        return list(map(torch.tensor, whole + json.loads(metadata.get("exit_signatures", "[]"))))


def _metadata(path: Path) -> dict[str, str] | None:
    """Read the metadata in a safetensors file's header. None if the header cannot be read."""
    # safetensors' own reader maps the file, and opens no path that is not UTF-8.
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length < path.stat().st_size else b""
    try:
        return dict(dict(json.loads(header)).get("__metadata__") or {})
    except (ValueError, TypeError):
        return None


class SplitHashes(NamedTuple):
    """The `image_hash` of each file in a run's splits. Empty where they were not recorded."""

    train: frozenset[int] = frozenset()
    """These include the training images of every run that it was made from."""
    val: frozenset[int] = frozenset()

    def union(self, other: "SplitHashes") -> "SplitHashes":
        train = self.train | other.train
        return SplitHashes(train, (self.val | other.val) - train)


def write_hashes(hashes: SplitHashes, draft: Path) -> None:
    train, val = (torch.tensor(sorted(each), dtype=torch.int64) for each in hashes)
    write_weights(draft / TRAINED_ON_FILE, {"hashes": train} | ({"val": val} if len(val) else {}))


def read_hashes(folder: Path) -> SplitHashes:
    if not (file := folder / TRAINED_ON_FILE).is_file():
        return SplitHashes()
    state = read_weights(file)
    with reporting_damage(file):
        val = state["val"].tolist() if "val" in state else ()
        return SplitHashes(frozenset(state["hashes"].tolist()), frozenset(val))
