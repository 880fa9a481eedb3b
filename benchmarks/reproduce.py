"""Rerun a table or figure of the OccamNets paper. Run it again to go on where it stopped.

    python benchmarks/reproduce.py table1 --scale small --mnist MNIST/raw --bar BAR

A data set that is not given is skipped. Processes that share a --work folder share out the runs.
With no data at all it trains nothing, and prints what has been recorded.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path

import torch
from common import DOCS, RESULTS, UNFINISHED
from filelock import FileLock, Timeout
from paper.experiment import SCALES, Experiment
from paper.results import (
    is_recorded,
    markdown,
    read_runs,
    record,
    record_progress,
    with_current_tables,
)
from paper.runner import Job, OutOfTimeError
from paper.tables import TABLES
from paper.tasks import Sources

PAGE = DOCS / "results.md"
_SECONDS_TO_COMPILE = 150  # a generous guess

_SOURCES = {
    "mnist": "MNIST's four files, from which Biased MNISTv2 is generated",
    "archive": "the published Biased MNISTv2, in place of --mnist",
    "coco_on_places": "its HDF5 files",
    "bar": "as published",
    "imagenet100": "train/ and val/ class folders, to pre-train for BAR at paper scale",
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("table", choices=TABLES, help="table1 includes Table 2")
    add("--scale", choices=SCALES, required=True)
    for name, help in _SOURCES.items():
        add(f"--{name.replace('_', '-')}", type=Path, metavar="DIR", help=help)
    add("--methods", nargs="+", choices=["erm", "sd", "upweight", "gdro", "pgi"], help="only these")
    add("--seeds", type=int, help="by default 5 at paper scale, and 3 at small")
    add("--minutes", type=float, default=float("inf"), help="stop at the first epoch's end after")
    add("--compile", action="store_true", help="the model and its loss; on a GPU with CUDA graphs")
    add("--only-missing", action="store_true", help="skip runs in --results or benchmarks/results")
    add("--work", type=Path, default=Path("runs/reproduce"), metavar="DIR", help="for checkpoints")
    add("--results", type=Path, default=RESULTS, metavar="DIR", help="for the JSON")
    arguments = parser.parse_args(argv)
    if arguments.mnist and arguments.archive:
        parser.error("--mnist generates the digits and --archive reads them. Choose one.")
    if arguments.scale == "paper" and arguments.bar and not arguments.imagenet100:
        parser.error("At paper scale BAR's models are pre-trained. Give --imagenet100 too.")
    return arguments


def plan(arguments: argparse.Namespace) -> list[Job]:
    """A whole seed at a time, and in each the paper's headline comparisons first."""
    scale = SCALES[arguments.scale]
    sources = Sources(**{field.name: getattr(arguments, field.name) for field in fields(Sources)})
    seeds: dict[Experiment, int] = {}
    for cell in (cell for row in TABLES[arguments.table].values() for cell in row.values()):
        method = cell.experiment.method
        if sources.has(cell.experiment.data) and method in (arguments.methods or [method]):
            seeds[scale.resolve(cell.experiment)] = cell.seeds or arguments.seeds or scale.seeds
    jobs = [
        Job(experiment, seed, scale, sources, arguments.work, arguments.compile)
        for experiment, count in seeds.items()
        for seed in range(count)
    ]
    recorded_in = {RESULTS, arguments.results} if arguments.only_missing else ()
    jobs = [job for job in jobs if not any(is_recorded(job, each) for each in recorded_in)]
    jobs.sort(key=lambda job: (job.seed, *_priority(job.experiment)))
    return list({each.folder: each for job in jobs for each in (*job.prerequisites, job)}.values())


def _priority(experiment: Experiment) -> tuple[float, ...]:
    """Runs on the same images stay together, since only one set is kept in memory."""
    data = ["biased_mnist", "coco_on_places", "bar"].index(experiment.data)
    return data, experiment.p_bias or 0, {"erm": 0, "pgi": 1}.get(experiment.method, 2)


def work_through(jobs: list[Job], results: Path, deadline: float) -> None:
    has_trained = False
    for job in jobs:
        if not all(each.result() for each in job.prerequisites):
            continue  # another process is still at it
        job.folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(job.folder / "lock", timeout=0):
                if job.result() is None:
                    ready_at = time.monotonic() + job.compile * _SECONDS_TO_COMPILE
                    if has_trained and ready_at > deadline:
                        return
                    job.run(deadline, partial(record_progress, job, results))
                    has_trained = True
                record(job, results)
        except Timeout:
            continue
        except OutOfTimeError:
            return


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    scale, jobs = SCALES[arguments.scale], plan(arguments)
    torch.backends.cudnn.benchmark = True
    work_through(jobs, arguments.results, time.monotonic() + 60 * arguments.minutes)
    print(markdown(TABLES[arguments.table], scale, read_runs(arguments.results, scale)))
    if arguments.results == RESULTS:
        PAGE.write_text(with_current_tables(PAGE.read_text("utf-8"), RESULTS), "utf-8")
    if left := sum(job.result() is None for job in jobs):
        print(f"{left} of {len(jobs)} runs are unfinished. Run this again to go on.")
    return UNFINISHED if left else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
