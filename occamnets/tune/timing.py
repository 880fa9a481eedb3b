"""Time several functions fairly against each other."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Binomial

from occamnets._common.answers import gate_probability
from occamnets._common.display import with_progress
from occamnets._common.probe import probing
from occamnets.backends.batch import Batch, Readings, Work
from occamnets.backends.pytorch import Tuned
from occamnets.backends.runner import Options, Runner
from occamnets.model.net import OccamNet
from occamnets.risk.thresholds import SHARES, Costs
from occamnets.serve.engine import Engine, Step
from occamnets.serve.stages import PlainHead, staged_engine

Name = TypeVar("Name")
_REPEATS = 5
_PASS_REPEATS = 4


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


@torch.inference_mode()
def stage_costs(tuned: Tuned[OccamNet], options: Options, images: Tensor, progress: bool) -> Costs:
    """Of an OccamNet's stages and heads."""
    model, last = tuned.model, len(tuned.model.exits) - 1
    # Some head must read the last stage, or a compiler would drop it.
    bare = staged_engine(tuned, {**dict.fromkeys(range(1, last)), last: _Pooled()}, options)
    counts = _row_counts(len(images))
    runs: dict[Any, Callable[[], object]] = {}
    batch = bare.enter(images)
    for step in bare.steps:
        before, batch = batch, step(batch)[1]
        at_head = _with_feature_map(step, before)
        head = _head_runner(bare, model.exits[step.exit], at_head)
        for rows in counts if step.exit > 1 else counts[-1:]:
            runs["stage", step.exit, rows] = partial(step, before.resized(rows))
            runs["head", step.exit, rows] = partial(
                _decide, head, at_head.resized(rows), batch.resized(rows), step.exit < last
            )
    runs["plain"] = partial(_head_runner(bare, PlainHead(model), at_head), at_head)
    seconds = time_in_turn(runs, bare.device, warmup=1, repeats=_REPEATS, progress=progress)

    def table(kind: str) -> Tensor:
        rows = [torch.zeros_like(SHARES)]  # exit 0's stage is timed with exit 1's
        for exit in range(1, last + 1):
            timed = [count for count in counts if (kind, exit, count) in seconds]
            rows.append(mean_seconds(timed, [seconds[kind, exit, count] for count in timed]))
        return torch.stack(rows)

    stages = table("stage")
    return Costs(stages, table("head"), float(stages[:, -1].sum()) + seconds["plain"])


@torch.inference_mode()
def pass_costs(engine: Engine, images: Tensor, progress: bool) -> Costs:
    """Of steps that each start from the images, so that a closed one costs nothing."""
    batch, counts = engine.enter(images), _row_counts(len(images))
    runs = {
        (step.exit, rows): partial(_decide, step, batch.resized(rows), batch.resized(rows), True)
        for step in engine.steps
        for rows in counts
    }
    # The least, since other work only ever adds time, and one slowed pass would change the choice.
    seconds = time_in_turn(
        runs, engine.device, warmup=0, repeats=_PASS_REPEATS, progress=progress, summary=min
    )
    passes = torch.stack(
        [mean_seconds(counts, [seconds[step.exit, n] for n in counts]) for step in engine.steps]
    )
    return Costs(torch.zeros_like(passes), passes, plain=float(passes[-1, -1]))


def _row_counts(batch_size: int) -> list[int]:
    """Those to time: a few survivors take longer for each row than many."""
    return sorted({1, max(1, batch_size // 4), batch_size})


def mean_seconds(counts: Sequence[int], seconds: Sequence[float]) -> Tensor:
    """For each of SHARES, over batches of `counts[-1]` in which each row arrives by that chance."""
    arrivals = torch.arange(counts[-1] + 1, dtype=torch.float64, device="cpu")
    chances = Binomial(counts[-1], SHARES[:, None]).log_prob(arrivals).exp()
    rising = np.maximum.accumulate([0, *seconds])
    return chances @ torch.from_numpy(np.interp(arrivals, [0, *counts], rising))


class _FeatureMap(nn.Module):
    def predict(self, feature_map: Tensor, carried: Any) -> Readings:
        return (feature_map,)


class _Pooled(nn.Module):
    def predict(self, feature_map: Tensor, carried: Any) -> Readings:
        return (feature_map.mean(dim=(2, 3)),)


class _HeadAlone(nn.Module):
    """Takes a batch that carries a feature map, and then what its stage carried."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head = head

    def forward(self, batch: Batch) -> tuple[Readings, Batch]:
        feature_map, carried = batch.carried
        return self.head.predict(feature_map, carried), batch.emptied()


def _with_feature_map(step: Step, batch: Batch) -> Batch:
    """One row's, repeated: a head takes as long on any numbers."""
    segment: Any = step.runners[0].work
    (feature_map,), after = segment.with_head(_FeatureMap())(batch.resized(1))
    row = after._replace(carried=(feature_map, after.carried), kind=("rows", after.kind))
    return row.resized(batch.rows)


def _head_runner(engine: Engine, head: nn.Module, batch: Batch) -> Runner:
    with probing(head):
        row = batch.take(torch.tensor([0]))
        runner, _ = engine.runtime.runner(_HeadAlone(head), row, first=False)
    if engine.options.compile:
        runner.compile_for(batch)
    return runner


def _decide(work: Work, batch: Batch, after: Batch, routes: bool) -> None:
    (_, gate_logit), _ = work(batch)
    if routes:
        gate_probability(gate_logit).cpu()
        after.take(torch.arange(0, after.rows, 2))
