"""What exits add to a training step's time and memory, and whether a stream's memory grows.

    python benchmarks/overhead.py

Run it on an idle machine. It fails if a ratio is above its target.
"""

import sys
from collections import deque
from collections.abc import Callable
from itertools import accumulate, pairwise, repeat

import timm
import torch
from common import PAPER_RATES, write_results
from torch import nn
from workload import Run, Workload, gate_probabilities, thresholds_for

import occamnets
from occamnets.model.edits import batch_norms
from occamnets.tune.measure import time_in_turn

Build = Callable[[bool, int, int], nn.Module]  # with exits or not, the classes, the image size
TARGETS = {
    "step time": 1.1,
    "frozen step time": 1.3,
    "tiny step time": 1.3,
    "step memory": 1.3,
    "stream memory": 1.01,
}


def resnet18(exits: bool, classes: int, size: int) -> nn.Module:
    model = timm.create_model("resnet18", num_classes=classes)
    return occamnets.wrap(model) if exits else model


def frozen_resnet18(exits: bool, classes: int, size: int) -> nn.Module:
    model = timm.create_model("resnet18", num_classes=classes)
    for norm in batch_norms(model):  # by which `wrap` takes it for pretrained
        nn.init.uniform_(norm.weight, 0.5, 1.0)
    if exits:
        return occamnets.wrap(model, example_input=torch.empty(1, 3, size, size)).freeze_backbone()
    model.eval().requires_grad_(False).fc.requires_grad_()
    return model


def four_layers(exits: bool, classes: int, size: int) -> nn.Module:
    layers = [
        nn.Sequential(nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in pairwise([3, 16, 32, 64, 128])
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes))
    return occamnets.wrap(model, example_input=torch.empty(1, 3, size, size)) if exits else model


def training_step(
    build: Build, exits: bool, classes: int, batch_size: int, size: int, device: str
) -> Run:
    model = build(exits, classes, size).to(device)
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

    def step_times(build: Build, size: int, repeats: int) -> list[float]:
        steps = {e: training_step(build, e, 10, batch_size, size, device) for e in (False, True)}
        seconds = time_in_turn(
            steps, torch.device(device), warmup=2, repeats=repeats, progress=True
        )
        return list(seconds.values())

    def two_steps(exits: bool) -> None:  # the second has the optimiser's state
        step = training_step(resnet18, exits, 1000, batch_size, size, device)
        step()
        step()

    work = Workload.of("resnet18", min(16, batch_size), device, size=min(64, size))
    model = work.wrap()
    gates = gate_probabilities(model, work.images)
    router = occamnets.EarlyExit(model, thresholds=thresholds_for(gates, PAPER_RATES))

    def stream_peak(batches: int) -> int:
        return peak_bytes(lambda: deque(router.stream(repeat(work.images, batches)), 0), device)

    return {
        "step time": step_times(resnet18, size, repeats=7),
        "frozen step time": step_times(frozen_resnet18, min(96, size), repeats=15),
        "tiny step time": step_times(four_layers, 32, repeats=31),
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
