"""Read a manifest, which is a table of image paths and labels, and guess an unknown one's columns.

A column's role is "path", "label", "group", "split", "conflicting", "source" or "factor:NAME".
"""

import difflib
import os
import shlex
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from occamnets.data.images import is_image, warn_of_leaks
from occamnets.data.samples import NUMBERED_SPLITS, SPLIT_NAMES, UNSPLIT, DataSource, Sample, Splits
from occamnets.data.spelling import abridged, clean_name, is_utf8, plain_spelling
from occamnets.data.table import PREDICTION_COLUMNS, Records, check_length, read_table

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # Hugging Face's
_ROLES = ("path", "label", "group", "split", "conflicting")
_FACTOR = "factor:"
_YES_NO = {"": None, "yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
# In the order in which they are suggested.
_LABEL_NAMES = ("label", "labels", "y", "class", "target", "category", "class_name", "class_id")
_is_file = os.path.isfile  # Path.is_file raises on a name that is too long


def read_manifest(source: DataSource, with_test: bool = True) -> Splits:
    """Read the labelled images that a table lists. Without `with_test`, there may be none."""
    table, columns = _open(source)
    _check_header(source, table, columns)
    rows = {n: _by_role(row, columns, f"{source}, line {n}") for n, row in table.rows.items()}
    splits, locate = _split_by_line(source.path, rows), _locator(source)
    paths = {line: locate(row["path"]) for line, row in rows.items() if row["path"]}
    if not with_test:  # then no other check sees the test rows
        tested = {path for line, path in paths.items() if splits[line] == "test"}
        trained = {path for line, path in paths.items() if splits[line] in ("train", "val")}
        warn_of_leaks(sorted(tested & trained), "both training and test", "test")
        rows = {line: row for line, row in rows.items() if splits[line] != "test"}
    found: Splits = {}
    for line, row in rows.items():
        sample = _sample(row, paths.get(line), f"{source}, line {line}")
        found.setdefault(splits[line], []).append(sample)
    # A few missing files are listed later, with the other bad ones.
    if rows and not any(_is_file(paths[line]) for line in rows):
        raise FileNotFoundError(
            f"None of the files in {source} exists: line {min(rows)} names {paths[min(rows)]}. "
            + _suggestion(source, table, "Say where its paths start with --image-folder.")
        )
    return found


def has_labels(source: DataSource) -> bool:
    return {"path", "label"} <= _open(source)[1].keys()


def _open(source: DataSource) -> tuple[Records, dict[str, str]]:
    """Read the table, and name its column for each role that it has."""
    given = source.columns.values()
    table = read_table(source.path, {*_ROLES, "file_name", *map(str.lower, given)})
    named = {role: name.strip().lower() for role, name in source.columns.items()}
    usual = {role: role for role in _ROLES}
    if "path" not in table.header:
        usual["path"] = "file_name"  # as in Hugging Face
    usual |= {name: name for name in table.header if name.startswith(_FACTOR)}
    usual = {role: name for role, name in usual.items() if name not in named.values()}
    return table, {role: name for role, name in (usual | named).items() if name in table.header}


def _check_header(source: DataSource, table: Records, columns: dict[str, str]) -> None:
    has = f"Its columns are {abridged(table.header)}." if table.header else "It is empty."
    for role, name in source.columns.items():
        if role not in columns:
            raise ValueError(f"{source} has no column {name!r} for --{role}-column. {has}")
    if not {"path", "label"} <= columns.keys():
        raise ValueError(
            f"{source} has no header with the columns 'path' and 'label'. {has} "
            + _suggestion(source, table, "Name them with --path-column and --label-column.")
        )
    for name in columns.values():
        check_length(name, f"A heading of {source}")
        if table.header.count(name) > 1:
            raise ValueError(f"{source} has two {name!r} columns. Delete or rename one.")
    if not table.rows:
        raise ValueError(f"{source} lists no images to use. Add a row for each under the header.")
    if unused := [name for name in table.header if name and name not in columns.values()]:
        advice = "--group-column NAME makes one the groups, and the heading factor:NAME a factor."
        for role in _ROLES:
            if role not in columns and difflib.get_close_matches(role, unused, n=1, cutoff=0.85):
                advice = f"Did you mean {role!r}?"
        warnings.warn(
            f"{source}: the column(s) {abridged(unused)} are not used. {advice}", stacklevel=2
        )


def _by_role(row: dict[str, Any], columns: dict[str, str], where: str) -> dict[str, str]:
    """Check the cells that are used, and return them by their column's role."""
    for role, name in columns.items():
        if not isinstance(cell := row[name], str):
            advice = "Give one value: each image has one class."
            if role == "path":
                advice = "Save the images as files, and list their paths."
            raise ValueError(f"{where} has a list or an object under {name!r}. {advice}")
        check_length(cell, f"{where}, under {name!r},")
        if role != "path" and not is_utf8(cell):  # JSON can escape what UTF-8 cannot hold
            raise ValueError(f"{where} has {cell!r} under {name!r}, which is not UTF-8. Rename it.")
    return {role: row[name] for role, name in columns.items()}


def _split_by_line(file: Path, rows: dict[int, dict[str, str]]) -> dict[int, str]:
    if "split" not in next(iter(rows.values())):
        # Hugging Face takes them from the folders, as in train/1.jpg.
        tops = {n: SPLIT_NAMES.get(r["path"].split("/")[0].lower(), "") for n, r in rows.items()}
        in_folders = file.name in METADATA_FILES and all(tops.values())
        return tops if in_folders else dict.fromkeys(rows, UNSPLIT)
    names, values = SPLIT_NAMES, {n: plain_spelling(r["split"]).lower() for n, r in rows.items()}
    if set(values.values()) == set(NUMBERED_SPLITS):
        names = NUMBERED_SPLITS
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
    if (conflicting := plain_spelling(row.get("conflicting", "")).lower()) not in _YES_NO:
        raise ValueError(f"{where} has {conflicting!r} under 'conflicting'. Use yes or no.")
    factors = tuple(
        (clean_name(role.removeprefix(_FACTOR)), clean_name(value))
        for role, value in row.items()
        if role.startswith(_FACTOR) and value
    )
    group = clean_name(row.get("group", "")) or None
    # Only by --source-column: a column that happens to be called source may mean a website.
    source = plain_spelling(clean_name(row.get("source", ""))) or None
    return Sample(path, clean_name(row["label"]), group, factors, _YES_NO[conflicting], source)


def _locator(source: DataSource) -> Callable[[str], Path]:
    """Make a function that finds the file that a cell names, with or without its extension."""
    root = source.path.parent
    if given := source.image_folder:
        root = root / given if (root / given).is_dir() else given
        if not root.is_dir():
            raise FileNotFoundError(
                f"There is no folder {given}, here or beside {source}. Check --image-folder."
            )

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


def check_agrees_with_folders(file: Path, root: Path, labels: Mapping[Path, str]) -> None:
    """Refuse a table in `root` that labels its images otherwise than the folders' `labels` do."""
    try:
        table = read_table(file, _LABEL_NAMES)
    except (ValueError, OSError, ImportError) as error:
        warnings.warn(f"Skipped a table that may have labels. {error}", stacklevel=2)
        return
    is_ours = tuple(table.header) == PREDICTION_COLUMNS
    if is_ours or not (guess := _guess_columns(DataSource(file), table)):
        return
    by_folder = {line: labels[path] for line, path in guess.files.items() if path in labels}

    def agrees(column: str) -> bool:
        pairs = {(str(table.rows[line][column]), label) for line, label in by_folder.items()}
        return 1 < len(pairs) == len({value for value, _ in pairs}) == len({x for _, x in pairs})

    if not (by_folder and guess.label_columns) or any(map(agrees, guess.label_columns)):
        return
    remedy = f"give {shlex.join([str(file), *guess.options])}"
    if guess.label_columns[0] in _LABEL_NAMES or len(set(by_folder.values())) == 1:
        raise ValueError(
            f"{file} labels these images, and the folders' names do not agree with it. To go "
            f"by the folders, move the table away. To use it, in place of {root} {remedy}"
        )
    warnings.warn(f"{file} is not used. If it has the labels, {remedy}", stacklevel=2)


def _suggestion(source: DataSource, table: Records, otherwise: str) -> str:
    guess = _guess_columns(source, table)
    return f"Try {shlex.join(guess.options)}" if guess and guess.options else otherwise


class _Guess(NamedTuple):
    files: dict[int, Path]  # by line
    label_columns: list[str]  # the likeliest first
    options: list[str]  # that would read the table


def _guess_columns(source: DataSource, table: Records) -> _Guess | None:
    """Guess how to read a table if most rows name an image up to three folders below it."""
    file, images = source.path, defaultdict(list)
    nearby = chain.from_iterable(file.parent.glob("[!.]*/" * depth + "*") for depth in range(4))
    for path in filter(is_image, nearby):
        images[path.name].append(path)
        images[path.stem].append(path)
    matches = {column: _match(file, table, column, images) for column in table.header if column}
    counts = {column: len(set(files.values())) for column, (_, files) in matches.items()}
    if 2 * max(counts.values(), default=0) <= len(table.rows):
        return None
    path_column = max(counts, key=counts.__getitem__)
    folder, files = matches[path_column]

    def could_be_classes(column: str) -> bool:
        values = len({str(row[column]) for row in table.rows.values()})
        return values > 1 and (column in _LABEL_NAMES or values < len(table.rows))

    named = [name for name in _LABEL_NAMES if name in table.header]
    others = [name for name in table.header if name not in (*named, "", "split")]
    candidates = [name for name in named + others if name != path_column and could_be_classes(name)]
    label, options = source.columns.get("label") or next(iter(candidates), "NAME"), []
    if path_column not in ("path", "file_name"):
        options += ["--path-column", path_column]
    if label != "label" and (label != "NAME" or "label" not in table.header):
        options += ["--label-column", label]
    if folder != file.parent:
        options += ["--image-folder", str(folder)]
    return _Guess(files, candidates, options)


def _match(
    file: Path, table: Records, column: str, images: dict[str, list[Path]]
) -> tuple[Path, dict[int, Path]]:
    """Read a column as paths: find the folder where most start, and the image on each line."""
    starts: dict[int, dict[Path, Path]] = defaultdict(dict)  # by line, and by where the cell starts
    for line, row in table.rows.items():
        cell = PurePosixPath(str(row[column]).replace("\\", "/"))
        for path in images.get(cell.name, ()):
            if cell.is_absolute() and path.absolute().parent == Path(cell.parent):
                starts[line][file.parent] = path
            elif path.parts[-len(cell.parts) : -1] == cell.parts[:-1]:
                starts[line][path.parents[len(cell.parts) - 1]] = path
    counts = Counter(folder for each in starts.values() for folder in each)
    # train.csv goes with train_images, though test_images has files of the same names.
    folder = max(counts, key=lambda f: (counts[f], file.stem in f.name), default=file.parent)
    return folder, {line: each.get(folder, min(each.values())) for line, each in starts.items()}
