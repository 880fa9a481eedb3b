"""Time the batched committee against a loop over its members, at the shapes of BAR's features.

    python benchmarks/lwbc_speed.py

Run it on an idle machine. It times one thread and then all, and fails if on either the batched one
is not 3 times as fast as the loop.
"""

import sys

import torch
from committee.loop import MemberLoop
from common import print_table, write_results

from occamnets.debias import LWBC
from occamnets.inference.timing import time_in_turn

TARGET = 3


def measure(threads: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    features, labels = torch.randn(1941, 512).relu(), torch.randint(6, (1941,))

    def start() -> LWBC:  # the share of warm-up is that of a run of 30 epochs
        return LWBC(features, labels, recipe="bar", warmup_epochs=1, epochs=10)

    runs = {
        "Batched": lambda: start().fit(),
        "Loop": lambda: MemberLoop(start()).fit(),
        "Loop, with fused Adam": lambda: MemberLoop(start(), fused=True).fit(),
    }
    return time_in_turn(runs, features.device, warmup=0, repeats=3, progress=True)


def main() -> None:
    results = {threads: measure(threads) for threads in sorted({1, torch.get_num_threads()})}
    write_results("lwbc_speed", results)
    print_table(
        [
            {"Threads": str(threads)}
            | {name: f"{s:.1f} s ({s / seconds['Batched']:.1f}x)" for name, s in seconds.items()}
            for threads, seconds in results.items()
        ]
    )
    if missed := [
        n for n, seconds in results.items() if seconds["Loop"] < TARGET * seconds["Batched"]
    ]:
        sys.exit(f"The target of {TARGET}x was missed at these thread counts: {missed}.")


if __name__ == "__main__":
    main()
