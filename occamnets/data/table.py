"""Read labels from a CSV file, and write results to one."""

from __future__ import annotations

import csv
import difflib
import io
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from occamnets._common.files import replacing
from occamnets.data.samples import SPLIT_NAMES, UNSPLIT, Sample, Splits, clean_name

_COLUMNS = ("path", "label", "group", "split", "conflicting")
_ANSWERS: dict[str, bool | None] = {"": None} | dict.fromkeys(("yes", "true", "1", "1.0"), True)
_ANSWERS |= dict.fromkeys(("no", "false", "0", "0.0"), False)
_FACTOR = "factor:"
_LOOKS_BLANK = {"na", "n/a", "#n/a", "nan", "<na>", "null"}
_MAX_TITLE_ROWS = 20
_FORMULA = re.compile(r"[=+\-@\t\r](?!\d+(\.\d+)?$)")


def read_table(file: Path, with_test: bool = True) -> Splits:
    splits: Splits = {}
    for line, row in _rows(file):
        split = SPLIT_NAMES.get(row["split"].lower()) if "split" in row else UNSPLIT
        if split == "test" and not with_test:
            continue
        where = f"{file}, line {line}"
        for column in ("path", "label", "split"):
            if row.get(column) == "":
                raise ValueError(f"{where} has no {column}. Fill it in, or delete the row.")
        if split is None:
            raise ValueError(f"{where} has the split {row['split']!r}. Use train, val or test.")
        path = _locate(file.parent, row["path"].replace("\\", "/"))
        if not path.is_file():
            raise FileNotFoundError(
                f"{where} names {path}, which is not a file. Paths are absolute, or relative to "
                "the CSV file's folder."
            )
        group = clean_name(row.get("group", "")) or None
        factors = tuple(
            (clean_name(column.removeprefix(_FACTOR)), clean_name(value))
            for column, value in row.items()
            if column.startswith(_FACTOR) and value
        )
        if (conflicting := row.get("conflicting", "").lower()) not in _ANSWERS:
            raise ValueError(f"{where} has {conflicting!r} under 'conflicting'. Use yes or no.")
        sample = Sample(path, clean_name(row["label"]), group, factors, _ANSWERS[conflicting])
        splits.setdefault(split, []).append(sample)
    if not splits:
        raise ValueError(f"{file} lists no images to use. Add a row for each under the header.")
    _warn_of_doubtful_values(file, [sample for samples in splits.values() for sample in samples])
    return splits


def _warn_of_doubtful_values(file: Path, samples: list[Sample]) -> None:
    spellings: dict[tuple[str, str], set[str]] = defaultdict(set)
    for sample in samples:
        for column, value in (("label", sample.label), *sample.cues.items()):
            spellings[column, value.casefold()].add(value)
    for (column, folded), values in spellings.items():
        found = f"{file} has {' and '.join(map(repr, sorted(values)))} under {column!r}"
        if len(values) > 1:
            warnings.warn(f"{found}, which count as different. Spell them alike.", stacklevel=2)
        elif folded in _LOOKS_BLANK:
            warnings.warn(f"{found}, which counts as a value. Unknown is blank.", stacklevel=2)


def _locate(folder: Path, name: str) -> Path:
    """Files that came from macOS spell their accents differently from a typed list."""
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((folder / s for s in spellings if (folder / s).is_file()), folder / name)


def _rows(file: Path) -> Iterator[tuple[int, dict[str, str]]]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    delimiter = next((d for d in ",;\t" if _find_header(_reader(text, d, strict=False))), None)
    if delimiter is None:
        raise ValueError(
            f"{file} has no header with the columns 'path' and 'label'. Add one; 'group' and "
            "'split' are optional."
        )
    reader = _reader(text, delimiter, strict=True)
    try:
        header = _find_header(reader)
        for column in header:
            if header.count(column) > 1 and (column in _COLUMNS or column.startswith(_FACTOR)):
                raise csv.Error(f"there are two {column!r} columns; delete or rename one")
        for absent in sorted(set(_COLUMNS) - set(header)):
            for near in difflib.get_close_matches(absent, header, n=1, cutoff=0.85):
                warnings.warn(
                    f"{file}: {near!r} is ignored. Did you mean {absent!r}?", stacklevel=2
                )
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise csv.Error(f"more cells than the header; quote any {delimiter!r}")
            if any(cells):
                yield reader.line_num, dict(zip_longest(header, cells, fillvalue=""))
    except csv.Error as error:
        raise ValueError(f"{file}, line {reader.line_num}: {error}.") from error


def _reader(text: str, delimiter: str, strict: bool) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(rows: Iterator[list[str]]) -> list[str]:
    """Under any title rows. Empty if there is none."""
    headers = ([cell.strip().lower() for cell in cells] for cells in islice(rows, _MAX_TITLE_ROWS))
    return next((header for header in headers if "path" in header and "label" in header), [])


def has_other_content(file: Path, header: Sequence[str]) -> bool:
    """Whether the file holds anything but a table that `write_table` began with `header`."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.readline() not in (b"", f"{','.join(header)}\r\n".encode())


def write_table(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """An earlier file survives a failure. No text cell opens as a formula in a spreadsheet."""
    with (
        replacing(file) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(header)
        for row in rows:
            writer.writerow(f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row)
