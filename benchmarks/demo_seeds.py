"""Run the demo with three seeds, and print the docs' table. Fails if the lead is under 10 points.

python benchmarks/demo_seeds.py [NAME FOLDER]

FOLDER holds four files like MNIST's, such as Fashion-MNIST's. Without it the digits are fonts.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev
from typing import Any

RESULTS = Path(__file__).parent / "results"
SEEDS = (0, 1, 2)
LEAD = 0.10


def run_demo(seed: int, options: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "occamnets", "demo", "--json", f"--seed={seed}", *options]
    with tempfile.TemporaryDirectory() as folder:
        result = json.loads(subprocess.check_output([*command, f"--out={folder}/maps.png"]))
    del result["picture"], result["digits"]
    for timing in ("speedup", "speedup_over_eager"):  # these runs need no idle machine
        del result["occam"][timing]
    return result


def points(fractions: list[float]) -> str:
    return f"{100 * mean(fractions):.1f} ± {100 * stdev(fractions):.1f}"


def main(name: str = "fonts", folder: str | None = None) -> None:
    runs = [run_demo(seed, [f"--digits={folder}"] if folder else []) for seed in SEEDS]
    (RESULTS / f"demo-{name}.json").write_text(json.dumps(runs, indent=1) + "\n")
    plain, occam = ([run[model]["accuracy"] for run in runs] for model in ("erm", "occam"))
    leads = [ours - theirs for ours, theirs in zip(occam, plain, strict=True)]
    exit_1 = [run["occam"]["exit_accuracy"][1] for run in runs]
    rates = [mean(run["occam"]["exit_rates"][j] for run in runs) for j in (1, 2, 3)]
    print("| Shapes | Plain ResNet | OccamNet | Lead | Exit 1 alone | Leaving at exits 1/2/3 |")
    print("|---|---|---|---|---|---|")
    cells = [name, *map(points, (plain, occam, leads, exit_1))]
    print(f"| {' | '.join(cells)} | {'/'.join(f'{100 * rate:.0f}' for rate in rates)}% |")
    if mean(leads) < LEAD:
        sys.exit(f"The lead is under {100 * LEAD:.0f} points.")


if __name__ == "__main__":
    main(*sys.argv[1:])
