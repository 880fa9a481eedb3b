"""Time several functions fairly against each other."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import TypeVar

import torch

from occamnets._common.progress import with_progress
from occamnets.serve.runtimes.runner import Options

Name = TypeVar("Name")


def time_in_turn(
    functions: Mapping[Name, Callable[[], object]],
    device: torch.device,
    *,
    warmup: int,
    repeats: int,
    progress: bool,
    summary: Callable[[Sequence[float]], float] = statistics.median,
) -> dict[Name, float]:
    """Seconds for each. Taking turns spreads any drift of the machine over them all."""
    samples: dict[Name, list[float]] = {name: [] for name in functions}
    for _ in with_progress(range(warmup + repeats), "Timing", show=progress):
        for name, function in functions.items():
            _wait_for(device)
            start = perf_counter()
            function()
            _wait_for(device)
            samples[name].append(perf_counter() - start)
    return {name: summary(seconds[warmup:]) for name, seconds in samples.items()}


def describe_device(device: torch.device, options: Options) -> str:
    threads = torch.get_num_threads()
    name = f"CPU, {threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else str(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else name
    return name + ", compiled" * options.compile + ", with CUDA graphs" * options.cuda_graphs


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
