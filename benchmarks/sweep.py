"""Five backbones over batch sizes and exit rates, beside earlyon and ONNX Runtime, on the CPU.

    python benchmarks/sweep.py [NAME ...]

Run it on an idle machine. The variants of one backbone and batch size take turns, and the tables
give ratios of their median times.
"""

import sys
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from common import PAPER_RATES, print_table, write_results
from workload import Run, Workload, gate_probabilities, over, thresholds_for

from occamnets.inference.benchmark import step_runs
from occamnets.inference.engine import by_thresholds
from occamnets.inference.runtimes.runner import Options
from occamnets.inference.runtimes.tuning import inference_copy, tuned_copy
from occamnets.inference.search.timing import describe_device, time_in_turn
from occamnets.inference.stages import optimized_plain, routed_engine
from occamnets.inference.stream import DEFAULT_WAIT, stream
from occamnets.model.routing import exit_rates

MODELS = ("resnet18", "resnet50", "efficientnet_b2", "mobilenetv3_large_100", "convnext_tiny")
RATES = {
    "0/0/100": (0, 0, 1),
    "20/20/60": (0.2, 0.2, 0.6),
    "paper": PAPER_RATES,
    "90/5/5": (0.9, 0.05, 0.05),
}
LIGHT = {"keep_head": True, "max_head_width": 64}
MIN_IMAGES = 10  # small batches are served one after another until the rates can be met


def measure(
    name: str,
    batch_size: int,
    *,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    options: Options = Options(),  # noqa: B008 (frozen)
    stream_batches: int = 0,
    with_peers: bool = True,
    repeats: int = 5,
) -> dict[str, Any]:
    work = Workload.of(name, max(batch_size, MIN_IMAGES), device)
    images = work.images.to(dtype)
    batches = images.split(batch_size)
    model, light = work.wrap(), work.wrap(**LIGHT)
    tuned, light_tuned = tuned_copy(model, dtype), tuned_copy(light, dtype)
    plain, eager = optimized_plain(light_tuned, options), inference_copy(work.plain).to(dtype)
    runs: dict[str, Run] = {
        "eager": over(batches, eager),
        "optimized": over(batches, lambda batch: plain.steps[0](plain.enter(batch))),
    }
    engine, light_engine = (routed_engine(t, (1, 2, 3), options) for t in (tuned, light_tuned))
    with torch.inference_mode():
        gates, light_gates = (gate_probabilities(e, images) for e in (engine, light_engine))
        steps = [step_runs(engine, batch) for batch in batches]
    for label, rates in RATES.items():
        rule = by_thresholds(thresholds_for(gates, rates))
        runs[label] = over(batches, partial(engine.route, rule=rule))
    for label in ("0/0/100", "paper"):
        rule = by_thresholds(thresholds_for(light_gates, RATES[label]))
        runs[f"light {label}"] = over(batches, partial(light_engine.route, rule=rule))
    for exit in (1, 2, 3):
        runs[f"step {exit}"] = lambda exit=exit: [each[exit]() for each in steps]

    thresholds = thresholds_for(gates, PAPER_RATES)
    exits = [prediction.exit for prediction in runs["paper"]()]
    if stream_batches:
        source, rule = batches * stream_batches, by_thresholds(thresholds)
        runs["stream"] = lambda: deque(stream(engine, rule, source, DEFAULT_WAIT), maxlen=0)
    if with_peers:
        import peers

        runs["earlyon"] = peers.earlyon(eager, model.exit_names, batches, exits)
        if device == "cpu":
            runs["onnx plain"] = peers.onnx_plain(eager, batches)
    with torch.inference_mode():
        seconds = time_in_turn(runs, engine.device, warmup=1, repeats=repeats, progress=True)
    if stream_batches:
        seconds["stream"] /= stream_batches
    rates = exit_rates(torch.cat(exits), 4)
    seconds["ideal"] = sum(sum(rates[j:]) * seconds.pop(f"step {j}") for j in (1, 2, 3))
    return {
        "model": name,
        "batch_size": batch_size,
        "images": len(images),
        "device": describe_device(engine.device, options),
        "dtype": str(dtype).removeprefix("torch."),
        "exits": model.exit_names,
        "paper_rates_met": rates,
        "seconds": seconds,
    }


def print_tables(results: Sequence[dict[str, Any]]) -> None:
    def table(baseline: str, variants: Sequence[str]) -> None:
        print(f"Speed-up over {baseline}:\n")
        rows = []
        for result in results:
            seconds = result["seconds"]
            row = {"Backbone": result["model"], "Batch": str(result["batch_size"])}
            row |= {v: f"{seconds[baseline] / seconds[v]:.2f}" for v in variants if v in seconds}
            rows.append(row)
        print_table(rows)

    table("optimized", [*RATES, "ideal", "stream", "light 0/0/100", "light paper"])
    table("eager", ["optimized", "onnx plain", "earlyon", "paper", "light paper"])


def main(names: Sequence[str]) -> None:
    results = [measure(name, batch_size) for name in names or MODELS for batch_size in (1, 32)]
    print_tables(results)
    if not names:
        write_results("sweep", results)


if __name__ == "__main__":
    main(sys.argv[1:])
