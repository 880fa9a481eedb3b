"""What the benchmark scripts share."""

import json
import platform
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
PAPER_RATES = (0.598, 0.269, 0.133)
UNFINISHED = 75  # the exit status EX_TEMPFAIL: run it again


def write_results(name: str, results: Any, folder: Path = RESULTS) -> None:
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({**versions, "results": rounded(results)}, indent=1)
    (folder / f"{name}.json").write_text(text + "\n")


def cpu_name() -> str:
    """On Linux. int8 gains far more with VNNI."""
    info = Path("/proc/cpuinfo").read_text()
    name = re.findall(r"model name\s*: (.*)", info)[:1] or [platform.machine()]
    return f"{name[0]}, {'with' if 'vnni' in info else 'no'} VNNI"


def print_table(rows: list[dict[str, str]]) -> None:
    print(markdown_table(rows), flush=True)


def markdown_table(rows: list[dict[str, str]]) -> str:
    lines = (list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows))
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def mean_and_spread(values: Sequence[float]) -> str:
    return f"{fmean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def fill_marked(page: str, table: Callable[..., str], prefix: str) -> str:
    """Puts `table(*WORDS)` between each `<!-- PREFIX WORDS -->` and the next `<!-- end -->`."""
    marked = re.compile(rf"(<!-- {prefix}([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: match[1] + table(*match[2].split()) + match[3], page)


def rounded(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.5g}"))
