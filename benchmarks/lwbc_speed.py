"""Time the batched committee against a loop over its members, at the shapes of BAR's features.

    OMP_NUM_THREADS=1 python benchmarks/lwbc_speed.py

Run it on an idle machine. It fails if the batched one is not 3 times as fast as the loop.
"""

import sys

import torch
from committee.loop import MemberLoop
from common import print_table, write_results

from occamnets.debias import LWBC
from occamnets.inference.timing import time_in_turn

TARGET = 3


def main() -> None:
    torch.manual_seed(0)
    features, labels = torch.randn(1941, 512).relu(), torch.randint(6, (1941,))

    def start() -> LWBC:  # the share of warm-up is that of a run of 30 epochs
        return LWBC(features, labels, recipe="bar", warmup_epochs=1, epochs=10)

    runs = {
        "Batched": lambda: start().fit(),
        "Loop": lambda: MemberLoop(start()).fit(),
        "Loop, with fused Adam": lambda: MemberLoop(start(), fused=True).fit(),
    }
    seconds = time_in_turn(runs, features.device, warmup=0, repeats=3, progress=True)
    write_results("lwbc_speed", seconds)
    ratios = {name: each / seconds["Batched"] for name, each in seconds.items()}
    print_table(
        [{"": n, "Seconds": f"{seconds[n]:.1f}", "Ratio": f"{ratios[n]:.1f}"} for n in runs]
    )
    if ratios["Loop"] < TARGET:
        sys.exit(f"Missed: the target is {TARGET}x.")


if __name__ == "__main__":
    main()
