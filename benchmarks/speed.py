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
from occamnets.inference.benchmark import step_runs
from occamnets.inference.runtimes.runner import Options
from occamnets.inference.runtimes.tuning import tuned_copy
from occamnets.inference.search.timing import time_in_turn
from occamnets.inference.stages import optimized_plain
from occamnets.model.routing import exit_rates


def main() -> None:
    work = Workload.of("resnet18", 64)
    model, images = work.wrap(), work.images
    nobody_leaves = occamnets.EarlyExit(model, thresholds=1.0)
    tuned = tuned_copy(work.wrap(keep_head=True))
    plain, plain_compiled = (optimized_plain(tuned, Options(compile)) for compile in (False, True))
    with torch.inference_mode():
        gates = gate_probabilities(nobody_leaves._engine, images)
        steps = step_runs(nobody_leaves._engine, images)
    model.thresholds.copy_(torch.tensor(thresholds_for(gates, PAPER_RATES)))
    router = occamnets.EarlyExit(model)
    exits = router(images).exit
    runs = {
        "plain, eager": partial(work.plain, images),
        "plain, optimised": lambda: plain.steps[0](plain.enter(images)),
        "plain, optimised and compiled": lambda: plain_compiled.steps[0](
            plain_compiled.enter(images)
        ),
        "plain, ONNX Runtime": peers.onnx_plain(work.plain, [images]),
        "earlyon": peers.earlyon(work.plain, model.exit_names, [images], [exits]),
        "nobody leaves": partial(nobody_leaves, images),
        "routed": partial(router, images),
        "routed, compiled": partial(occamnets.EarlyExit(model, compile=True), images),
        "routed, ONNX Runtime": peers.onnx_routed(model, [images]),
    }
    with torch.inference_mode():
        seconds = time_in_turn(runs, images.device, warmup=1, repeats=9, progress=True)
        # In short rounds of their own, since a machine's speed drifts by more than 5%.
        few = steps | {"routed": runs["routed"]}
        close = time_in_turn(few, images.device, warmup=1, repeats=31, progress=True)
    rates = exit_rates(exits, 4)
    ideal = sum(sum(rates[exit:]) * close[exit] for exit in steps)
    share = ideal / close["routed"]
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
