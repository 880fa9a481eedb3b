"""What `make gpu` measures. A case returns its figures, and any `targets` that they must meet."""

import copy
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gpu_kit
import overhead
import sweep
import torch
from common import PAPER_RATES
from torch import Tensor, nn
from workload import Run, Workload, over

import occamnets
from occamnets.tune.measure import time_in_turn

Figures = dict[str, Any]


@dataclass(frozen=True)
class Scale:
    device: str
    dtype: torch.dtype
    rows: int
    size: int
    batches: int  # in a timed round
    backbones: Sequence[str]  # the first is the targets' ResNet-18
    batch_sizes: Sequence[int]

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"


FULL = Scale("cuda", torch.bfloat16, 256, 224, 64, sweep.MODELS, (256, 32, 1))
REHEARSAL = Scale("cpu", torch.float32, 8, 64, 2, ("test_resnet",), (8,))


def cases(scale: Scale, kit: Path) -> dict[str, Callable[[], Figures]]:
    """The most telling first."""
    first, *others = scale.backbones
    swept = [(first, rows, g) for rows in scale.batch_sizes for g in (scale.on_gpu, False)]
    swept += [(name, rows, scale.on_gpu) for rows in scale.batch_sizes for name in others]
    return {
        "exits": partial(_exits, scale),
        "speed_up": partial(_speed_up, scale, kit),
        "overhead": partial(_overhead, scale),
    } | {
        f"{name}, batch {rows}{', graphs' * graphs}": partial(_sweep, scale, name, rows, graphs)
        for name, rows, graphs in swept
    }


def _exits(scale: Scale) -> Figures:
    """Untrained, with the paper's exit rates imposed."""
    work = Workload.of(scale.backbones[0], scale.rows, scale.device, scale.size)
    images = work.images.to(scale.dtype, memory_format=torch.channels_last)
    runs = {"plain": _compiled_plain(work.plain, [images] * scale.batches, scale.on_gpu)}
    plain = _seconds_for_a_batch(runs, scale)["plain"]
    timed = occamnets.benchmark(
        work.wrap(),
        images,
        exit_rates=PAPER_RATES,
        compile=True,
        dtype=scale.dtype,
        cuda_graphs=scale.on_gpu,
        stream_batches=scale.batches,
    )
    print(timed)
    seconds = timed.seconds | {"plain": plain, "ideal": timed.seconds["optimized"] / timed.ceiling}
    best_plain = min(plain, seconds["optimized"])
    return timed.to_dict() | {
        "seconds": seconds,
        "targets": {
            "ResNet-18's stream, over plain": _at_least(1.3, best_plain / seconds["stream"]),
            "its share of the ceiling": _at_least(0.9, seconds["ideal"] / seconds["stream"]),
        },
    }


def _speed_up(scale: Scale, kit: Path) -> Figures:
    """Only the chosen steps are compiled: compiling every candidate would take minutes more."""
    model = gpu_kit.read_model(kit).to(scale.device, scale.dtype)
    read = partial(gpu_kit.read_photos, kit, size=scale.size, every=1 if scale.on_gpu else 8)
    batches = list(zip(*(each.split(scale.rows) for each in read("calibration")), strict=True))
    images, labels = (each.to(scale.device) for each in read("test"))
    images = images.to(scale.dtype, memory_format=torch.channels_last)
    served = [images[torch.randperm(len(images))[: scale.rows]] for _ in range(scale.batches)]
    runs = {"plain": _compiled_plain(model, served, scale.on_gpu, compile=scale.on_gpu)}

    options = {"cuda_graphs": scale.on_gpu}
    fast = occamnets.speed_up(model, batches, max_accuracy_drop=0.01, runtimes=["torch"], **options)
    print(fast.report)
    with tempfile.TemporaryDirectory() as folder:
        fast.save(folder)
        fast = occamnets.Cascade.load(folder, model=model, compile=scale.on_gpu, **options)
    runs["routed"] = over(served, fast.warm_up(served[0]))
    runs["stream"] = lambda: deque(fast.stream(served), maxlen=0)
    seconds = _seconds_for_a_batch(runs, scale)

    with torch.no_grad():
        original, ours = (
            float((logits.argmax(dim=1) == labels).double().mean())
            for logits in (model(images), fast(images).logits)
        )
    return {
        "steps": [f"{step}: {step.share:.0%}" for step in fast.steps],
        "accuracy": {"original": original, "cascade": ours},
        "seconds": seconds,
        "targets": {
            "speed_up's stream, over plain": _at_least(2, seconds["plain"] / seconds["stream"]),
            "its points lost": _at_most(1, round(100 * (original - ours), 6)),
        },
    }


def _overhead(scale: Scale) -> Figures:
    figures = overhead.measure(scale.device, scale.rows // 2, scale.size)
    ratios = {name: ours / baseline for name, (baseline, ours) in figures.items()}
    return figures | {"targets": {n: _at_most(overhead.TARGETS[n], x) for n, x in ratios.items()}}


def _sweep(scale: Scale, name: str, rows: int, cuda_graphs: bool) -> Figures:
    figures = sweep.measure(
        name,
        rows,
        device=scale.device,
        dtype=scale.dtype,
        size=scale.size,
        cuda_graphs=cuda_graphs,
        stream_batches=max(1, scale.batches // (2 if rows > 1 else 16)),
        with_peers=all(map(find_spec, ("earlyon", "onnxruntime"))),
    )
    sweep.print_tables([figures])
    return figures


@torch.no_grad()
def _compiled_plain(
    model: nn.Module, batches: Sequence[Tensor], graphs: bool, compile: bool = True
) -> Run:
    """The best that torch alone offers: channels-last, frozen weights, one shape, a CUDA graph."""
    plain = copy.deepcopy(model).to(batches[0].dtype, memory_format=torch.channels_last)
    mode = "reduce-overhead" if graphs else None
    compiled = torch.compile(plain, mode=mode, dynamic=False, disable=not compile)

    @torch.no_grad()
    def run() -> None:
        for batch in batches:
            compiled(batch)

    with torch._inductor.config.patch(freezing=True):
        run()
    return run


def _seconds_for_a_batch(runs: dict[str, Run], scale: Scale) -> dict[str, float]:
    seconds = time_in_turn(runs, torch.device(scale.device), warmup=2, repeats=7, progress=False)
    return {name: each / scale.batches for name, each in seconds.items()}


def _at_least(target: float, value: float) -> Figures:
    return {"value": value, "target": f"at least {target}", "met": value >= target}


def _at_most(target: float, value: float) -> Figures:
    return {"value": value, "target": f"at most {target}", "met": value <= target}
