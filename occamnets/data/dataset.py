"""Read the DATA that a command is given, in whichever layout it has, and serve its images."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, StackDataset

from occamnets.data import images, manifest, published
from occamnets.data.images import entries, files_under, is_image, open_image
from occamnets.data.samples import SPLIT_NAMES, UNSPLIT, DataSource, Sample, Splits, class_names
from occamnets.data.spelling import abridged, clean_name, is_utf8, spelled_as, with_one_spelling
from occamnets.data.table import TABLE_SUFFIXES

# BAR's file names. What cameras and scripts put before a number is not a class.
_LABEL_AND_NUMBER = re.compile(r"(?!(?:img|image|dsc[nf]?|pxl|photo)_)(.+)_\d+", re.IGNORECASE)
_LAYOUT = "Put each class's images in a folder of its own, or list them in a CSV file."


def read_splits(data: DataSource | Path, with_test: bool = True) -> Splits:
    """Read a table, a published set or class folders as labelled images by split.

    Without `with_test`, the test split needs no labels and is left out, which may leave nothing.
    """
    source = data if isinstance(data, DataSource) else DataSource(data)
    if not source.path.exists():
        raise FileNotFoundError(f"{data} does not exist. Give a folder of images or a CSV file.")
    if images.is_hdf5(source.path):
        raise ValueError(
            f"{data} is one part of a data set. Give its folder, and choose a --split."
        )
    if not source.path.is_dir():
        splits = with_one_spelling(manifest.read_manifest(source, with_test), source.path)
    elif read_published := _published_reader(source.path):
        splits = read_published(source, with_test)
    else:
        splits = with_one_spelling(_read_folder(source, with_test), source.path)
    return images.without_bad_files(splits) if source.skip_bad_files else splits


def image_files(data: DataSource, with_test: bool) -> dict[str, list[Path]]:
    """List each split's images, for work that needs no labels. Folders may nest to any depth."""
    if not _is_plain_folder(data):
        return {n: [s.path for s in each] for n, each in read_splits(data, with_test).items()}
    data.check_needs_no_table()
    folders = _split_folders(data.path, with_test)
    return {name: images.find_images([f], data.skip_bad_files) for name, f in folders.items()}


def is_unlabelled(data: DataSource) -> bool:
    """Whether DATA is a folder with no table, no class folders and no <class>_<number> names."""
    if not _is_plain_folder(data):
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are given when the folder is read
        listings = [entries(folder) for folder in _split_folders(data.path).values()]
    for paths in listings:
        labels = {_label_in_name(path) for path in paths if is_image(path)}
        if any(map(Path.is_dir, paths)) or (len(labels) > 1 and None not in labels):
            return False
    return True


def labelled_images(
    samples: Sequence[Sample], classes: Sequence[str], transform: Callable[[Image.Image], Tensor]
) -> Dataset[Any]:
    """Make a dataset of pairs: a transformed image, and its label's position in `classes`."""
    numbers = {name: number for number, name in enumerate(classes)}
    spelled = spelled_as(classes, {sample.label for sample in samples})
    if odd := next((sample for sample in samples if spelled[sample.label] not in numbers), None):
        raise ValueError(
            f"{odd.path} has the label {odd.label!r}, which is not one of the model's "
            f"classes ({abridged(classes)}). Rename the label, or leave those images out."
        )
    labels: Any = [numbers[spelled[sample.label]] for sample in samples]
    return StackDataset(ImageFiles([sample.path for sample in samples], transform), labels)


@dataclass(eq=False)
class ImageFiles(Dataset[Tensor]):
    """A dataset that reads and transforms each image file when it is asked for."""

    paths: Sequence[Path]
    transform: Callable[[Image.Image], Tensor]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(open_image(self.paths[index]))


def _published_reader(folder: Path) -> Callable[[DataSource, bool], Splits] | None:
    found = (read for pattern, read in published.READERS.items() if any(folder.glob(pattern)))
    return next(found, None)


def _is_plain_folder(data: DataSource) -> bool:
    return data.path.is_dir() and not _published_reader(data.path) and not _metadata_files(data)


def _metadata_files(source: DataSource) -> dict[str, Path]:
    """Find Hugging Face's tables of labels: one at the top, or one in each split's folder."""

    def table_in(folder: Path) -> Path | None:
        files = filter(Path.is_file, (folder / name for name in manifest.METADATA_FILES))
        return next((f for f in files if manifest.has_labels(replace(source, path=f))), None)

    if file := table_in(source.path):
        return {UNSPLIT: file}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are given when the folder is read
        folders = _split_folders(source.path)
    return {name: file for name, folder in folders.items() if (file := table_in(folder))}


def _read_folder(source: DataSource, with_test: bool) -> Splits:
    """Take the labels from Hugging Face's tables if there are any, and otherwise from names."""
    root, tables = source.path, _metadata_files(source)
    if UNSPLIT in tables:
        return _read_metadata(replace(source, path=tables[UNSPLIT]), with_test)
    if not tables:
        source.check_needs_no_table()
        return _read_names_unless_a_table_differs(root, with_test)
    splits = {}
    for name, folder in _split_folders(root, with_test).items():
        if name in tables:
            found = _read_metadata(replace(source, path=tables[name]), with_test=True)
        else:
            found = _read_names(folder, with_test=True)
        splits[name] = list(chain(*found.values()))
    return splits


def _read_metadata(table: DataSource, with_test: bool) -> Splits:
    splits = manifest.read_manifest(table, with_test)
    listed = {sample.path for sample in chain(*splits.values())}
    files = files_under(table.path.parent) if with_test or UNSPLIT in splits else ()
    if others := [path for path in files if path not in listed and is_image(path)]:
        warnings.warn(
            f"Skipped {len(others):,} image(s) that {table} does not list, such as {others[0]}.",
            stacklevel=2,
        )
    return splits


class _UnlabelledError(ValueError):
    """An image is in no class folder, and its name gives no class."""


def _read_names_unless_a_table_differs(root: Path, with_test: bool) -> Splits:
    def check_tables(labels: dict[Path, str]) -> None:
        folders = [root, *(p for p in sorted(root.iterdir()) if p.name.lower() in SPLIT_NAMES)]
        files = chain(*(folder.glob("[!.]*") for folder in folders))
        tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
        # Kaggle's train.csv comes before its sample_submission.csv and test.csv.
        for file in sorted(tables, key=lambda file: ("train" not in file.name.lower(), file.stem)):
            manifest.check_agrees_with_folders(file, root, labels)

    try:
        splits = _read_names(root, with_test)
    except _UnlabelledError:  # a table of those images would be the better remedy
        check_tables({p: "" for folder in _split_folders(root).values() for p in folder.iterdir()})
        raise
    check_tables({sample.path: sample.label for sample in chain(*splits.values())})
    return splits


def _split_folders(root: Path, with_test: bool = True) -> dict[str, Path]:
    """Find the folder of each split. If there are none, `root` is the one folder of UNSPLIT."""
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
    return {name: folder for name, folder in folders.items() if with_test or name != "test"}


def _read_names(root: Path, with_test: bool) -> Splits:
    """Label each image by its class folder or, where there are none, by its own name."""
    folders = _split_folders(root, with_test)
    splits = {name: _read_split(folder) for name, folder in folders.items()}
    classes = class_names(splits)
    for name, folder in folders.items():
        if not splits[name]:
            raise ValueError(f"{folder} holds no images. {_LAYOUT}")
        for path in entries(folder):
            if path.is_dir() and clean_name(path.name) not in classes:
                raise ValueError(f"The class folder {path} holds no images. Fill or remove it.")
    return splits


def _read_split(folder: Path) -> list[Sample]:
    inside = entries(folder)
    loose, subfolders = list(filter(is_image, inside)), filter(Path.is_dir, inside)
    labels = {file: _class_name(sub.name, sub) for sub in subfolders for file in files_under(sub)}
    if not labels:
        return [Sample(path, _class_name(_label_in_name(path), path)) for path in loose]
    if loose:
        warnings.warn(
            f"Skipped {len(loose)} image(s) that are in no class folder, such as {loose[0]}.",
            stacklevel=2,
        )
    return [Sample(path, labels[path]) for path in images.only_images(list(labels))]


def _label_in_name(path: Path) -> str | None:
    return match[1] if (match := _LABEL_AND_NUMBER.fullmatch(path.stem)) else None


def _class_name(name: str | None, path: Path) -> str:
    if name is None:
        raise _UnlabelledError(
            f"{path} has no label: it is in no class folder, and is not named <class>_<number>. "
            f"{_LAYOUT}"
        )
    if not is_utf8(name):
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise ValueError(
            f"The name of {shown} is not UTF-8, so it cannot name a class. Rename it; if it came "
            "from a zip file, `convmv` can convert all such names."
        )
    return clean_name(name)
