"""Time the batched committee against a loop over its members, on as many samples as BAR has.

    python benchmarks/lwbc_speed.py

Run it on an idle machine. It fails wherever the batched one is not 3 times as fast as the loop.
"""

import sys
from itertools import product

import torch
from committee.loop import MemberLoop
from common import print_table, write_results

from occamnets.debias import LWBC
from occamnets.tune.measure import time_in_turn

TARGET = 3
WIDTHS = (512, 128)  # a ResNet-18's features, and the small ResNet's


def measure(width: int, threads: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    features, labels = torch.randn(1941, width).relu(), torch.randint(6, (1941,))

    def start() -> LWBC:  # the share of warm-up is that of a run of 30 epochs
        return LWBC(features, labels, recipe="bar", warmup_epochs=1, epochs=10)

    runs = {
        "Batched": lambda: start().fit(),
        "Loop": lambda: MemberLoop(start()).fit(),
        "Loop, with fused Adam": lambda: MemberLoop(start(), fused=True).fit(),
    }
    return time_in_turn(runs, features.device, warmup=0, repeats=3, progress=True)


def main() -> None:
    results = {
        f"{width} features, {threads} thread(s)": measure(width, threads)
        for width, threads in product(WIDTHS, sorted({1, torch.get_num_threads()}))
    }
    write_results("lwbc_speed", results)
    print_table(
        [
            {"": case}
            | {name: f"{s:.1f} s ({s / seconds['Batched']:.1f}x)" for name, s in seconds.items()}
            for case, seconds in results.items()
        ]
    )
    if missed := [case for case, s in results.items() if s["Loop"] < TARGET * s["Batched"]]:
        sys.exit(f"The target of {TARGET}x was missed with {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
