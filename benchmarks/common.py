"""What the benchmark scripts share."""

import json
import platform
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results"
PAPER_RATES = (0.598, 0.269, 0.133)


def write_results(name: str, results: Any, folder: Path = RESULTS) -> None:
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({**versions, "results": rounded(results)}, indent=1)
    (folder / f"{name}.json").write_text(text + "\n")


def print_table(rows: list[dict[str, str]]) -> None:
    """In Markdown, for the docs."""
    for cells in (list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def rounded(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.5g}"))
