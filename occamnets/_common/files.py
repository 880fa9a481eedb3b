"""Write files and folders atomically, and replace only those that this package wrote.

The new files are written to `.draft`. Renaming that to `.ready` is the moment of change: the old
files are then deleted and the new ones moved up. If the writer dies before that moment, the draft
is dropped. If it dies after it, the next reader or writer finishes the move.
"""

import errno
import json
import os
import shutil
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import torch
from filelock import FileLock, Timeout
from torch import Tensor

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)

T = TypeVar("T")

LOCK_FILE = ".lock"
_DRAFT, _READY, _OUTDATED = ".draft", ".ready", ".outdated"
_SECONDS_FOR_ANOTHER_SAVE = 30
_claims: set[tuple[int, Path]] = set()  # the folders that each thread has locked


class FolderInUseError(OSError):
    pass


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` if the block succeeds."""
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


@contextmanager
def writing(folder: Path, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, whose files all go into `folder` if the block succeeds.

    Args:
        folder: its other files are left alone.
        outdated: patterns for those of its files that are deleted in the same step. They are
            read when the block ends.
    """
    draft = folder / _DRAFT
    with claiming(folder, wait=_SECONDS_FOR_ANOTHER_SAVE), reporting_no_room(folder):
        try:
            draft.mkdir()
            yield draft
            old = [*draft.iterdir(), *(path for each in outdated for path in folder.glob(each))]
            (draft / _OUTDATED).write_text(json.dumps([path.name for path in old]))
            for path in [*draft.glob("*"), *draft.glob("*/*")]:  # not a data set's many images
                if path.is_file():
                    flush(path)
            draft.replace(folder / _READY)
        finally:
            _delete(draft)
        _move_up(folder)


@contextmanager
def claiming(folder: Path, wait: float = 0) -> Iterator[None]:
    """Lock `folder` against other writers. The lock ends with the process, even a killed one."""
    claim = threading.get_ident(), folder.resolve()
    if claim in _claims:
        yield
        return
    check_writable(folder)
    new_folders = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / LOCK_FILE).is_symlink():  # locking would empty what it points to
        (folder / LOCK_FILE).unlink()
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(timeout=wait)
    except Timeout:
        raise FolderInUseError(
            f"Another process is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    _claims.add(claim)
    try:
        _move_up(folder)
        _delete(folder / _DRAFT)
        yield
    finally:
        _claims.remove(claim)
        with suppress(OSError):  # Windows deletes it on release
            (folder / LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):  # they stay if anything was written
            for each in new_folders:
                each.rmdir()


def read_whole(folder: Path, read: Callable[[], T]) -> T:
    """Return `read()`, and try again if a writer replaced the folder's files meanwhile."""
    while True:
        settle(folder)
        before = _versions(folder)
        try:
            result = read()
        except (OSError, ValueError):
            if _versions(folder) == before:
                raise
        else:
            if _versions(folder) == before:
                return result


def settle(folder: Path) -> None:
    """Wait for a change that is under way, or finish it if its writer died."""
    while (folder / _READY).exists():
        try:
            with claiming(folder):
                _move_up(folder)
        except FolderInUseError:
            time.sleep(0.01)


def check_writable(folder: Path, size: int = 1) -> None:
    """Raise unless `size` bytes can be written to `folder`, which need not exist yet."""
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
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn any failure to parse `path` into a ValueError that says it is damaged."""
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


def checksum(state: dict[str, Tensor]) -> str:
    crc = 0
    for key in sorted(state):
        crc = zlib.crc32(state[key].flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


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


def _versions(folder: Path) -> set[tuple[str, int, int]]:
    """Identify the present version of a model's files. Checkpoints and logs are left out."""
    versions = set()
    for pattern in ("*.json", "*.safetensors", _READY):
        for path in folder.glob(pattern):
            with suppress(FileNotFoundError):
                versions.add((path.name, (stat := path.stat()).st_ino, stat.st_mtime_ns))
    return versions


def _move_up(folder: Path) -> None:
    """Replace the folder's old files by those in `.ready`. It is safe to kill and run again."""
    ready = folder / _READY
    if ready.is_symlink():  # as in an archive from someone else
        raise OSError(f"{ready} is a link, which we never write. Delete it, and try again.")
    if not ready.exists():
        return
    if (ready / _OUTDATED).exists():
        outdated = json.loads((ready / _OUTDATED).read_text())
        for path in [path for path in folder.iterdir() if path.name in outdated]:
            _delete(path)
        (ready / _OUTDATED).unlink()
    for path in sorted(ready.iterdir()):
        path.replace(folder / path.name)
    ready.rmdir()


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
