"""Write one file whole, and say plainly why a file cannot be written or read."""

from __future__ import annotations

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` if the block succeeds."""
    check_writable(path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with reporting_no_room(path):
            yield partial
            flush(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def check_writable(folder: Path, size: int = 1) -> None:
    """That `size` bytes can go into `folder`, which need not exist yet."""
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        raise OSError(
            f"{existing} is not a folder that can be written to ({error.strerror}). Choose another."
        ) from error
    if size > 1 and (free := shutil.disk_usage(existing).free) < size:
        raise OSError(
            f"{folder} needs {size / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free. "
            "Free some space, or choose another folder."
        )


@contextmanager
def reporting_no_room(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(
            f"Cannot write {path}: {error.strerror}. What was there is unchanged. Free some "
            "space, or choose another place."
        ) from error


def write_json(path: Path, content: dict[str, Any], version: int) -> None:
    """To a path from `replacing`, or in a folder from `writing`."""
    text = json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False)
    # A path that is not UTF-8 becomes JSON's own escapes.
    path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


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
