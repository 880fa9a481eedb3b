"""What `calibrate` chose, and what else it could have."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from occamnets._common.plots import new_figure, saved
from occamnets._common.table import Table
from occamnets.tune.frontier import Search
from occamnets.tune.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class CurvePoint:
    thresholds: tuple[float, ...]
    """One for each exit; 2.0 closes it."""
    accuracy: float
    """On the calibration images. Without labels, the agreement with the last exit."""
    exit_rates: tuple[float, ...]
    speedup: float
    """Over the equally optimised plain model, from the measured times of stages and heads."""


def points(search: Search, thresholds: Tensor) -> list[CurvePoint]:
    """For `(K, E)` thresholds, and a search that scores right answers."""
    columns = (column.tolist() for column in (thresholds, *search.tallies(thresholds)))
    return [
        CurvePoint(
            thresholds=tuple(each),
            accuracy=right / sum(leaving),
            exit_rates=tuple(count / sum(leaving) for count in leaving),
            speedup=search.costs.plain / seconds,
        )
        for each, right, leaving, seconds in zip(*columns, strict=True)
    ]


@dataclass(frozen=True)
class OperatingPoint(CurvePoint, Result):
    """The thresholds that `calibrate` set. Prints as a summary."""

    curve: tuple[CurvePoint, ...] = field(repr=False)
    """The choices that no other beats in both accuracy and speed, slowest first."""
    last_exit_accuracy: float
    labelled: bool
    images: int
    """With each source, and each family of near copies, counted once."""
    drop_bound: float | None
    """The most that accuracy drops on images like these, with `confidence`. None for `speedup=`."""
    dtype: str

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = []
        for exit, rate in enumerate(self.exit_rates[1:], start=1):
            threshold = f"{self.thresholds[exit]:.4g}" if self.thresholds[exit] <= 1 else "off"
            threshold = "" if exit == len(self.exit_rates) - 1 else threshold
            rows.append((str(exit), threshold, f"{rate:.1%}"))
        lines = [str(Table(("exit", "threshold", "leaving"), rows, name_columns=0))]
        for table in self._loss_tables():
            lines += ["", table]
        baseline = f"; the last exit alone has {self.last_exit_accuracy:.1%}" * self.labelled
        images = self.images + self.copies
        lines += [
            "",
            f"{self._measure}: {self.accuracy:.1%} of {images:,} images{baseline}",
            f"Speed-up over the equally optimised plain model: {self.speedup:.2f}x",
            f"  for batches of {self.batch_size}, {self.dtype}, on {self.device}",
        ]
        if self.drop_bound is not None and self.confidence is not None:
            lines.append(self._promise(self.images, self.drop_bound).replace(". ", ".\n"))
        elif self.exit_rates[-1] < 1:
            lines.append("These images chose the thresholds, so expect a larger drop on others.")
        return "\n".join(lines)

    def plot(self, file: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the curve, and save it to `file` if there is one. Needs matplotlib."""
        figure = new_figure(6, 4.4)
        axes = figure.subplots()
        speedups = [point.speedup for point in self.curve]
        accuracies = [100 * point.accuracy for point in self.curve]
        axes.plot(speedups, accuracies, ".-", drawstyle="steps-pre", label="best trade-offs")
        chosen = f"chosen: {self.speedup:.2f}x at {self.accuracy:.1%}"
        axes.plot(self.speedup, 100 * self.accuracy, "*", markersize=14, label=chosen)
        axes.axhline(100 * self.last_exit_accuracy, color="gray", ls="--", label="last exit alone")
        axes.axvline(1, color="gray", ls=":", label="plain model's speed")
        axes.set_xlabel("Speed-up over the equally optimised plain model")
        axes.set_ylabel(f"{self._measure} (%)")
        axes.set_title(f"{self.images:,} images; batches of {self.batch_size} on {self.device}")
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        return saved(figure, file)

    @property
    def _measure(self) -> str:
        return "Accuracy" if self.labelled else "Agreement with the last exit"
