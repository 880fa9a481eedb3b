"""What `evaluate` returns, and its tables."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from occamnets._common.display import Table
from occamnets.risk.bounds import difference_interval

_LISTED_GROUPS = 20
# With fewer images, an accuracy may well be 20 points off.
TRUSTED_IMAGES = 25


@dataclass(frozen=True)
class GroupScore:
    label: str
    group: str
    images: int
    accuracy: float

    @property
    def too_small(self) -> bool:
        """To trust its accuracy."""
        return self.images < TRUSTED_IMAGES


@dataclass(frozen=True)
class FactorScore:
    """Accuracy where a factor has its class's usual value, and where it has another."""

    majority: float | None
    minority: float | None
    majority_images: int
    minority_images: int

    @property
    def gap(self) -> float | None:
        if self.majority is None or self.minority is None:
            return None
        return self.majority - self.minority


@dataclass(frozen=True)
class Original:
    """The model that a cascade was made from, on the same images."""

    accuracy: float
    calibration_error: float
    class_accuracy: dict[str, float]
    seconds: float
    """For an image, without its decoding."""
    speedup: float
    """The cascade's, over it."""
    changed: int
    """The answers that the cascade gives otherwise."""
    gained: int
    """Those of them that it corrects."""
    lost: int
    """Those that it spoils."""
    verdict: str
    """From the cascade's report, such as that it is just plain int8."""


@dataclass(frozen=True)
class Evaluation:
    """Every score is a fraction, or `None` where there are no images for it. Prints as tables."""

    images: int
    accuracy: float
    top5_accuracy: float
    class_balanced_accuracy: float
    """The mean of `class_accuracy`."""
    group_balanced_accuracy: float | None
    """The mean over `class_groups`, which the LWBC paper calls UNBIASED."""
    worst_group_accuracy: float | None
    """The lowest of `class_groups`."""
    conflicting_accuracy: float | None
    """The mean over classes and groups, on the bias-conflicting images alone."""
    calibration_error: float
    """The expected gap between the answer's softmax score and its accuracy."""
    anomaly_average_precision: float | None
    """Of a low softmax score as the sign of an anomaly."""

    class_accuracy: dict[str, float]
    group_accuracy: dict[str, float]
    """Over all classes."""
    class_groups: tuple[GroupScore, ...]
    """Each pair of a class and a group that has images."""
    factors: dict[str, FactorScore]

    # One entry for each exit, and none for a plain model.
    exit_rates: tuple[float, ...]
    exited_accuracy: tuple[float | None, ...]
    """On the images that left there."""
    exit_accuracy: tuple[float, ...]
    """If every image left there."""
    exit_calibration_error: tuple[float, ...]
    gate_calibration_error: tuple[float, ...]
    """Of the gate's probability, read as the chance that its exit is right."""

    original: Original | None = None
    """Of a cascade that has kept it."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        headline = f"Accuracy: {self.accuracy:.1%} of {self.images:,} images"
        if original := self.original:
            change = paired_change(original.gained, original.lost, self.images)
            headline += (
                f"\nThe cascade is {original.speedup:.2f}x as fast as its original, and changes "
                f"{original.changed:,} answer(s). It corrects {original.gained:,} and spoils "
                f"{original.lost:,}:\n{change}\n{original.verdict}"
            )
        return "\n\n".join([headline, *map(str, self.tables().values())])

    def tables(self) -> dict[str, Table]:
        """Those that have rows."""
        tables = {
            "scores": self._score_table(),
            "factors": self._factor_table(),
            "exits": self._exit_table(),
            "classes": _accuracy_table("class", self.class_accuracy),
            "groups": _accuracy_table("group", self.group_accuracy),
            "class_groups": self._class_group_table(),
        }
        if self.original:
            tables = {"original": self._beside(self.original)} | tables
            del tables["classes"]
        return {name: table for name, table in tables.items() if table.rows}

    def overall_scores(self) -> dict[str, float]:
        """Those beside `accuracy` that these images give, by their printed names."""
        scores = {
            "top-5 accuracy": self.top5_accuracy if len(self.class_accuracy) > 10 else None,
            "class-balanced accuracy": self.class_balanced_accuracy,
            "group-balanced accuracy": self.group_balanced_accuracy,
            "bias-conflicting accuracy": self.conflicting_accuracy,
            "worst-group accuracy": self.worst_group_accuracy,
            "calibration error": self.calibration_error,
            "anomaly average precision": self.anomaly_average_precision,
        }
        return {name: score for name, score in scores.items() if score is not None}

    def _beside(self, original: Original) -> Table:
        seconds = (original.seconds, original.seconds / original.speedup)
        before, after = original.class_accuracy, self.class_accuracy
        rows: list[tuple[str, ...]] = [
            ("ms/image", *(f"{1e3 * each:.2f}" for each in seconds), ""),
            ("accuracy", *pair(original.accuracy, self.accuracy)),
            ("calibration error", *pair(original.calibration_error, self.calibration_error)),
        ]
        worst_first = sorted(after, key=lambda name: after[name] - before[name])
        rows += [(f"class {name}", *pair(before[name], after[name])) for name in worst_first]
        return Table(("", "original", "cascade", "points"), rows)

    def _score_table(self) -> Table:
        scores = self.overall_scores().items()
        return Table(("score", "value"), [(name, percent(score)) for name, score in scores])

    def _factor_table(self) -> Table:
        return Table(
            ("factor", "majority", "minority", "gap, points", "images"),
            [
                (
                    name,
                    percent(score.majority),
                    percent(score.minority),
                    "-" if score.gap is None else f"{100 * score.gap:+.1f}",
                    f"{image_count(score.majority_images)} / {image_count(score.minority_images)}",
                )
                for name, score in self.factors.items()
            ],
        )

    def _exit_table(self) -> Table:
        columns = {
            "leaving": self.exit_rates,
            "accuracy on those": self.exited_accuracy,
            "accuracy on all": self.exit_accuracy,
            "calibration error": self.exit_calibration_error,
            "gate's error": self.gate_calibration_error,
        }
        rows = enumerate(zip(*columns.values(), strict=True))
        return Table(("exit", *columns), [(str(j), *map(percent, row)) for j, row in rows])

    def _class_group_table(self) -> Table:
        worst = sorted(self.class_groups, key=lambda cell: cell.accuracy)[:_LISTED_GROUPS]
        cut = f"(worst {len(worst)} of {len(self.class_groups):,})"
        return Table(
            (
                "class",
                f"group {cut}" if len(worst) < len(self.class_groups) else "group",
                "images",
                "accuracy",
            ),
            [(c.label, c.group, image_count(c.images), percent(c.accuracy)) for c in worst],
            name_columns=2,
        )


def _accuracy_table(title: str, scores: dict[str, float]) -> Table:
    return Table((title, "accuracy"), [(name, percent(score)) for name, score in scores.items()])


def image_count(images: int, unit: str = "") -> str:
    return f"{images:,}{unit}" + " (too few)" * (0 < images < TRUSTED_IMAGES)


def percent(score: float | None) -> str:
    return "-" if score is None else f"{score:.1%}"


def pair(one: float | None, other: float | None) -> tuple[str, str, str]:
    change = "-" if one is None or other is None else f"{100 * (other - one):+.1f}"
    return percent(one), percent(other), change


def paired_change(gained: int, lost: int, images: int) -> str:
    """In accuracy. Pairing by image tells a real difference on far fewer of them."""
    low, high = (100 * end for end in difference_interval(gained, lost, images))
    return (
        f"{100 * (gained - lost) / images:+.1f} points (95% interval: {low:+.1f} to {high:+.1f})."
        + " That may be chance." * (low <= 0 <= high)
    )
