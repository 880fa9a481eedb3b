"""Time ResNet-18 at batch 64 and the paper's exit rates, in each way that we can serve it.

    python benchmarks/speed.py

Run it on an idle machine. It prints each target, and fails if one is missed.
"""

import sys
from functools import partial

import peers
import torch
from common import PAPER_RATES, print_table, write_results
from workload import Workload, gate_probabilities, thresholds_for

import occamnets
from occamnets.tune.measure import time_in_turn


def main() -> None:
    work = Workload.of("resnet18", 64)
    model, images = work.wrap(), work.images
    # With every exit closed, this is the model and its own classifier, tuned as any router is.
    plain = partial(occamnets.EarlyExit, work.wrap(keep_head=True), thresholds=2.0)
    nobody_leaves = occamnets.EarlyExit(model, thresholds=1.0)
    thresholds = thresholds_for(gate_probabilities(model, images), PAPER_RATES)
    model.thresholds.copy_(torch.tensor(thresholds))
    router = occamnets.EarlyExit(model)
    exits = router(images).exit
    runs = {
        "plain, eager": partial(work.plain, images),
        "plain, optimised": partial(plain(), images),
        "plain, optimised and compiled": partial(plain(compile=True), images),
        "plain, ONNX Runtime": peers.onnx_plain(work.plain, [images]),
        "earlyon": peers.earlyon(work.plain, model.exit_names, [images], [exits]),
        "nobody leaves": partial(nobody_leaves, images),
        "routed": partial(router, images),
        "routed, compiled": partial(occamnets.EarlyExit(model, compile=True), images),
        "routed, ONNX Runtime": peers.onnx_routed(model, [images]),
    }
    with torch.inference_mode():
        seconds = time_in_turn(runs, images.device, warmup=1, repeats=9, progress=True)
    # In many rounds, since a machine's speed drifts by more than 5%.
    close = occamnets.benchmark(model, images, warmup=1, repeats=31, progress=True)
    rates, share = close.exit_rates, close.speedup / close.ceiling
    eager, fastest = seconds["plain, eager"], min(s for n, s in seconds.items() if "routed" in n)
    print_table(
        [
            {"Variant": name, "ms": f"{1000 * each:,.0f}", "Over eager": f"{eager / each:.2f}x"}
            for name, each in seconds.items()
        ]
    )
    checks = {
        "default options, over eager": (eager / seconds["routed"], 2.7),
        "fastest options, over eager": (eager / fastest, 3.5),
        "default options, over optimised": (seconds["plain, optimised"] / seconds["routed"], 1.3),
        "share of the ceiling": (share, 0.95),
        "nobody leaves, over optimised": (
            seconds["plain, optimised"] / seconds["nobody leaves"],
            1 / 1.1,
        ),
    }
    for name, (value, target) in checks.items():
        print(f"{name}: {value:.2f}, for a target of {target:.2f}")
    write_results("speed", {"exit_rates": rates, "seconds": seconds, "share_of_ceiling": share})
    if missed := [name for name, (value, target) in checks.items() if value < target]:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
