"""Work out how a table lists the images near it. This only words messages: nothing is guessed."""

from __future__ import annotations

import shlex
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from occamnets.data.images import is_image
from occamnets.data.samples import SPLIT_NAMES, DataSource
from occamnets.data.table import TABLE_SUFFIXES, Listing, read_listing

# In the order in which they are suggested.
_LABEL_NAMES = ("label", "labels", "y", "class", "target", "category", "class_name", "class_id")
_PREDICTIONS = ["path", "label", "confidence", "exit"]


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
