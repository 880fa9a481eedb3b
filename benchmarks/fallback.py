"""Time the worst cascade, the original model alone, against the plain model in ONNX Runtime.

    python benchmarks/fallback.py

Run it on an idle machine. It fails if the cascade has under 0.97 of the plain model's speed.
"""

import sys
import warnings
from functools import partial

import peers
from common import cpu_name, print_table, write_results
from sweep import MODELS
from workload import Workload

import occamnets
from occamnets.tune.measure import time_in_turn

TARGET = 0.97
REPEATS = {1: 151, 32: 7}


def measure(name: str) -> dict[int, float]:
    work = Workload.of(name, 32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is to stay as it is
        fast = occamnets.speed_up(
            work.plain, work.images[:4].split(1), sizes=[], precisions=["float32"]
        )
    plain, ratios = peers.plain_session(work.plain, work.images), {}
    for rows, repeats in REPEATS.items():
        runs = {
            "plain": partial(plain, work.images[:rows]),
            "ours": partial(fast, work.images[:rows]),
        }
        seconds = time_in_turn(runs, work.images.device, warmup=1, repeats=repeats, progress=True)
        ratios[rows] = seconds["plain"] / seconds["ours"]
    return ratios


def main() -> None:
    results = {name: measure(name) for name in MODELS}
    write_results("fallback", {"cpu": cpu_name(), "speed": results})
    print_table(
        [
            {"Backbone": name, **{f"Batch {rows}": f"{x:.2f}x" for rows, x in ratios.items()}}
            for name, ratios in results.items()
        ]
    )
    if missed := [name for name, ratios in results.items() if min(ratios.values()) < TARGET]:
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
