"""Measure what routing gains."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import accumulate, cycle, islice, pairwise, zip_longest
from operator import mul
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.answers import exit_rates as shares_leaving
from occamnets._common.copying import inference_copy
from occamnets._common.display import Table
from occamnets._common.inputs import check_images
from occamnets._common.probe import Dataflow, placement, probing
from occamnets.backends.pytorch import Options
from occamnets.backends.segments import Segment, open_exits, tuned_occamnet
from occamnets.backends.step import Batch, precision_name
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.serve.engine import Engine, Rule, run_in_turn
from occamnets.serve.routers import Cascade, exit_engine, exit_steps
from occamnets.serve.stream import DEFAULT_WAIT, stream
from occamnets.tune.measure import describe_device, time_in_turn
from occamnets.tune.stage_costs import PlainHead, with_heads

Runs = dict[str, Callable[[], object]]

_LABELS = {
    "eager": "plain, eager",
    "optimized": "plain, optimised",
    "all_exits": "all exits, no routing",
    "routed": "routed",
    "stream": "routed, in a stream",
}


@dataclass(frozen=True)
class Benchmark:
    """The times and multiply-adds that `benchmark` measured. It prints as a table.

    The keys of `seconds` and `macs` are `eager` (the plain backbone as you gave it), `optimized`
    (the same with `EarlyExit`'s optimisations), `all_exits` (no image leaves early), `routed` and,
    if you asked for it, `stream`. For a cascade, `optimized` is its last step alone, `eager` is the
    original model's time as estimated from its report, and `macs` is empty.
    """

    seconds: dict[str, float]
    """The median time of a batch."""
    macs: dict[str, float]
    """The mean multiply-adds for an image."""
    exit_rates: tuple[float, ...]
    """The share of the images answered at each exit, or at each step of a cascade."""
    imposed: bool
    """Whether those shares were imposed by `exit_rates=`, and not chosen by the gates."""
    ceiling: float
    """What `speedup` would be if routing cost nothing, and small batches ran as fast per image."""
    batch_shape: tuple[int, ...]
    dtype: str
    device: str
    step_seconds: tuple[float, ...] = ()
    """The time of the whole batch for each step, or to each exit from the previous open one."""
    steps: tuple[str, ...] = ()
    """The names of a cascade's steps. Empty for an OccamNet."""
    exit_names: tuple[str, ...] = ()
    """The modules that an OccamNet's exits follow. Empty for a cascade."""

    @property
    def speedup(self) -> float:
        """The speed-up over the equally optimised plain model, which is due to routing alone."""
        return self.seconds["optimized"] / self.seconds["routed"]

    @property
    def speedup_over_eager(self) -> float:
        """The speed-up over the plain model as you gave it."""
        return self.seconds["eager"] / self.seconds["routed"]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {
            "speedup": self.speedup,
            "speedup_over_eager": self.speedup_over_eager,
        }

    def __str__(self) -> str:
        times = {f"step {j} alone: {s}": self.step_seconds[j] for j, s in enumerate(self.steps)}
        names = [name for name in _LABELS if name in self.seconds][2 * bool(self.steps) :]
        times |= {_LABELS[name]: self.seconds[name] for name in names}
        rows: list[tuple[str, ...]] = [
            (label, f"{seconds * 1e3:.1f}", f"{self.batch_shape[0] / seconds:.0f}")
            for label, seconds in times.items()
        ]
        header: tuple[str, ...] = ("", "ms/batch", "images/s")
        gains = {
            "Speed-up over the original, estimated": self.speedup_over_eager,
            "Speed-up over the last step alone": self.speedup,
            "  ceiling from the step times": self.ceiling,
        }
        if not self.steps:
            header += ("M MACs/image",)
            rows = [(*r, f"{self.macs[n] / 1e6:.1f}") for r, n in zip(rows, names, strict=True)]
            gains = {
                "Speed-up over the plain eager model": self.speedup_over_eager,
                "Speed-up over the equally optimised model": self.speedup,
                "  ceiling from the stage times": self.ceiling,
                "  in multiply-adds": self.macs["optimized"] / self.macs["routed"],
            }
        kind, first = ("step", 0) if self.steps else ("exit", 1)  # no image leaves at exit 0
        shares = [*enumerate(zip_longest(self.exit_rates, self.exit_names))][first:]
        rates = ", ".join(f"{r:.1%} at {kind} {j}" + f" ({n})" * bool(n) for j, (r, n) in shares)
        source = "imposed" if self.imposed else "chosen by the gates"
        shape = " x ".join(map(str, self.batch_shape))
        return "\n".join(
            [
                f"Batch of {shape}, {self.dtype}, on {self.device}\n",
                f"{Table(header, rows)}\n",
                f"Images answered ({source}): {rates}",
                *(f"{name + ':':43}{gain:.2f}x" for name, gain in gains.items()),
            ]
        )


def benchmark(
    model: OccamNet | Cascade,
    images: Tensor,
    *,
    batch_size: int | None = None,
    exit_rates: Sequence[float] | None = None,
    compile: bool = False,
    dtype: torch.dtype | None = None,
    cuda_graphs: bool = False,
    stream_batches: int = 0,
    warmup: int = 2,
    repeats: int = 7,
    progress: bool = False,
) -> Benchmark:
    """Time an OccamNet against its plain backbone, or a cascade against its last step.

    Examples:
        >>> import occamnets, timm
        >>> model = occamnets.wrap(timm.create_model("resnet10t"))
        >>> result = benchmark(model, torch.randn(4, 3, 64, 64), exit_rates=[0.5, 0.25, 0.25])
        >>> result.exit_rates
        (0.0, 0.5, 0.25, 0.25)

    The plain model is the backbone up to the last exit, followed by its own classifier if `wrap`
    kept that, and otherwise by pooling and one linear layer. The cases run in turn, with the device
    synchronised.

    Args:
        model: An OccamNet or a cascade. It is not changed.
        images: A `(B, C, H, W)` tensor. Use real images unless you give `exit_rates`, since they
            decide which exits are taken.
        batch_size: Split the images into batches of this size. By default they are one batch.
        exit_rates: Force these shares of the images out at exits 1, 2, ..., or at a cascade's
            steps, to see what you would gain before training. They sum to 1, and are rounded to
            whole images. A leading 0 for exit 0 is optional.
        compile: Compile the OccamNet and the optimised plain model, as `EarlyExit` does.
        dtype: The floating-point type in which to run the OccamNet and both plain models.
        cuda_graphs: Run the OccamNet and the optimised plain model as CUDA graphs.
        stream_batches: Also time `stream`, over this many batches.
        warmup: The number of untimed rounds.
        repeats: The number of timed rounds, of which the median is taken.
        progress: Show a progress bar.
    """
    check_images(images)
    batch_size = len(images) if batch_size is None else min(batch_size, len(images))
    if min(batch_size, repeats) < 1 or min(warmup, stream_batches) < 0:
        raise ValueError(
            "benchmark needs at least one image, repeats >= 1, and no negative warmup or "
            "stream_batches."
        )
    if not isinstance(model, Cascade):
        check_occamnet(model, "benchmark")
    elif compile or cuda_graphs or dtype:
        raise ValueError("A cascade has its own dtype. Give compile and cuda_graphs to its `load`.")
    thresholds, counts = list(map(float, model.thresholds)), []
    if exit_rates is not None:
        first = 0 if isinstance(model, Cascade) else 1
        counts = _whole_rows(exit_rates, len(thresholds), batch_size, first)
    if isinstance(model, Cascade):
        routed, baselines, macs = model.engine, Runs(), dict[str, float]()
    else:
        options = Options(compile, cuda_graphs).check(placement(model)[0])
        exits = sorted({*open_exits(thresholds), *(j for j, rows in enumerate(counts) if rows)})
        routed, baselines, macs = _with_baselines(model, exits, images[:batch_size], dtype, options)
    rule = _imposing(counts) if counts else routed.by_thresholds
    batches = images.to(routed.device, routed.dtype).split(batch_size)

    with torch.inference_mode():
        if routed.options.compile or routed.options.cuda_graphs:
            routed.warm_up(batches[0])  # so that no timed round compiles or records
        taken = torch.cat([routed.route(batch, rule).exit for batch in batches])
        variants = baselines | _routed_runs(routed, rule, batches, stream_batches)
        inputs = run_in_turn(routed.steps, routed.enter(batches[0]))
        timed = variants | {
            f"step {step.number}": partial(step, batch) for step, batch, _ in inputs
        }
        seconds = time_in_turn(
            timed, routed.device, warmup=warmup, repeats=repeats, progress=progress
        )

    step_seconds = [seconds.pop(f"step {exit}", 0.0) for exit in range(len(thresholds))]
    rates = shares_leaving(taken, len(thresholds))
    reaching = [sum(rates[exit:]) for exit in range(len(rates))]
    seconds["routed"] *= batch_size / len(images)
    if stream_batches:
        seconds["stream"] /= stream_batches
    if isinstance(model, Cascade):
        last = sum(step_seconds[each.number] for each in routed.last_resort)
        ratio = model.report.original.seconds / sum(e.step.seconds for e in routed.last_resort)
        seconds = {"eager": ratio * last, "optimized": last} | seconds
    else:
        work = sum(reaching[exit] * each for exit, each in _step_macs(routed, batches[0]).items())
        macs = {name: macs.get(name, work) for name in seconds}
    return Benchmark(
        seconds=seconds,
        macs=macs,
        exit_rates=rates,
        imposed=exit_rates is not None,
        ceiling=seconds["optimized"] / sum(map(mul, reaching, step_seconds)),
        batch_shape=tuple(batches[0].shape),
        dtype=precision_name(routed.dtype),
        device=describe_device(routed.device, routed.options),
        step_seconds=tuple(step_seconds),
        steps=tuple(map(str, model.steps)) if isinstance(model, Cascade) else (),
        exit_names=() if isinstance(model, Cascade) else tuple(model.exit_names),
    )


def _with_baselines(
    model: OccamNet, exits: list[int], images: Tensor, dtype: torch.dtype | None, options: Options
) -> tuple[Engine, Runs, dict[str, float]]:
    """The engine for these exits, the baselines to time it against, and their multiply-adds."""
    tuned, last = tuned_occamnet(model, dtype), len(model.exits) - 1
    steps = exit_steps(tuned.model, model.thresholds.tolist(), range(1, last + 1))
    routed = exit_engine(tuned, exit_steps(tuned.model, model.thresholds.tolist(), exits), options)
    all_exits = routed if exits == list(steps) else exit_engine(tuned, steps, options)
    untuned = inference_copy(model, calls_forward=False).to(routed.dtype)
    eager = Segment(untuned, None, last, PlainHead(untuned))
    plain = with_heads(tuned, {last: PlainHead(tuned.model)}, options)
    images = images.to(routed.device, routed.dtype)
    with torch.inference_mode():
        if options.compile or options.cuda_graphs:
            all_exits.warm_up(images)
        runs: Runs = {
            "eager": partial(eager, Batch.of(images)),
            "optimized": partial(plain.steps[0], plain.enter(images)),
            "all_exits": partial(all_exits.route, images, _imposing([0] * len(model.exits))),
        }
    macs = dict.fromkeys(("eager", "optimized"), _count_macs([eager], images)[0])
    return routed, runs, macs | {"all_exits": sum(_step_macs(all_exits, images).values())}


def _imposing(shares: Sequence[float]) -> Rule:
    """A rule that sends these shares of the rows out at each exit, the most confident first."""

    def rule(exit: int, probability: Tensor) -> Tensor:
        leaving = round(len(probability) * shares[exit] / (sum(shares[exit:]) or 1))
        return probability.argsort(descending=True)[leaving:].sort().values

    return rule


def _routed_runs(engine: Engine, rule: Rule, batches: Sequence[Tensor], streamed: int) -> Runs:
    def in_a_stream() -> None:
        whole = [batch for batch in batches if len(batch) == len(batches[0])]
        deque(stream(engine, rule, islice(cycle(whole), streamed), DEFAULT_WAIT), maxlen=0)

    runs: Runs = {"routed": lambda: [engine.route(batch, rule) for batch in batches]}
    return runs | {"stream": in_a_stream} if streamed else runs


def _step_macs(engine: Engine, images: Tensor) -> dict[int, float]:
    segments: list[Any] = [runner.work for step in engine.steps for runner in step.runners]
    counts = iter(_count_macs(segments, images))
    return {step.number: sum(next(counts) for _ in step.runners) for step in engine.steps}


def _count_macs(segments: Sequence[nn.Module], images: Tensor) -> list[float]:
    """The multiply-adds of one image in each segment of a chain."""
    counts: list[float] = []
    with probing(segments[0]):
        batch = Batch.of(images[:1].clone())
        for segment in segments:
            with Dataflow(()) as dataflow:
                _, batch = segment(batch)
            counts.append(dataflow.macs)
    return counts


def _whole_rows(rates: Sequence[float], num_exits: int, rows: int, first: int) -> list[int]:
    """The rows that leave at each exit. `rates` may leave out the exits before `first`."""
    shares = [float(rate) for rate in rates]
    shares = [0.0] * first + shares if len(shares) == num_exits - first else shares
    if (
        len(shares) != num_exits
        or any(shares[:first])
        or min(shares) < 0
        or not math.isclose(sum(shares), 1, abs_tol=0.011)
    ):
        raise ValueError(
            f"exit_rates must be {num_exits - first} shares that sum to 1, for "
            f"{'exits' if first else 'steps'} {first} to {num_exits - 1}, not {list(rates)}."
        )
    gone = [round(rows * total / sum(shares)) for total in accumulate(shares)]
    return [after - before for before, after in pairwise([0, *gone])]
