"""Keep the figures of named, seeded runs in a JSON file, so that none is trained twice."""

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from common import DOCS, RESULTS, fill_marked, mean_and_spread, rounded
from filelock import FileLock, Timeout

from occamnets._common.files import replacing

SEEDS = (0, 1, 2)

Figures = dict[str, float]


class Recorded:
    """Processes that share the `work` folder share out the runs."""

    def __init__(self, file: Path, work: Path) -> None:
        self._file, self._work = file, work

    def run(self, name: str, seed: int, measure: Callable[[int], Figures]) -> None:
        """Unless it is on record, or under way in another process."""
        key = _key(name, seed)
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self._work / f"{key}.lock", timeout=0):
                if key not in self._read():
                    self._write(key, measure(seed))
        except Timeout:
            return

    def tune_and_repeat(
        self, name: str, choices: Sequence[float], measure: Callable[[float, int], Figures]
    ) -> None:
        """Every choice with the first seed, and then the best with the others."""
        for choice in choices:
            self.run(f"{name}, {choice}", SEEDS[0], partial(measure, choice))
        choice = self.best(name, choices)
        for seed in SEEDS[1:]:
            self.run(f"{name}, {choice}", seed, partial(measure, choice))

    def best(self, name: str, choices: Sequence[float]) -> float:
        return max(choices, key=lambda choice: self.figures(f"{name}, {choice}", "val", SEEDS[:1]))

    def figures(self, name: str, figure: str, seeds: Sequence[int] = SEEDS) -> list[float]:
        runs = self._read()
        found = [runs.get(_key(name, seed), {}).get(figure) for seed in seeds]
        return [value for value in found if value is not None]

    def cell(self, name: str, figure: str, scale: float = 100) -> str:
        """The mean and standard deviation. It says so if seeds are missing."""
        values = [scale * value for value in self.figures(name, figure)]
        count = f" (n={len(values)})" * (len(values) < len(SEEDS))
        return mean_and_spread(values) + count if values else ""

    def _read(self) -> dict[str, Figures]:
        return json.loads(self._file.read_bytes()) if self._file.exists() else {}

    def _write(self, key: str, figures: Figures) -> None:
        print(key, rounded(figures), flush=True)
        with FileLock(self._work / "recorded.lock"), replacing(self._file) as draft:
            runs = sorted((self._read() | {key: rounded(figures)}).items())
            lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in runs]
            draft.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def command(
    description: str,
    name: str,
    run: Callable[..., None],
    table: Callable[..., str],
    work: Path,
    data_sets: Sequence[str],
) -> None:
    """Adds to `results/NAME.json`, and rewrites its tables in `docs/results.md`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for data in data_sets:
        parser.add_argument(f"--{data}", type=Path, metavar="DIR")
    parser.add_argument("--work", type=Path, metavar="DIR", default=work, help="for what is cached")
    arguments = parser.parse_args()
    recorded, page = Recorded(RESULTS / f"{name}.json", arguments.work), DOCS / "results.md"
    run(recorded, **vars(arguments))
    page.write_text(fill_marked(page.read_text("utf-8"), partial(table, recorded), name), "utf-8")


def _key(name: str, seed: int) -> str:
    return f"{name}, seed {seed}"
