"""Keep finished runs in one JSON file for each scale, and make Markdown tables of them."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from common import fill_marked, markdown_table, mean_and_spread, rounded
from filelock import FileLock

from occamnets._common.files import replacing
from paper.experiment import SCALES, Scale
from paper.runner import Job
from paper.tables import TABLES, Cell, Table

# By experiment, one for each seed.
Runs = dict[str, list[dict[str, Any]]]


def read_runs(folder: Path, scale: Scale) -> Runs:
    file = _file(folder, scale)
    return json.loads(file.read_bytes()) if file.exists() else {}


def record(job: Job, folder: Path) -> None:
    """In place of that seed's earlier result, and of any with other settings."""
    result = rounded(job.result())
    with FileLock(job.work / "results.lock"):
        runs = read_runs(folder, job.scale)
        others = [
            run
            for run in runs.get(job.experiment.name, [])
            if run["seed"] != job.seed and run["settings"] == result["settings"]
        ]
        runs[job.experiment.name] = sorted([*others, result], key=lambda run: run["seed"])
        entries = [
            f"{json.dumps(name)}: [\n " + ",\n ".join(map(json.dumps, each)) + "\n]"
            for name, each in sorted(runs.items())
        ]  # a line for each run, which keeps the file short and its diffs readable
        with replacing(_file(folder, job.scale)) as partial:
            partial.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")
    _progress_file(job, folder).unlink(missing_ok=True)


def is_recorded(job: Job, folder: Path) -> bool:
    runs = read_runs(folder, job.scale).get(job.experiment.name, [])
    return (job.seed, rounded(job.settings)) in [(run["seed"], run["settings"]) for run in runs]


def record_progress(job: Job, folder: Path, progress: dict[str, Any]) -> None:
    """In a file of its own, until the run is recorded."""
    with replacing(_progress_file(job, folder)) as partial:
        partial.write_text(json.dumps(rounded(progress)) + "\n", encoding="utf-8")


def markdown(table: Table, scale: Scale, runs: Runs) -> str:
    """Each cell is the mean and standard deviation, the number of seeds, and the paper's figure."""
    texts = {
        row: {column: _measured(cell, scale, runs) for column, cell in cells.items()}
        for row, cells in table.items()
    }
    columns = list(dict.fromkeys(column for cells in table.values() for column in cells))
    columns = [c for c in columns if any(cells.get(c) for cells in texts.values())] or columns
    return markdown_table(
        [
            {"": row} | {c: _beside_published(texts[row].get(c), cells.get(c)) for c in columns}
            for row, cells in table.items()
        ]
    )


def with_current_tables(page: str, folder: Path) -> str:
    """Fills the space between `<!-- paper TABLE SCALE -->` and `<!-- end -->`."""

    def table(name: str, scale: str) -> str:
        return markdown(TABLES[name], SCALES[scale], read_runs(folder, SCALES[scale]))

    return fill_marked(page, table, "paper ")


def _measured(cell: Cell, scale: Scale, runs: Runs) -> str | None:
    seeds = runs.get(scale.resolve(cell.experiment).name, [])[: cell.seeds]
    figures = [reduce(getitem, cell.figure, run["scores"]) for run in seeds]
    values = [100 * figure for figure in figures if figure is not None]
    return f"{mean_and_spread(values)} (n={len(values)})" if values else None


def _beside_published(measured: str | None, cell: Cell | None) -> str:
    if cell is None:
        return ""
    return (measured or "not run") + ("" if cell.published is None else f" [{cell.published}]")


def _file(folder: Path, scale: Scale) -> Path:
    return folder / f"reproduction_{scale.name}.json"


def _progress_file(job: Job, folder: Path) -> Path:
    return folder / f"unfinished-{job.scale.name}-{job.experiment.name}-seed{job.seed}.json"
