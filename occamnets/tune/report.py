"""What `speed_up` measured and chose."""

from __future__ import annotations

import os
import textwrap
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from occamnets._common.intervals import Interval
from occamnets._common.plots import new_figure, saved
from occamnets._common.table import Table
from occamnets.serve.passes import CascadeStep
from occamnets.tune.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDTH = 100
_MARKERS = {"original": "s", "plain int8": "D", "best single": "^", "cascade": "*"}


@dataclass(frozen=True)
class Score:
    """One way to serve the model, on the images that tested the promise."""

    name: str
    seconds: float
    """For an image, from the measured times of the steps."""
    accuracy: float | None
    """None without labels."""
    agreement: float
    """With the original model's answers."""


@dataclass(frozen=True)
class Report(Result):
    """Prints as tables. Every accuracy, agreement and loss is on the images that tested it."""

    steps: tuple[CascadeStep, ...]
    cascade: Score
    original: Score
    plain_int8: Score | None
    """The whole model in int8, at full size. None if it was not tried."""
    best_single: Score
    """The fastest one size and precision that keeps the promise."""
    loss: float
    """The original's accuracy less the cascade's. Without labels, the share of changed answers."""
    loss_interval: Interval
    """With 95% confidence."""
    agreement_interval: Interval
    max_accuracy_drop: float | None
    min_agreement: float | None
    search_images: int
    """That fitted the passes and put the choices in order. Here each source counts once."""
    held_out_images: int
    """The others, which tested the promise."""
    early_answers: int
    """Of all the images, those that a step before the last answered."""
    early_agreeing: int
    """Those of them that the last step agrees with."""
    tried: tuple[Score, ...] = field(repr=False)
    """Each pass that the search could choose from, alone."""
    curve: tuple[Score, ...] = field(repr=False)
    """The cascades that other targets would give, slowest first."""
    left_out: dict[str, str]
    """The sizes, precisions and runtimes that the model cannot take, each with the reason."""
    notes: tuple[str, ...]
    image_shape: tuple[int, ...]
    num_classes: int
    pixel_range: Interval | None = None
    """The lowest and the highest value in a sample of the images, for the audit."""
    teaching_images: int = 0
    """That taught the small passes. They count nowhere else in the report."""
    teaching_seconds: float = 0.0

    @property
    def speedup(self) -> float:
        """Over the original model, in the same runtime."""
        return self.original.seconds / self.cascade.seconds

    @property
    def verdict(self) -> str:
        """What the search gained over the obvious, in a sentence."""
        steps, int8 = list(map(str, self.steps)), self.plain_int8
        if steps == [self.original.name]:
            return "This is just the original model: nothing faster was shown to keep the promise."
        if int8 is None:
            return "Plain int8 was not tried."
        if steps == [int8.name]:
            return "This is just plain int8: no smaller size or early answer added to it."
        gain = int8.seconds / self.cascade.seconds
        unsafe = ", which was not shown to keep the promise" * (
            self.best_single.seconds > int8.seconds
        )
        return f"By its steps' times, this is {gain:.2f}x as fast as plain int8{unsafe}."

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"speedup": self.speedup, "verdict": self.verdict}

    def __str__(self) -> str:
        images = self.search_images + self.held_out_images
        promise = self._promise(images, self.max_accuracy_drop, self.min_agreement)
        paragraphs = [self.verdict, promise, self._outcome(), *self.notes]
        if self.teaching_images:
            minutes = self.teaching_seconds / 60
            paragraphs += [
                f"Teaching took {minutes:.1f} min, on {self.teaching_images:,} other images."
            ]
        paragraphs += [f"Left out {what}: {why}" for what, why in self.left_out.items()]
        return "\n\n".join(
            [
                f"Batches of {self.batch_size} on {self.device}",
                str(self._step_table()),
                str(self._comparison()),
                *self._loss_tables(),
                "\n".join(textwrap.fill(p, _WIDTH, subsequent_indent="  ") for p in paragraphs),
            ]
        )

    def plot(self, file: str | os.PathLike[str] | None = None) -> Figure:
        """Draw accuracy against time, and save it to `file` if there is one. Needs matplotlib."""

        def points(*scores: Score) -> tuple[list[float], list[float]]:
            heights = [s.agreement if s.accuracy is None else s.accuracy for s in scores]
            return [1e3 * s.seconds for s in scores], [100 * height for height in heights]

        figure = new_figure(7, 4.8)
        axes = figure.subplots()
        axes.plot(*points(*self.curve), color="C3", alpha=0.5, label="cascades for other targets")
        axes.plot(*points(*self.tried), "o:", color="gray", ms=4, label="each pass alone")
        for (role, score), color in zip(self._compared().items(), "kbgr", strict=False):
            label = f"{role}: {self.original.seconds / score.seconds:.1f}x"
            size, color = (16, "r") if role == "cascade" else (9, color)
            axes.plot(*points(score), _MARKERS[role], color=color, ms=size, label=label)
        # The smallest passes score so little that they would flatten the rest.
        lowest = min(points(self.cascade, self.original, self.best_single)[1])
        highest = max(points(*self.curve, *self.tried)[1])
        axes.set_ylim(max(axes.get_ylim()[0], lowest - 10), highest + 1)
        axes.set_xlim(left=0)
        axes.set_xlabel("Milliseconds for an image")
        axes.set_ylabel("Accuracy (%)" if self._labelled else "Agreement with the original (%)")
        title = f"{self.held_out_images:,} held-out images; batches of {self.batch_size}"
        axes.set_title(f"{title} on {self.device}", fontsize="medium")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        return saved(figure, file)

    @property
    def _labelled(self) -> bool:
        return self.original.accuracy is not None

    def _compared(self) -> dict[str, Score]:
        scores = (self.original, self.plain_int8, self.best_single, self.cascade)
        return {role: score for role, score in zip(_MARKERS, scores, strict=True) if score}

    def _step_table(self) -> Table:
        thresholds = [*(f"{step.threshold:.3f}" for step in self.steps[:-1]), "last"]
        rows: list[tuple[str, ...]] = [
            (str(i), str(s), threshold, f"{s.share:.1%}", f"{1e3 * s.seconds:.2f}")
            for i, (s, threshold) in enumerate(zip(self.steps, thresholds, strict=True))
        ]
        return Table(("step", "pass", "threshold", "answers", "ms/image"), rows, name_columns=2)

    def _comparison(self) -> Table:
        rows: list[tuple[str, ...]] = [
            (
                role,
                score.name,
                f"{1e3 * score.seconds:.2f}",
                f"{self.original.seconds / score.seconds:.2f}x",
                "-" if score.accuracy is None else f"{score.accuracy:.1%}",
                f"{score.agreement:.1%}",
            )
            for role, score in self._compared().items()
        ]
        header = ("", "", "ms/image", "speed-up", "accuracy", "agreement")
        return Table(header, rows, name_columns=2)

    def _outcome(self) -> str:
        start = f"On {self.held_out_images:,} held-out images"
        least, most = self.agreement_interval
        agreement = f"{self.cascade.agreement:.1%} (95% interval: {least:.1%} to {most:.1%})"
        if not self._labelled:
            return f"{start} agreement was {agreement}. With no labels, each change is a loss."
        low, high = (100 * end for end in self.loss_interval)
        loss = f"{100 * self.loss:.1f} point(s) (95% interval: {low:.1f} to {high:.1f})"
        return f"{start} the loss was {loss}, and agreement {agreement}."
