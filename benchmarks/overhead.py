"""What exits add to a training step's time and memory, and whether a stream's memory grows.

    python benchmarks/overhead.py

Run it on an idle machine. It fails if a ratio is above its target.
"""

import sys
from collections import deque
from itertools import accumulate, repeat

import timm
import torch
from common import PAPER_RATES, write_results
from torch import nn
from workload import Run, Workload, gate_probabilities, thresholds_for

import occamnets
from occamnets.tune.measure import time_in_turn

TARGETS = {"step time": 1.1, "step memory": 1.3, "stream memory": 1.01}


def training_step(exits: bool, classes: int, batch_size: int, size: int, device: str) -> Run:
    model = timm.create_model("resnet18", num_classes=classes).to(device)
    model = occamnets.wrap(model) if exits else model
    criterion = occamnets.OccamLoss() if exits else nn.CrossEntropyLoss()
    optimizer = torch.optim.AdamW(model.parameters())
    images = torch.randn(batch_size, 3, size, size, device=device)
    labels = torch.randint(classes, (batch_size,), device=device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = criterion(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


def peak_bytes(run: Run, device: str) -> int:
    """Of the tensors that it makes."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def measure(device: str, batch_size: int, size: int = 224) -> dict[str, list[float]]:
    """For each of TARGETS, the baseline's figure and then ours."""
    steps = {exits: training_step(exits, 10, batch_size, size, device) for exits in (False, True)}
    seconds = time_in_turn(steps, torch.device(device), warmup=2, repeats=7, progress=True)

    def two_steps(exits: bool) -> None:  # the second has the optimiser's state
        step = training_step(exits, 1000, batch_size, size, device)
        step()
        step()

    work = Workload.of("resnet18", min(16, batch_size), device, size=min(64, size))
    model = work.wrap()
    gates = gate_probabilities(model, work.images)
    router = occamnets.EarlyExit(model, thresholds=thresholds_for(gates, PAPER_RATES))

    def stream_peak(batches: int) -> int:
        return peak_bytes(lambda: deque(router.stream(repeat(work.images, batches)), 0), device)

    return {
        "step time": list(seconds.values()),
        "step memory": [peak_bytes(lambda e=e: two_steps(e), device) for e in (False, True)],
        "stream memory": [stream_peak(30), stream_peak(300)],
    }


def report(results: dict[str, list[float]]) -> list[str]:
    """Returns the targets that are missed."""
    for name, (baseline, ours) in results.items():
        print(
            f"{name}: {ours:.4g} / {baseline:.4g} = {ours / baseline:.2f}, target {TARGETS[name]}"
        )
    return [name for name, (baseline, ours) in results.items() if ours / baseline > TARGETS[name]]


def main() -> None:
    results = measure("cpu", batch_size=32)
    write_results("overhead", results)
    if missed := report(results):
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
