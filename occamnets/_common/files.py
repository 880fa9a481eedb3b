"""Write files so that a crash leaves the old one or the new one, never a part."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any], version: int) -> None:
    text = json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False)
    with replacing(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, newest_version: int) -> dict[str, Any]:
    with reporting_damage(path):
        content = dict(json.loads(path.read_bytes()))
    check_version(path, content, newest_version)
    return content


def check_version(path: Path, content: dict[str, Any], newest_version: int) -> None:
    """Takes `format_version` out of `content`."""
    with reporting_damage(path):
        version = int(content.pop("format_version"))
    if version > newest_version:
        raise ValueError(
            f"{path} has format version {version}, from a newer occamnets; this one reads up to "
            f"version {newest_version}. Upgrade occamnets."
        )


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # each parser has its own
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"{path} is damaged ({cause.partition(chr(10))[0] or type(error).__name__}). "
            "Restore it from a copy, or save it again."
        ) from error
