"""Know an image by its content, whatever its name."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

from occamnets._common.progress import with_progress
from occamnets.data.images import open_image


def image_hashes(paths: Sequence[Path]) -> list[int]:
    return [image_hash(path) for path in with_progress(paths, "Reading images")]


def image_hash(path: Path) -> int:
    """A row of an HDF5 file has no bytes of its own."""
    return hash_of(path.read_bytes() if path.is_file() else open_image(path).tobytes())


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)
