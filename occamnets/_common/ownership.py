"""Tell our files from other files with the same names, so that only ours are ever replaced."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

# Each of our JSON files has a `format_version`, and one of these.
_KEYS = {"exits", "plain", "data_fingerprint", "recipe", "report", "members", "steps"}
_CHECKSUM_IN_NAME = re.compile(r".+-[0-9a-f]{8}")


def check_replaces_only_ours(folder: Path, patterns: Iterable[str]) -> None:
    """Raise FileExistsError if something else wrote one of the files that match `patterns`.

    A file that cannot be identified, such as a damaged one, is ours if another of them is.
    """
    ours = {path: is_ours(path) for each in patterns for path in sorted(folder.glob(each))}
    for path, verdict in ours.items():
        if verdict is False or not any(ours.values()):
            raise FileExistsError(
                f"{folder} has another {path.name}, which occamnets did not write or cannot read. "
                "Choose another folder, or move that file away. Nothing was written."
            )


def is_ours(path: Path) -> bool | None:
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
    metadata = safetensors_metadata(path)
    return None if metadata is None else "crc32" in metadata


def safetensors_metadata(path: Path) -> dict[str, str] | None:
    """The metadata in a safetensors file's header. None if it has no header that can be read."""
    # safetensors' own reader maps the file, and opens no path that is not UTF-8.
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length < path.stat().st_size else b""
    try:
        return dict(dict(json.loads(header)).get("__metadata__") or {})
    except (ValueError, TypeError):
        return None
