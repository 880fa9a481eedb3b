"""Read labels from the names of folders or, as in BAR, of files."""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path

from occamnets.data.images import entries, files_under, is_image, only_images
from occamnets.data.samples import (
    SPLIT_NAMES,
    UNSPLIT,
    Sample,
    Splits,
    class_names,
    clean_name,
    is_utf8,
)

# What cameras and scripts put before the number is no class.
_LABEL_AND_NUMBER = re.compile(r"(?!(?:img|image|dsc[nf]?|pxl|photo)_)(.+)_\d+", re.IGNORECASE)
_LAYOUT = "Put each class's images in a folder of its own, or list them in a CSV file."


class UnlabelledError(ValueError):
    """Images are in no class folder, and their names give no class."""


def read_folders(root: Path, with_test: bool) -> Splits:
    folders = {name: f for name, f in split_folders(root).items() if with_test or name != "test"}
    splits = {name: _read_split(folder) for name, folder in folders.items()}
    classes = class_names(splits)
    for name, folder in folders.items():
        if not splits[name]:
            raise ValueError(f"{folder} holds no images. {_LAYOUT}")
        for path in entries(folder):
            if path.is_dir() and clean_name(path.name) not in classes:
                raise ValueError(f"The class folder {path} holds no images. Fill or remove it.")
    return splits


def has_labels(root: Path) -> bool:
    """Whether some split has class folders, or only files named <class>_<number>."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # reading the folder gives them
        listings = [entries(folder) for folder in split_folders(root).values()]
    labelled = [[_LABEL_AND_NUMBER.fullmatch(p.stem) for p in ps if is_image(p)] for ps in listings]
    return any(path.is_dir() for paths in listings for path in paths) or any(
        all(matches) and len({match[1] for match in matches if match}) > 1 for matches in labelled
    )


def split_folders(root: Path) -> dict[str, Path]:
    subfolders = [path for path in entries(root) if path.is_dir()]
    named = [path for path in subfolders if path.name.lower() in SPLIT_NAMES]
    others = [path for path in subfolders if path not in named]
    # Beside `bus` and `car`, a lone `train` with no folders in it is the class of trains.
    is_a_class = len(named) == 1 and others and not any(p.is_dir() for p in entries(named[0]))
    if not named or is_a_class:
        return {UNSPLIT: root}
    for other in others:
        warnings.warn(f"Skipped {other}: it is not train, val or test.", stacklevel=2)
    folders: dict[str, Path] = {}
    for path in named:
        first = folders.setdefault(SPLIT_NAMES[path.name.lower()], path)
        if first != path:
            raise ValueError(f"{first} and {path} are the same split. Merge them.")
    return folders


def _read_split(folder: Path) -> list[Sample]:
    inside = entries(folder)
    loose = [path for path in inside if is_image(path)]
    files = {
        file: _class_name(path.name, path)
        for path in inside
        if path.is_dir()
        for file in files_under(path)
    }
    if not files:
        return [Sample(path, _label_in_name(path)) for path in loose]
    if loose:
        warnings.warn(
            f"Skipped {len(loose)} image(s) that are in no class folder, such as {loose[0]}.",
            stacklevel=2,
        )
    return [Sample(path, files[path]) for path in only_images(list(files))]


def _label_in_name(path: Path) -> str:
    if match := _LABEL_AND_NUMBER.fullmatch(path.stem):
        return _class_name(match[1], path)
    raise UnlabelledError(
        f"{path} has no label: it is in no class folder, and is not named <class>_<number>. "
        f"{_LAYOUT}"
    )


def _class_name(name: str, path: Path) -> str:
    if not is_utf8(name):
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise ValueError(
            f"The name of {shown} is not UTF-8, so it cannot name a class. Rename it; if it came "
            "from a zip file, `convmv` can convert all such names."
        )
    return clean_name(name)
