"""Images inside an HDF5 file. Row 17 of `train.h5py` goes by the path `train.h5py/17`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SUFFIX = ".h5py"


def is_hdf5(path: Path) -> bool:
    return path.suffix == SUFFIX and path.is_file()


def image_paths(file: Path) -> list[Path]:
    with _opened(file) as content:
        return [file / str(row) for row in range(len(content["images"]))]


def read_column(file: Path, name: str) -> list[int] | None:
    """One integer for each image, if the file has that column."""
    with _opened(file) as content:
        if name not in content:
            return None
        values = content[name][()].ravel()
        if len(values) != len(content["images"]) or (values % 1).any():
            raise ValueError(f"{name!r} is not one integer for each image")
        return list(map(int, values))


def read_image(path: Path) -> Image.Image:
    with _opened(path.parent) as content:
        pixels = content["images"][int(path.name)]
        if not (pixels.min() >= -0.01 and pixels.max() <= 1.01):  # resizing can overshoot
            raise ValueError(f"image {path.name} has pixels outside 0 to 1")
    return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0))


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        import h5py
    except ImportError as error:
        raise ImportError(f'Reading {file} needs h5py: pip install "occamnets[hdf5]"') from error
    try:
        with h5py.File(file, "r", locking=False) as content:
            shape: tuple[int, ...] = getattr(content.get("images"), "shape", ())
            if len(shape) != 4 or shape[1] != 3:
                raise ValueError("it has no 'images' of shape (N, 3, height, width)")
            yield content
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{file} is not a COCO-on-Places file: {error}. Download or generate it again."
        ) from error
