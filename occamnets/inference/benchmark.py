"""Measure what routing gains over the plain model."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import accumulate, pairwise, repeat
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.batches import check_images
from occamnets._common.table import Table
from occamnets.backbone.dataflow import Dataflow
from occamnets.backbone.probe import placement, probing
from occamnets.inference.batch import Batch
from occamnets.inference.engine import Engine, by_thresholds, imposing
from occamnets.inference.runtimes.runner import Options
from occamnets.inference.runtimes.tuning import tuned_copy
from occamnets.inference.search.timing import describe_device, time_in_turn
from occamnets.inference.stages import eager_plain, open_exits, optimized_plain, routed_engine
from occamnets.inference.stream import DEFAULT_WAIT, stream
from occamnets.model import routing
from occamnets.model.net import OccamNet, check_occamnet

_LABELS = {
    "eager": "plain, eager",
    "optimized": "plain, optimised",
    "all_exits": "all exits, no routing",
    "routed": "routed",
    "stream": "routed, in a stream",
}


@dataclass(frozen=True)
class Benchmark:
    """Times and work for one batch. Prints as a table.

    The variants are `eager` (the plain backbone as it was given), `optimized` (the plain
    backbone with `EarlyExit`'s optimisations), `all_exits` (nobody leaves early), `routed` and,
    if it was asked for, `stream`.
    """

    seconds: dict[str, float]
    """For each variant, the median time of a batch."""
    macs: dict[str, float]
    """For each variant, the mean multiply-adds of an image."""
    exit_rates: tuple[float, ...]
    """For each exit, the share of the batch that left there. Exit 0's is always 0."""
    imposed: bool
    """Whether `exit_rates=` chose those shares, and not the gates."""
    ceiling: float
    """The `speedup` that the stages' full-batch times would allow if routing cost nothing."""
    batch_shape: tuple[int, ...]
    dtype: str
    device: str
    step_seconds: tuple[float, ...] = ()
    """For each exit, the time that the whole batch takes to it from the open exit before. It is 0
    at a closed exit."""

    @property
    def speedup(self) -> float:
        """Over the equally optimised plain model: the part that is owed to the exits."""
        return self.seconds["optimized"] / self.seconds["routed"]

    @property
    def speedup_over_eager(self) -> float:
        return self.seconds["eager"] / self.seconds["routed"]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {
            "speedup": self.speedup,
            "speedup_over_eager": self.speedup_over_eager,
        }

    def __str__(self) -> str:
        shape = " x ".join(map(str, self.batch_shape))
        rates = ", ".join(f"{rate:.1%} at exit {j}" for j, rate in enumerate(self.exit_rates) if j)
        source = "imposed, not the gates' own" if self.imposed else "chosen by the gates"
        rows: list[tuple[str, ...]] = [
            (
                label,
                f"{self.seconds[name] * 1e3:.1f}",
                f"{self.batch_shape[0] / self.seconds[name]:.0f}",
                f"{self.macs[name] / 1e6:.1f}",
            )
            for name, label in _LABELS.items()
            if name in self.seconds
        ]
        return "\n".join(
            [
                f"Batch of {shape}, {self.dtype}, on {self.device}",
                "",
                str(Table(("", "ms/batch", "images/s", "M MACs/image"), rows)),
                "",
                f"Exit rates ({source}): {rates}",
                f"Speed-up over the plain eager model:       {self.speedup_over_eager:.2f}x",
                f"Speed-up over the equally optimised model: {self.speedup:.2f}x "
                "(the part owed to the exits)",
                f"  ceiling from the stage times:            {self.ceiling:.2f}x",
                f"  in multiply-adds:                        "
                f"{self.macs['optimized'] / self.macs['routed']:.2f}x",
            ]
        )


def benchmark(
    model: OccamNet,
    images: Tensor,
    *,
    exit_rates: Sequence[float] | None = None,
    compile: bool = False,
    dtype: torch.dtype | None = None,
    cuda_graphs: bool = False,
    stream_batches: int = 0,
    warmup: int = 2,
    repeats: int = 7,
    progress: bool = False,
) -> Benchmark:
    """Time routed inference against the plain backbone, on the model's device.

    >>> import occamnets, timm
    >>> model = occamnets.wrap(timm.create_model("resnet10t"))
    >>> result = benchmark(model, torch.randn(4, 3, 64, 64), exit_rates=[0.5, 0.25, 0.25])
    >>> result.exit_rates
    (0.0, 0.5, 0.25, 0.25)

    The plain model is the backbone up to the last exit, then its own classifier if `wrap` kept
    that, and otherwise pooling and one linear layer.

    Args:
        model: left as it is.
        images: one batch. Unless rates are imposed, use real images: they decide the exits.
        exit_rates: shares that sum to 1, to impose on exits 1 to E - 1 (a leading 0 for exit 0
            is optional). They are rounded to whole rows.
        compile, dtype, cuda_graphs: as in `EarlyExit`. The optimised plain model gets all three,
            and the eager one the dtype.
        stream_batches: also time `stream`, over this many repeats of the batch.
        warmup: rounds that are run and not counted.
        repeats: rounds of which the median is taken.
        progress: show a progress bar.
    """
    check_occamnet(model, "benchmark")
    check_images(images)
    if len(images) == 0 or repeats < 1 or min(warmup, stream_batches) < 0:
        raise ValueError(
            "benchmark needs at least one image, repeats >= 1, and no negative warmup or "
            "stream_batches."
        )
    num_exits, thresholds = len(model.exits), model.thresholds.tolist()
    rule, exits = by_thresholds(thresholds), open_exits(thresholds)
    if exit_rates is not None:
        counts = _whole_rows(exit_rates, num_exits, len(images))
        rule, exits = imposing(counts), [j for j, n in enumerate(counts) if n or j in exits]
    options = Options(compile, cuda_graphs).check(placement(model)[0])
    tuned = tuned_copy(model, dtype)
    engine_for = cache(lambda exits: routed_engine(tuned, exits, options))
    routed, all_exits = engine_for(tuple(exits)), engine_for(tuple(range(1, num_exits)))
    eager, plain = eager_plain(model, routed.dtype), optimized_plain(tuned, options)
    images = images.to(routed.device, routed.dtype)

    with torch.inference_mode():
        rates = routing.exit_rates(routed.route(images, rule).exit, num_exits)
        variants: dict[str, Callable[[], object]] = {
            "eager": partial(eager, Batch.of(images)),
            "optimized": partial(plain.steps[0], plain.enter(images)),
            "all_exits": partial(all_exits.route, images, imposing([0] * num_exits)),
            "routed": partial(routed.route, images, rule),
        }
        for engine in (routed, all_exits) if compile or cuda_graphs else ():
            engine.warm_up(images)  # so that no timed round compiles or records
        if stream_batches:
            variants["stream"] = lambda: deque(
                stream(routed, rule, repeat(images, stream_batches), DEFAULT_WAIT), maxlen=0
            )
        steps = _step_runs(routed, images)
        timed = variants | {f"step {exit}": run for exit, run in steps.items()}
        seconds = time_in_turn(
            timed, routed.device, warmup=warmup, repeats=repeats, progress=progress
        )

    reaching = {exit: sum(rates[exit:]) for exit in steps}
    ideal_seconds = sum(share * seconds[f"step {exit}"] for exit, share in reaching.items())
    plain_macs, step_macs = _count_macs([eager], images)[0], _step_macs(routed, images)
    macs = {
        "eager": plain_macs,
        "optimized": plain_macs,
        "all_exits": sum(_step_macs(all_exits, images).values()),
        "routed": sum(share * step_macs[exit] for exit, share in reaching.items()),
    }
    if stream_batches:
        seconds["stream"] /= stream_batches
        macs["stream"] = macs["routed"]
    return Benchmark(
        seconds={name: seconds[name] for name in variants},
        macs=macs,
        exit_rates=rates,
        imposed=exit_rates is not None,
        ceiling=seconds["optimized"] / ideal_seconds,
        batch_shape=tuple(images.shape),
        dtype=str(routed.dtype).removeprefix("torch."),
        device=describe_device(routed.device, options),
        step_seconds=tuple(seconds.get(f"step {exit}", 0.0) for exit in range(num_exits)),
    )


def _step_runs(engine: Engine, images: Tensor) -> dict[int, Callable[[], object]]:
    """For each exit, a call that takes the whole batch there from the exit before."""
    runs: dict[int, Callable[[], object]] = {}
    batch = engine.enter(images)
    for step in engine.steps:
        runs[step.exit] = partial(step, batch)
        _, batch = step(batch)
    return runs


def _step_macs(engine: Engine, images: Tensor) -> dict[int, float]:
    segments: list[Any] = [runner.work for step in engine.steps for runner in step.runners]
    counts = iter(_count_macs(segments, images))
    return {step.exit: sum(next(counts) for _ in step.runners) for step in engine.steps}


def _count_macs(segments: Sequence[nn.Module], images: Tensor) -> list[float]:
    """Of one image, in each segment of a chain."""
    counts: list[float] = []
    with probing(segments[0]):
        batch = Batch.of(images[:1].clone())
        for segment in segments:
            with Dataflow(()) as dataflow:
                _, batch = segment(batch)
            counts.append(dataflow.macs)
    return counts


def _whole_rows(rates: Sequence[float], num_exits: int, rows: int) -> list[int]:
    shares = [float(rate) for rate in rates]
    shares = [0.0, *shares] if len(shares) == num_exits - 1 else shares
    if (
        len(shares) != num_exits
        or shares[0] != 0
        or min(shares) < 0
        or not math.isclose(sum(shares), 1, abs_tol=0.011)
    ):
        raise ValueError(
            f"exit_rates must be {num_exits - 1} shares that sum to 1, for exits 1 to "
            f"{num_exits - 1} (no image leaves at exit 0), not {list(rates)}."
        )
    gone = [round(rows * total / sum(shares)) for total in accumulate(shares)]
    return [after - before for before, after in pairwise([0, *gone])]
