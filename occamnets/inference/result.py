"""What `benchmark` found."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from occamnets._common.table import Table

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
