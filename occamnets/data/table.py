"""Read and write tables: CSV as spreadsheets save it, JSON Lines and Parquet."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from occamnets._common.files import replacing, reporting_damage

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
PREDICTION_COLUMNS = ("path", "label", "confidence", "exit")  # the header that `predict` writes
MAX_LENGTH = 1000  # of a name or a path
_MAX_TITLE_ROWS = 20
_CSV_REMEDIES = {  # by the words of the csv module's errors
    "field limit": "shorten that cell, or close its quote",
    "unexpected end": "a quote is never closed, so close or remove it",
    "expected after": "a quote closes within a cell, so remove it, or write it as two",
}
_FORMULA = re.compile(r"[=+\-@\t\r](?!\d+(\.\d+)?$)")
_reader = partial(csv.reader, skipinitialspace=True)


class Records(NamedTuple):
    header: list[str]  # in lower case
    rows: dict[int, dict[str, Any]]  # by line number; a cell is text, unless a list or an object


def read_table(file: Path, expected: Collection[str]) -> Records:
    """Read a table. A CSV file's header is the early row with the most of the `expected` names."""
    if file.suffix.lower() == ".parquet":
        return _read_parquet(file)
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        kind = "UTF-8" if is_json_lines(file) else "'CSV UTF-8'"
        raise ValueError(f"{file} is not UTF-8 text. Save it as {kind}.") from error
    return _read_json_lines(file, text) if is_json_lines(file) else _read_csv(file, text, expected)


def write_table(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table atomically. In CSV, text that a spreadsheet takes for a formula is escaped."""
    with (
        replacing(file) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as stream,
    ):
        if is_json_lines(file):  # in ASCII, whose escapes keep even a path that is not UTF-8
            stream.writelines(json.dumps(dict(zip(header, r, strict=True))) + "\n" for r in rows)
            return
        writer = csv.writer(stream)
        writer.writerow(header)
        for row in rows:
            writer.writerow(f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row)


def is_json_lines(file: Path) -> bool:
    return file.suffix.lower() == ".jsonl"


def check_length(text: str, where: str) -> None:
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"{where} has {len(text):,} characters, starting {text[:30]!r}, and the limit is "
            f"{MAX_LENGTH:,}. Shorten it."
        )


def _read_parquet(file: Path) -> Records:
    try:
        import pyarrow.parquet  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError(
            f'{file} needs the parquet extra: pip install "occamnets[parquet]"'
        ) from error
    with file.open("rb") as stream, reporting_damage(file):
        parquet = pyarrow.parquet.ParquetFile(stream)
        fields, count = parquet.schema_arrow, parquet.metadata.num_rows
        columns: list[list[Any]] = []
        for field in fields:
            if pyarrow.types.is_nested(field.type) or "binary" in str(field.type):
                columns.append([{}] * count)  # not read, since it may hold whole images
                continue
            column = parquet.read([field.name]).column(0)
            column = column.cast("string") if pyarrow.types.is_temporal(field.type) else column
            columns.append([_as_text(c if c == c else None) for c in column.to_pylist()])  # NaN
    header = [name.strip().lower() for name in fields.names]
    rows = enumerate(zip(*columns, strict=True), 1)
    return Records(header, {n: dict(zip(header, row, strict=True)) for n, row in rows if any(row)})


def _read_json_lines(file: Path, text: str) -> Records:
    rows = {}
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            cells = json.loads(content, parse_int=str, parse_float=str, parse_constant=lambda _: "")
            rows[line] = {key.strip().lower(): _as_text(value) for key, value in cells.items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"{file}, line {line} is not a JSON object. Write one on each line, as in "
                '{"file_name": "1.jpg", "label": "cat"}.'
            ) from error
    header = list(dict.fromkeys(key for row in rows.values() for key in row))
    return Records(header, {line: dict.fromkeys(header, "") | row for line, row in rows.items()})


def _as_text(value: Any) -> Any:
    if isinstance(value, list | dict):
        return value
    return "" if value is None else str(value).strip()


def _read_csv(file: Path, text: str, expected: Collection[str]) -> Records:
    delimiter, titles = _find_header(text, expected)
    reader, rows = _reader(io.StringIO(text), delimiter=delimiter, strict=True), {}
    lines, read = text.split("\n"), titles
    try:
        header = [cell.strip().lower() for cell in next(islice(reader, titles, None), [])]
        read = reader.line_num
        for cells in reader:
            cells, spanned = [cell.strip() for cell in cells], lines[read : reader.line_num]
            if len(spanned) > 1 and all(_is_a_row(line, delimiter, header) for line in spanned):
                raise csv.Error("a quote takes in the next rows; remove it, or write it as two")
            if any(cells[len(header) :]):
                raise csv.Error(f"more cells than the header; quote any {delimiter!r}")
            if any(cells):
                rows[reader.line_num] = dict(zip_longest(header, cells, fillvalue=""))
            read = reader.line_num
    except csv.Error as error:
        remedy = next((f"; {r}" for cause, r in _CSV_REMEDIES.items() if cause in str(error)), "")
        raise ValueError(f"{file}, line {read + 1}: {error}{remedy}.") from error
    return Records(header, rows)


def _is_a_row(line: str, delimiter: str, header: list[str]) -> bool:
    """Whether a line is a whole row if quotes are ignored, which suggests a stray quote."""
    return not line.strip() or line.count(delimiter) == len(header) - 1


def _find_header(text: str, expected: Collection[str]) -> tuple[str, int]:
    """Return the delimiter, and the number of rows above the header."""
    scores = {(",", 0): (0, False, 0)}
    for delimiter in ",;\t":
        with suppress(csv.Error):  # reading the rows reports it
            reader = _reader(io.StringIO(text), delimiter=delimiter)
            for row, cells in enumerate(islice(reader, _MAX_TITLE_ROWS)):
                names = {cell.strip().lower() for cell in cells} - {""}
                scores[delimiter, row] = (len(names & set(expected)), len(names) > 1, -row)
    return max(scores, key=scores.__getitem__)
