"""Five backbones over batch sizes and exit rates, beside earlyon and ONNX Runtime, on the CPU.

    python benchmarks/sweep.py [NAME ...]

Run it on an idle machine. The variants of one backbone and batch size take turns, and the tables
give ratios of their median times.
"""

import copy
import sys
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from common import PAPER_RATES, print_table, write_results
from workload import Run, Workload, gate_probabilities, ideal_over_plain, over, thresholds_for

import occamnets
from occamnets.tune.measure import time_in_turn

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
    size: int = 224,
    cuda_graphs: bool = False,
    stream_batches: int = 0,
    with_peers: bool = True,
    repeats: int = 5,
) -> dict[str, Any]:
    work = Workload.of(name, max(batch_size, MIN_IMAGES), device, size)
    images = work.images.to(dtype)
    batches = images.split(batch_size)
    model, light = work.wrap(), work.wrap(**LIGHT)
    options: dict[str, Any] = {"dtype": dtype, "cuda_graphs": cuda_graphs}
    build, eager = partial(occamnets.EarlyExit, **options), copy.deepcopy(work.plain).to(dtype)
    # With every exit closed, this is the model and its own classifier, tuned as any router is.
    routers = {"optimized": build(light, thresholds=2.0)}
    gates, light_gates = (gate_probabilities(each, work.images) for each in (model, light))
    for label, rates in RATES.items():
        routers[label] = build(model, thresholds=thresholds_for(gates, rates))
    for label in ("0/0/100", "paper"):
        thresholds = thresholds_for(light_gates, RATES[label])
        routers[f"light {label}"] = build(light, thresholds=thresholds)
    runs: dict[str, Run] = {n: over(batches, run) for n, run in {"eager": eager, **routers}.items()}

    exits = [routers["paper"](batch).exit for batch in batches]
    if stream_batches:
        runs["stream"] = lambda: deque(routers["paper"].stream(batches * stream_batches), maxlen=0)
    if with_peers:
        import peers

        runs["earlyon"] = peers.earlyon(eager, model.exit_names, batches, exits)
        if device == "cpu":
            runs["onnx plain"] = peers.onnx_plain(eager, batches)
    with torch.inference_mode():
        seconds = time_in_turn(runs, images.device, warmup=1, repeats=repeats, progress=True)
    if stream_batches:
        seconds["stream"] /= stream_batches
    rates = (torch.cat(exits).bincount(minlength=4) / len(images)).tolist()
    steps = occamnets.benchmark(model, batches[0], warmup=1, repeats=repeats, **options)
    seconds["ideal"] = seconds["optimized"] * ideal_over_plain(steps, rates)
    return {
        "model": name,
        "batch_size": batch_size,
        "images": len(images),
        "device": steps.device,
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
