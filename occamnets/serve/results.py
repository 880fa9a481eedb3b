"""The results of `calibrate` and `speed_up`: what was chosen, for which target, at what loss."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from torch import Tensor

from occamnets._common.display import Table, new_figure, percent, saved
from occamnets.backends.step import Step
from occamnets.risk.observations import GroupLoss, Interval, worst_first
from occamnets.risk.thresholds import Search

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_LISTED = 12
_WIDTH = 100
_MARKERS = {"original": "s", "plain int8": "D", "best single": "^", "cascade": "*"}


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `OperatingPoint` and `Report` share: the calibration set, and what its classes lose."""

    confidence: float | None
    """The probability that the target holds. None in an old result, which held it on average."""
    batch_size: int
    device: str
    max_group_drop: float | None = None
    classes: tuple[GroupLoss, ...] = ()
    """What each class loses on all of the images, worst first."""
    groups: tuple[GroupLoss, ...] = ()
    """What each class loses in each group."""
    copies: int = 0
    """The images that were not counted, as near copies of others or from the same source."""
    effective_images: int | None = None
    """The effective sample size of the calibration set. None in an old result."""
    missing_classes: int = 0
    """How many of the model's classes no image has. Nothing is known of what they lose."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _loss_tables(self) -> list[str]:
        return [str(_loss_table(each)) for each in (self.classes, self.groups) if each]

    def _guarantee(self, images: int, drop: float | None, agreement: float | None = None) -> str:
        terms = [] if drop is None else [f"lose at most {100 * drop:g} point(s) of accuracy"]
        terms += [] if agreement is None else [f"keep {100 * agreement:g}% of the answers"]
        what, parts = " and ".join(terms), self.groups or self.classes
        if self.max_group_drop is not None and not all(each.too_small for each in parts):
            what += f", with at most {100 * self.max_group_drop:g} lost in any "
            what += "group" if self.groups else "class"
            what += " that is not too small" * any(each.too_small for each in parts)
        how = f"with {100 * self.confidence:g}% confidence" if self.confidence else "on average"
        sentences = [
            f"The thresholds were chosen on {images:,} images to {what}, {how}.",
            "That assumes that these images are independent, and that new ones are like them.",
        ]
        if self.copies and self.effective_images is not None:
            sentences.append(
                f"With {self.copies:,} more that are near copies of them or share their sources, "
                f"they count as {self.effective_images:,}."
            )
        if self.missing_classes:
            sentences.append(
                f"It does not cover {self.missing_classes:,} class(es) that they lack."
            )
        return " ".join(sentences)


def _loss_table(groups: Sequence[GroupLoss]) -> Table:
    worst = worst_first(groups)[:_LISTED]
    cut = f" (worst {len(worst)} of {len(groups):,})" * (len(worst) < len(groups))
    rows = [
        (
            each.label,
            each.group,
            f"{each.images:,}",
            *map(percent, (each.before, each.after)),
            "-" if each.loss is None else f"{100 * each.loss:.1f}",
            "too small" * each.too_small,
        )
        for each in worst
    ]
    names = ("class", f"group{cut}") if groups[0].group else (f"class{cut}", "")
    return Table((*names, "images", "before", "after", "points lost", ""), rows, 2)


@dataclass(frozen=True)
class Score:
    """One way to serve the model, measured on the held-out images."""

    name: str
    seconds: float
    """The time for an image, from the measured times of the steps."""
    accuracy: float | None
    """None without labels."""
    agreement: float
    """The share of its answers that are the original model's."""


@dataclass(frozen=True)
class Report(Result):
    """What `speed_up` chose, and how it compares with the original. It prints as tables.

    `steps` lists the chosen steps, and `notes` any warnings. `cascade`, `original`, `plain_int8`
    and `best_single` each hold a `Score`. Accuracies and losses are on the held-out part of the
    calibration set.
    """

    steps: tuple[Step, ...]
    cascade: Score
    original: Score
    plain_int8: Score | None
    """The whole model in int8, at full size. None if it was not tried."""
    best_single: Score
    """The fastest single variant that meets the target."""
    loss: float
    """The original's accuracy less the cascade's. Without labels, the share of changed answers."""
    loss_interval: Interval
    """A 95% confidence interval for `loss`. `agreement_interval` is the same for agreement."""
    agreement_interval: Interval
    max_accuracy_drop: float | None
    min_agreement: float | None
    search_images: int
    """The images used for fitting, which are left out of the test. Each source counts once."""
    held_out_images: int
    """The other images, on which the target was tested."""
    early_answers: int
    """Of all the images, those that a step before the last answered."""
    early_agreeing: int
    """Those of them that the last step agrees with."""
    tried: tuple[Score, ...] = field(repr=False)
    """Each candidate step, as if it answered every image."""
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
    """The number of images used for distillation. They count nowhere else in the report."""
    teaching_seconds: float = 0.0
    with_twice_the_images: float | None = None
    """The estimated seconds for an image, if the calibration set were twice as large."""
    with_one_more_point: float | None = None
    """The same, if one more point may be lost."""

    @property
    def speedup(self) -> float:
        """The speed-up over the original model, in the same runtime."""
        return self.original.seconds / self.cascade.seconds

    @property
    def verdict(self) -> str:
        """A sentence that compares the cascade with plain int8."""
        steps, int8 = list(map(str, self.steps)), self.plain_int8
        if steps == [self.original.name]:
            return "This is just the original model: nothing faster was shown to meet the target."
        if int8 is None:
            return "Plain int8 was not tried."
        if steps == [int8.name]:
            return "This is just plain int8: no cascade was shown to be faster within the target."
        gain = int8.seconds / self.cascade.seconds
        unsafe = ", which was not shown to meet the target" * (
            self.best_single.seconds > int8.seconds
        )
        return (
            f"Estimated from its steps' times, this is {gain:.2f}x as fast as plain int8{unsafe}."
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"speedup": self.speedup, "verdict": self.verdict}

    def __str__(self) -> str:
        images = self.search_images + self.held_out_images
        guarantee = self._guarantee(images, self.max_accuracy_drop, self.min_agreement)
        paragraphs = [self.verdict, guarantee, self._outcome(), *self._outlook(), *self.notes]
        if self.teaching_images:
            minutes = self.teaching_seconds / 60
            paragraphs += [
                f"Distillation took {minutes:.1f} min, on {self.teaching_images:,} other images."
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
        axes.plot(*points(*self.tried), "o:", color="gray", ms=4, label="each variant alone")
        for (role, score), color in zip(self._compared().items(), "kbgr", strict=False):
            label = f"{role}: {self.original.seconds / score.seconds:.1f}x"
            size, color = (16, "r") if role == "cascade" else (9, color)
            axes.plot(*points(score), _MARKERS[role], color=color, ms=size, label=label)
        # The smallest variants score so little that they would flatten the rest.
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
        rows = [
            (str(i), str(s), threshold, f"{s.share:.1%}", f"{1e3 * s.seconds:.2f}")
            for i, (s, threshold) in enumerate(zip(self.steps, thresholds, strict=True))
        ]
        return Table(("step", "variant", "threshold", "share", "ms/image"), rows, name_columns=2)

    def _comparison(self) -> Table:
        rows = [
            (
                role,
                score.name,
                f"{1e3 * score.seconds:.2f}",
                f"{self.original.seconds / score.seconds:.2f}x",
                *map(percent, (score.accuracy, score.agreement)),
            )
            for role, score in self._compared().items()
        ]
        header = ("", "", "ms/image", "speed-up", "accuracy", "agreement")
        return Table(header, rows, name_columns=2)

    def _outlook(self) -> Iterator[str]:
        seconds, images = self.cascade.seconds, self.with_twice_the_images
        if images and self.with_one_more_point:
            yield (
                f"Twice as many calibration images would give about {seconds / images:.2f}x this "
                "speed, and allowing one more point of loss would give "
                f"{seconds / self.with_one_more_point:.2f}x."
            )
        if self.best_single.seconds < 0.97 * seconds:
            yield (
                "The best single variant meets the target when tested alone. It was not chosen, "
                "since one of many variants may do so by chance."
            )

    def _outcome(self) -> str:
        start = f"On {self.held_out_images:,} held-out images"
        least, most = self.agreement_interval
        agreement = f"{self.cascade.agreement:.1%} (95% interval: {least:.1%} to {most:.1%})"
        if not self._labelled:
            return (
                f"{start} agreement was {agreement}. Without labels, each changed answer counts as "
                "an error."
            )
        low, high = (100 * end for end in self.loss_interval)
        loss = f"{100 * self.loss:.1f} point(s) (95% interval: {low:.1f} to {high:.1f})"
        return f"{start} the loss was {loss}, and agreement {agreement}."


@dataclass(frozen=True)
class CurvePoint:
    thresholds: tuple[float, ...]
    """The threshold of each exit. 2.0 shuts it."""
    accuracy: float
    """On the calibration images. Without labels, the agreement with the last exit."""
    exit_rates: tuple[float, ...]
    speedup: float
    """The speed-up over the equally optimised plain model, from the measured times of its parts."""


def points(search: Search, thresholds: Tensor) -> list[CurvePoint]:
    """A point for each of `(K, E)` thresholds, from a search that scores right answers."""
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
    """The thresholds that `calibrate` set, with their accuracy and speed. It prints as tables."""

    curve: tuple[CurvePoint, ...] = field(repr=False)
    """The Pareto-optimal choices of thresholds, slowest first."""
    last_exit_accuracy: float
    labelled: bool
    images: int
    """The size of the calibration set. Images from one source, and near copies, count once."""
    drop_bound: float | None
    """The bound on the accuracy lost, which holds with `confidence`. None after `speedup=`."""
    dtype: str
    exit_names: tuple[str, ...] = ()
    """The modules that the exits follow."""

    def __str__(self) -> str:
        states = [*(f"{t:.3f}" if t <= 1 else "shut" for t in self.thresholds[:-1]), "last"]
        exits = enumerate(zip_longest(self.exit_names, states, self.exit_rates, fillvalue=""))
        rows = [(str(j), name, state, f"{rate:.1%}") for j, (name, state, rate) in exits if j]
        lines = [str(Table(("exit", "after", "threshold", "share"), rows, name_columns=2))]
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
            lines.append(self._guarantee(self.images, self.drop_bound).replace(". ", ".\n"))
        elif self.exit_rates[-1] < 1:
            lines.append(
                "The thresholds were fitted to these images, so expect a larger drop on others."
            )
        return "\n".join(lines)

    def plot(self, file: str | os.PathLike[str] | None = None) -> Figure:
        """Plot accuracy against speed-up, and save that to `file` if given. Needs matplotlib."""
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
