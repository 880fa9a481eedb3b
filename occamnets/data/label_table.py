"""Read labelled images from a table: ours, Hugging Face's, or any whose columns are named."""

from __future__ import annotations

import difflib
import os
import shlex
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from occamnets.data.folders import split_folders
from occamnets.data.images import is_image, warn_of_repeats
from occamnets.data.samples import (
    SPLIT_NAMES,
    UNSPLIT,
    DataSource,
    Sample,
    Splits,
    abridged,
    clean_name,
    is_utf8,
    plain_spelling,
)
from occamnets.data.table import TABLE_SUFFIXES, Listing, check_length, read_listing

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_ROLES = ("path", "label", "group", "split", "conflicting")
_HUGGING_FACE_PATH = "file_name"
_FACTOR = "factor:"
_NUMBERED_SPLITS = {"0": "train", "1": "val", "2": "test"}  # as in Waterbirds and CelebA
_ANSWERS: dict[str, bool | None] = {"": None} | dict.fromkeys(("yes", "true", "1"), True)

# In the order in which they are suggested.
_LABEL_NAMES = ("label", "labels", "y", "class", "target", "category", "class_name", "class_id")
_PREDICTIONS = ["path", "label", "confidence", "exit"]
_ANSWERS |= dict.fromkeys(("no", "false", "0"), False)

Rows = dict[int, dict[str, str]]  # by line, and by role or factor


def read_table(source: DataSource, with_test: bool = True) -> Splits:
    """Empty if it has only test rows, and those are not asked for."""
    rows = _rows(source)
    splits, locate = _splits(source.path, rows), _locator(_image_folder(source))
    paths = {line: locate(row["path"]) for line, row in rows.items() if row["path"]}
    if not with_test:  # then no other check sees the test rows
        tested = {path for line, path in paths.items() if splits[line] == "test"}
        trained = {path for line, path in paths.items() if splits[line] in ("train", "val")}
        warn_of_repeats(sorted(tested & trained), "both training and test", "test")
        rows = {line: row for line, row in rows.items() if splits[line] != "test"}
    samples = {n: _sample(row, paths.get(n), f"{source}, line {n}") for n, row in rows.items()}
    _check_some_exist(source, samples)
    found: Splits = {}
    for line, sample in samples.items():
        found.setdefault(splits[line], []).append(sample)
    return found


def metadata_files(source: DataSource) -> dict[str, Path]:
    """Hugging Face's tables with labels: one at a folder's top, or one in each split's folder."""

    def table_in(folder: Path) -> Path | None:
        for file in filter(Path.is_file, (folder / name for name in _METADATA)):
            if {"path", "label"} <= _columns(source, _listing(replace(source, path=file))).keys():
                return file
        return None

    if file := table_in(source.path):
        return {UNSPLIT: file}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # reading the folder gives them
        folders = split_folders(source.path)
    return {name: file for name, folder in folders.items() if (file := table_in(folder))}


def _listing(source: DataSource) -> Listing:
    named = (name.lower() for name in source.columns.values())
    return read_listing(source.path, {*_ROLES, _HUGGING_FACE_PATH, *named})


def _columns(source: DataSource, listing: Listing) -> dict[str, str]:
    """The column for each role that the table has, and for each factor."""
    named = {role: name.strip().lower() for role, name in source.columns.items()}
    usual = {role: role for role in _ROLES}
    if "path" not in listing.header:
        usual["path"] = _HUGGING_FACE_PATH
    usual |= {name: name for name in listing.header if name.startswith(_FACTOR)}
    usual = {role: name for role, name in usual.items() if name not in named.values()}
    return {role: name for role, name in (usual | named).items() if name in listing.header}


def _rows(source: DataSource) -> Rows:
    listing = _listing(source)
    columns = _columns(source, listing)
    _check_header(source, listing, columns)
    if not listing.rows:
        raise ValueError(f"{source} lists no images to use. Add a row for each under the header.")
    _warn_of_unused(source, listing, columns)
    for line, row in listing.rows.items():
        for role, name in columns.items():
            _check_cell(row[name], role, f"{source}, line {line}", name)
    return {n: {role: row[c] for role, c in columns.items()} for n, row in listing.rows.items()}


def _check_cell(cell: object, role: str, where: str, column: str) -> None:
    if not isinstance(cell, str):
        advice = "Give one value: each image has one class."
        if role == "path":
            advice = "Save the images as files, and list their paths."
        raise ValueError(f"{where} has a list or an object under {column!r}. {advice}")
    check_length(cell, f"{where}, under {column!r},")
    if role != "path" and not is_utf8(cell):  # JSON can escape what UTF-8 cannot hold
        raise ValueError(f"{where} has {cell!r} under {column!r}, which is not UTF-8. Rename it.")


def _check_header(source: DataSource, listing: Listing, columns: dict[str, str]) -> None:
    has = f"Its columns are {abridged(listing.header)}." if listing.header else "It is empty."
    for role, name in source.columns.items():
        if role not in columns:
            raise ValueError(f"{source} has no column {name!r} for --{role}-column. {has}")
    if not {"path", "label"} <= columns.keys():
        options = suggested_options(source, listing)
        remedy = f"Try {options}" if options else "Name them with --path-column and --label-column."
        raise ValueError(
            f"{source} has no header with the columns 'path' and 'label'. {has} {remedy}"
        )
    for name in columns.values():
        check_length(name, f"A heading of {source}")
        if listing.header.count(name) > 1:
            raise ValueError(f"{source} has two {name!r} columns. Delete or rename one.")


def _warn_of_unused(source: DataSource, listing: Listing, columns: dict[str, str]) -> None:
    if not (unused := [name for name in listing.header if name and name not in columns.values()]):
        return
    advice = "--group-column NAME makes one the groups, and the heading factor:NAME a factor."
    for role in (role for role in _ROLES if role not in columns):
        if difflib.get_close_matches(role, unused, n=1, cutoff=0.85):
            advice = f"Did you mean {role!r}?"
    warnings.warn(
        f"{source}: the column(s) {abridged(unused)} are not used. {advice}", stacklevel=2
    )


def _splits(file: Path, rows: Rows) -> dict[int, str]:
    """Each line's."""
    if "split" not in next(iter(rows.values())):
        # Hugging Face takes them from the folders, as in train/1.jpg.
        tops = {
            n: SPLIT_NAMES.get(row["path"].split("/")[0].lower(), "") for n, row in rows.items()
        }
        in_folders = file.name in _METADATA and all(tops.values())
        return tops if in_folders else dict.fromkeys(rows, UNSPLIT)
    names, values = SPLIT_NAMES, {n: plain_spelling(r["split"]).lower() for n, r in rows.items()}
    if set(values.values()) == set(_NUMBERED_SPLITS):
        names = _NUMBERED_SPLITS
        warnings.warn(f"{file}: splits 0, 1 and 2 are read as train, val and test.", stacklevel=2)
    for line, value in values.items():
        if value not in names:
            problem = f"the split {rows[line]['split']!r}" if value else "no split"
            raise ValueError(f"{file}, line {line} has {problem}. Use train, val or test.")
    return {line: names[value] for line, value in values.items()}


def _sample(row: dict[str, str], path: Path | None, where: str) -> Sample:
    if path is None or not row["label"]:
        role = "path" if path is None else "label"
        raise ValueError(f"{where} has no {role}. Fill it in, or delete the row.")
    if (conflicting := plain_spelling(row.get("conflicting", "")).lower()) not in _ANSWERS:
        raise ValueError(f"{where} has {conflicting!r} under 'conflicting'. Use yes or no.")
    factors = tuple(
        (clean_name(column.removeprefix(_FACTOR)), clean_name(value))
        for column, value in row.items()
        if column.startswith(_FACTOR) and value
    )
    group = clean_name(row.get("group", "")) or None
    # Only by --source-column: a column that happens to be called source may mean a website.
    source = plain_spelling(clean_name(row.get("source", ""))) or None
    return Sample(path, clean_name(row["label"]), group, factors, _ANSWERS[conflicting], source)


def _image_folder(source: DataSource) -> Path:
    if source.image_folder is None:
        return source.path.parent
    for folder in (source.path.parent / source.image_folder, source.image_folder):
        if folder.is_dir():
            return folder
    raise FileNotFoundError(
        f"There is no folder {source.image_folder}, here or beside {source}. Check --image-folder."
    )


def _locator(root: Path) -> Callable[[str], Path]:
    """Finds the file that a cell names, with or without its extension."""

    @cache
    def by_stem(folder: Path) -> dict[str, list[Path]]:
        images = defaultdict(list)
        with suppress(OSError):
            for path in filter(is_image, sorted(folder.iterdir())):
                images[clean_name(path.stem)].append(path)
        return images

    def locate(cell: str) -> Path:
        name = cell.replace("\\", "/")
        # Files that came from macOS spell their accents differently from a typed list.
        for each in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
            if _is_file(root / each):
                return root / each
        path = root / name
        first, *others = by_stem(path.parent).get(clean_name(path.name), [path])
        if others:
            raise ValueError(f"{cell!r} may be {first} or {others[0]}. Give its extension.")
        return first

    return locate


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a name that is too long)


def _check_some_exist(source: DataSource, samples: dict[int, Sample]) -> None:
    """A few missing files are listed later, with the other bad ones."""
    if samples and not any(_is_file(sample.path) for sample in samples.values()):
        line, options = min(samples), suggested_options(source, _listing(source))
        raise FileNotFoundError(
            f"None of the files in {source} exists: line {line} names {samples[line].path}. "
            + (f"Try {options}" if options else "Say where its paths start with --image-folder.")
        )


class _Layout(NamedTuple):
    path_column: str
    image_folder: Path
    files: dict[int, Path]  # by line


def suggested_options(source: DataSource, listing: Listing) -> str | None:
    """The options that would read the table, if it names images up to three folders below it."""
    layout = _layout(source.path, listing)
    return layout and _options(source, listing, layout)


def check_no_table_is_missed(root: Path, labels: Mapping[Path, str]) -> None:
    """Refuses a folder in which a table labels the images otherwise than the folders' names do."""
    for file, listing in _tables_in(root):
        layout = _layout(file, listing)
        if not layout or not (candidates := _label_columns(listing, layout)):
            continue
        by_folder = {line: labels[path] for line, path in layout.files.items() if path in labels}
        if not by_folder or any(_corresponds(listing, column, by_folder) for column in candidates):
            continue
        remedy = (
            f"give {shlex.quote(str(file))} {_options(DataSource(file), listing, layout)}".strip()
        )
        if candidates[0] not in _LABEL_NAMES and len(set(by_folder.values())) > 1:
            warnings.warn(f"{file} is not used. If it has the labels, {remedy}", stacklevel=2)
        else:
            raise ValueError(
                f"{file} labels these images, and the folders' names do not agree with it. To go "
                f"by the folders, move the table away. To use it, in place of {root} {remedy}"
            )


def _tables_in(root: Path) -> Iterator[tuple[Path, Listing]]:
    splits = [path for path in sorted(root.iterdir()) if path.name.lower() in SPLIT_NAMES]
    files = chain(root.glob("[!.]*"), *(folder.glob("[!.]*") for folder in splits))
    tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    # Before Kaggle's sample_submission.csv and test.csv.
    for file in sorted(tables, key=lambda file: ("train" not in file.name.lower(), file.stem)):
        try:
            listing = read_listing(file, _LABEL_NAMES)
        except (ValueError, OSError, ImportError) as error:
            warnings.warn(f"Skipped a table that may have labels. {error}", stacklevel=2)
            continue
        if listing.header != _PREDICTIONS:
            yield file, listing


def _layout(file: Path, listing: Listing) -> _Layout | None:
    """The column that names the most images, if it names one in half of the rows."""
    images = defaultdict(list)
    nearby = chain.from_iterable(file.parent.glob("[!.]*/" * depth + "*") for depth in range(4))
    for path in filter(is_image, nearby):
        images[path.name].append(path)
        images[path.stem].append(path)
    layouts = [_match(file, listing, column, images) for column in listing.header if column]
    best = max(layouts, key=lambda layout: len(set(layout.files.values())), default=None)
    return best if best and 2 * len(set(best.files.values())) > len(listing.rows) else None


def _match(file: Path, listing: Listing, column: str, images: dict[str, list[Path]]) -> _Layout:
    starts: dict[int, dict[Path, Path]] = defaultdict(dict)  # by line, and by where the cell starts
    for line, row in listing.rows.items():
        cell = PurePosixPath(str(row[column]).replace("\\", "/"))
        for path in images.get(cell.name, ()):
            if cell.is_absolute() and path.absolute().parent == Path(cell.parent):
                starts[line][file.parent] = path
            elif path.parts[-len(cell.parts) : -1] == cell.parts[:-1]:
                starts[line][path.parents[len(cell.parts) - 1]] = path
    counts = Counter(folder for each in starts.values() for folder in each)
    # train.csv goes with train_images, though test_images has files of the same names.
    folder = max(counts, key=lambda f: (counts[f], file.stem in f.name), default=file.parent)
    files = {line: each.get(folder, min(each.values())) for line, each in starts.items()}
    return _Layout(column, folder, files)


def _label_columns(listing: Listing, layout: _Layout) -> list[str]:
    """Those that could be classes, the likeliest first."""

    def could_be(column: str) -> bool:
        values = len({str(row[column]) for row in listing.rows.values()})
        return values > 1 and (column in _LABEL_NAMES or values < len(listing.rows))

    named = [name for name in _LABEL_NAMES if name in listing.header]
    others = [name for name in listing.header if name not in (*named, "", "split")]
    return [name for name in named + others if name != layout.path_column and could_be(name)]


def _corresponds(listing: Listing, column: str, by_folder: dict[int, str]) -> bool:
    """Whether the column divides the images just as their folders do."""
    pairs = {(str(listing.rows[line][column]), label) for line, label in by_folder.items()}
    return 1 < len(pairs) == len({value for value, _ in pairs}) == len({x for _, x in pairs})


def _options(source: DataSource, listing: Listing, layout: _Layout) -> str:
    label = source.columns.get("label") or next(iter(_label_columns(listing, layout)), "NAME")
    options = []
    if layout.path_column not in ("path", "file_name"):
        options += ["--path-column", layout.path_column]
    if label != "label" and (label != "NAME" or "label" not in listing.header):
        options += ["--label-column", label]
    if layout.image_folder != source.path.parent:
        options += ["--image-folder", str(layout.image_folder)]
    return shlex.join(options)
