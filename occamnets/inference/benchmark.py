"""Measure what routing gains over the plain model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets.backbone.dataflow import Dataflow
from occamnets.backbone.probe import placement, probing
from occamnets.backbone.stage import Carried
from occamnets.inference.early_exit import EarlyExit, Rule
from occamnets.inference.result import Benchmark
from occamnets.inference.segment import Batch
from occamnets.inference.timing import describe_device, time_in_turn
from occamnets.inference.tuning import inference_copy
from occamnets.model import routing
from occamnets.model.net import OccamNet, check_images, check_occamnet


def benchmark(
    model: OccamNet,
    images: Tensor,
    *,
    exit_rates: Sequence[float] | None = None,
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

    The plain model is the backbone up to the last exit, then pooling and one linear layer.

    Args:
        model: left as it is.
        images: one batch. Unless rates are imposed, use real images: they decide the exits.
        exit_rates: shares that sum to 1, to impose on exits 1 to E - 1 (a leading 0 for exit 0
            is optional). They are rounded to whole rows.
        warmup: rounds that are run and not counted.
        repeats: rounds of which the median is taken.
        progress: show a progress bar.
    """
    check_occamnet(model, "benchmark")
    check_images(images)
    if len(images) == 0 or repeats < 1 or warmup < 0:
        raise ValueError("benchmark needs at least one image, repeats >= 1 and warmup >= 0.")
    num_exits = len(model.exits)
    counts = None if exit_rates is None else _whole_rows(exit_rates, num_exits, len(images))
    device, dtype = placement(model)
    images = images.to(device, dtype)
    router = EarlyExit(model, thresholds=None if counts is None else 0.5)
    rule = router._by_threshold if counts is None else _imposing(counts)
    plain = _PlainModel(model, router)

    with torch.inference_mode():
        rates = routing.exit_rates(router._route(images, rule).exit, num_exits)
        segments = _segment_runs(router, images)
        variants: dict[str, Callable[[], object]] = {
            "eager": partial(plain.eager, images),
            "optimized": partial(plain.optimized, images),
            "all_exits": partial(router._route, images, _imposing([0] * num_exits)),
            "routed": partial(router._route, images, rule),
        }
        timed = variants | {f"segment {exit}": run for exit, run in segments.items()}
        seconds = time_in_turn(timed, device, warmup=warmup, repeats=repeats, progress=progress)

    reaching = {exit: sum(rates[exit:]) for exit in segments}
    ideal_seconds = sum(share * seconds[f"segment {exit}"] for exit, share in reaching.items())
    plain_macs, segment_macs = _count_macs(plain, router, images[:1])
    return Benchmark(
        seconds={name: seconds[name] for name in variants},
        macs={
            "eager": plain_macs,
            "optimized": plain_macs,
            "all_exits": sum(segment_macs.values()),
            "routed": sum(share * segment_macs[exit] for exit, share in reaching.items()),
        },
        exit_rates=rates,
        imposed=counts is not None,
        ceiling=seconds["optimized"] / ideal_seconds,
        batch_shape=tuple(images.shape),
        dtype=str(dtype).removeprefix("torch."),
        device=describe_device(device),
    )


class _PlainModel:
    """The backbone with no exits. `wrap` dropped its classifier, so a linear one stands in."""

    def __init__(self, model: OccamNet, router: EarlyExit) -> None:
        self._untuned = inference_copy(model)
        self._router = router
        first_layer = router._head(len(model.exits) - 1).conv1
        self._weight = first_layer.weight.new_ones(model.num_classes, first_layer.in_channels)

    def eager(self, images: Tensor) -> Tensor:
        carried: Carried = (images,)
        for stage in self._untuned._cut.eval:
            feature_map, carried = stage(self._untuned.backbone, carried, images.shape[2:])
        return self._classify(feature_map)[0]

    def optimized(self, images: Tensor) -> Tensor:
        *earlier, last = self._router._segments
        backbone, batch = self._router._model.backbone, Batch.of(images)
        for segment in earlier:
            _, batch = segment.run(backbone, batch, lambda feature_map: ())
        return last.run(backbone, batch, self._classify)[0][0]

    def _classify(self, feature_map: Tensor) -> tuple[Tensor]:
        return (F.linear(feature_map.mean(dim=(2, 3)), self._weight),)


def _segment_runs(router: EarlyExit, images: Tensor) -> dict[int, Callable[[], object]]:
    """For each exit, a call that takes the whole batch there from the exit before."""
    runs: dict[int, Callable[[], object]] = {}
    batch = Batch.of(images)
    for segment in router._segments:
        run = partial(
            segment.run, router._model.backbone, batch, router._head(segment.exit).predict
        )
        runs[segment.exit] = run
        _, batch = run()
    return runs


def _count_macs(plain: _PlainModel, router: EarlyExit, image: Tensor) -> tuple[int, dict[int, int]]:
    def count(function: Callable[[], object]) -> int:
        with Dataflow(()) as dataflow:
            function()
        return dataflow.macs

    with probing(router):
        image = image.clone()
        runs = _segment_runs(router, image)
        return count(partial(plain.eager, image)), {exit: count(run) for exit, run in runs.items()}


def _imposing(counts: Sequence[int]) -> Rule:
    """The gates still run, and the rows that they are surest of leave."""

    def rule(exit: int, probability: Tensor) -> Tensor:
        return probability.argsort(descending=True)[counts[exit] :]

    return rule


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
