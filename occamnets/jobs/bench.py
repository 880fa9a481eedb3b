"""`occamnets bench`: time a run, a cascade, or a named model with exits."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from occamnets.backbone.probe import placement
from occamnets.data.images import find_images
from occamnets.inference.benchmark import Benchmark, benchmark
from occamnets.inference.cascade import Cascade
from occamnets.inference.cascade_times import CascadeTimes, time_cascade
from occamnets.jobs.opening import move, open_run
from occamnets.runs.run import cascade_run
from occamnets.training.devices import parse_device
from occamnets.training.models import build_occamnet

_PAPER_RATES = (0.598, 0.269, 0.133)
_CASCADE_IMAGES = 128  # enough for the rarer steps to be reached


def bench_run(
    folder: Path,
    images: Path | None,
    exit_rates: Sequence[float] | None,
    *,
    batch_size: int,
    device: str | None,
    on_imposing: Callable[[str], None],
    **timing: Any,
) -> Benchmark:
    """With neither images nor rates, the run's own rates are imposed. `timing` is `benchmark`'s."""
    run = open_run(folder, device)
    model, size = run.occamnet, run.preprocessing.size
    if images is not None:
        batch = run.read(*_draw(images, batch_size))
    else:
        batch = torch.randn(batch_size, 3, size, size)
        if exit_rates is None:
            on_imposing("calibrated" if run.calibration else "validation")
            exit_rates = (run.calibration or run.validation)["exit_rates"]
    return benchmark(model, batch, exit_rates=exit_rates, progress=True, **timing)


def bench_name(
    name: str,
    exit_rates: Sequence[float] | None,
    *,
    size: int | None,
    exits: list[str] | None,
    max_head_width: int | None,
    batch_size: int,
    device: str | None,
    **timing: Any,
) -> Benchmark:
    """An untrained model, by default at the paper's rates. `timing` is `benchmark`'s."""
    model, preprocessing = build_occamnet(
        name, 1000, size=size, exits=exits, max_head_width=max_head_width
    )
    model.to(parse_device(device))
    count = len(model.exits) - 1
    rates = exit_rates or (_PAPER_RATES if count == len(_PAPER_RATES) else [1 / count] * count)
    batch = torch.randn(batch_size, 3, preprocessing.size, preprocessing.size)
    return benchmark(model, batch, exit_rates=rates, progress=True, **timing)


def bench_cascade(
    folder: Path,
    images: Path | None,
    *,
    batch_size: int | None,
    repeats: int,
    device: str | None,
    compile: bool,
    cuda_graphs: bool,
    on_imposing: Callable[[str], None],
) -> CascadeTimes:
    """Without images, the calibrated rates are imposed."""
    cascade = Cascade.load(folder)
    batch_size = batch_size or cascade.report.batch_size
    move(cascade, parse_device(device))
    if compile or cuda_graphs:
        where = placement(cascade)[0]
        cascade = Cascade.load(folder, device=where, compile=compile, cuda_graphs=cuda_graphs)
    if images is None:
        on_imposing("calibrated")
        noise = torch.randn(batch_size, *cascade.image_shape)
        return time_cascade(cascade, [noise], repeats, impose=True)
    batch = cascade_run(cascade, folder).read(*_draw(images, max(batch_size, _CASCADE_IMAGES)))
    return time_cascade(cascade, batch.split(batch_size), repeats)


def _draw(folder: Path, count: int) -> list[Path]:
    paths = find_images([folder])
    return random.Random(0).sample(paths, min(count, len(paths)))
