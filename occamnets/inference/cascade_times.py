"""Time a cascade on real images, on the machine at hand."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from occamnets._common.table import Table
from occamnets.inference.cascade import Cascade
from occamnets.inference.engine import by_thresholds, imposing
from occamnets.inference.search.timing import describe_device, time_in_turn
from occamnets.inference.stream import DEFAULT_WAIT, stream
from occamnets.model.routing import exit_rates


@dataclass(frozen=True)
class CascadeTimes:
    """Prints as a table."""

    seconds: dict[str, float]
    """For an image: `routed`, `stream`, and each step alone, as `step 0` and so on."""
    exit_rates: tuple[float, ...]
    calibrated_exit_rates: tuple[float, ...]
    imposed: bool
    steps: tuple[str, ...]
    original_over_last_step: float
    """In time, when the cascade was made. The original is among the steps only if it is needed."""
    images: int
    batch_size: int
    device: str

    @property
    def speedup(self) -> float:
        """Over the last step alone."""
        return self.seconds[f"step {len(self.steps) - 1}"] / self.seconds["routed"]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"speedup": self.speedup}

    def __str__(self) -> str:
        names = [*(f"{step} alone" for step in self.steps), "cascade", "cascade, in a stream"]
        pairs = zip(self.exit_rates, self.calibrated_exit_rates, strict=True)
        rates = [*(f"{now:.1%} ({then:.1%})" for now, then in pairs), "", ""]
        rows: list[tuple[str, ...]] = [
            (name, f"{1e3 * seconds:.2f}", f"{1 / seconds:,.0f}", rate)
            for name, seconds, rate in zip(names, self.seconds.values(), rates, strict=True)
        ]
        lines = [
            f"{self.images:,} images in batches of {self.batch_size}, on {self.device}\n",
            f"{Table(('', 'ms/image', 'images/s', 'answers (calibrated)'), rows)}\n",
            f"Speed-up over the last step alone: {self.speedup:.2f}x",
        ]
        if self.original_over_last_step != 1:
            estimate = self.speedup * self.original_over_last_step
            lines.append(f"Over the original, by its time in the report: {estimate:.2f}x")
        return "\n".join(lines)


@torch.inference_mode()
def time_cascade(
    cascade: Cascade, batches: Sequence[Tensor], repeats: int, impose: bool = False
) -> CascadeTimes:
    """Routing is timed on all of the batches, and each step alone on the first.

    With `impose`, images leave at the calibrated rates, whatever they show.
    """
    calibrated = cascade.audit.calibrated_exit_rates
    rule = imposing(calibrated) if impose else by_thresholds(cascade.thresholds)
    engine, images = cascade._engine, sum(map(len, batches))
    first = engine.enter(batches[0])
    alone = {f"step {step.exit}": partial(step, first) for step in engine.steps}
    routed: dict[str, Callable[[], object]] = {
        "routed": lambda: [engine.route(batch, rule) for batch in batches],
        "stream": lambda: deque(stream(engine, rule, batches, DEFAULT_WAIT), maxlen=0),
    }
    exits = torch.cat([engine.route(batch, rule).exit for batch in batches])
    seconds = time_in_turn(alone | routed, engine.device, warmup=1, repeats=repeats, progress=True)
    return CascadeTimes(
        seconds={n: each / (first.rows if n in alone else images) for n, each in seconds.items()},
        exit_rates=exit_rates(exits, len(engine.steps)),
        calibrated_exit_rates=calibrated,
        imposed=impose,
        steps=tuple(map(str, cascade.steps)),
        original_over_last_step=cascade.report.original.seconds / cascade.steps[-1].seconds,
        images=images,
        batch_size=first.rows,
        device=describe_device(engine.device, engine.options),
    )
