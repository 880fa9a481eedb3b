"""What `evaluate` returns, and its tables."""

from dataclasses import asdict, dataclass
from typing import Any

from occamnets._common.display import Table, percent
from occamnets.risk.observations import difference_interval

LISTED_GROUPS = 20
TRUSTED_IMAGES = 25  # with fewer, an accuracy may well be 20 points off


@dataclass(frozen=True)
class GroupScore:
    """The accuracy on one class in one group."""

    label: str
    group: str
    images: int
    accuracy: float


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
    """The scores, on the same images, of the model that a cascade was made from."""

    accuracy: float
    calibration_error: float
    class_accuracy: dict[str, float]
    seconds: float  # for an image, without its decoding
    speedup: float  # of the cascade over this model
    changed: int  # answers that the cascade changes
    gained: int  # wrong answers that it corrects
    lost: int  # right answers that it spoils
    verdict: str  # from the cascade's report, such as that it is just plain int8


@dataclass(frozen=True)
class Evaluation:
    """The scores that `evaluate` returns. It prints as tables.

    Each score is a fraction, or `None` where there are no images for it. Besides those below, it
    has `images`, `accuracy`, `top5_accuracy`, `class_accuracy` by name, and `factors`, which holds
    the majority's and the minority's accuracy for each factor.
    """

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
    """The expected calibration error of the answers' softmax scores."""
    anomaly_average_precision: float | None
    """The average precision of finding the anomalies by a low softmax score."""

    class_accuracy: dict[str, float]
    group_accuracy: dict[str, float]
    """Each group's accuracy over all classes."""
    class_groups: tuple[GroupScore, ...]
    """Each pair of a class and a group that has images."""
    factors: dict[str, FactorScore]

    exit_rates: tuple[float, ...]
    """The share of the images that left at each exit. Empty for a plain model."""
    exited_accuracy: tuple[float | None, ...]
    """The accuracy on the images that left at each exit."""
    exit_accuracy: tuple[float, ...]
    """The accuracy if every image left at that exit."""
    exit_calibration_error: tuple[float, ...]
    gate_calibration_error: tuple[float, ...]
    """The error of each gate's probability, read as the chance that its exit is right."""

    original: Original | None = None
    """For a cascade, the scores of the model that it was made from, if that was kept."""
    steps: tuple[str, ...] = ()
    """The names of a cascade's steps. The fields about exits then describe its steps."""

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
        """Return the tables that have rows, by name."""
        tables = {
            "scores": _score_table("score", "value", self.overall_scores()),
            "factors": self._factor_table(),
            "exits": self._exit_table(),
            "classes": _score_table("class", "accuracy", self.class_accuracy),
            "groups": _score_table("group", "accuracy", self.group_accuracy),
            "class_groups": self._class_group_table(),
        }
        if self.original:
            tables = {"original": self._original_table(self.original)} | tables
            del tables["classes"]
        return {name: table for name, table in tables.items() if table.rows}

    def overall_scores(self) -> dict[str, float]:
        """Return the scores other than `accuracy` that apply, by their printed names."""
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

    def _original_table(self, original: Original) -> Table:
        seconds = (original.seconds, original.seconds / original.speedup)
        before, after = original.class_accuracy, self.class_accuracy
        pairs = {
            "accuracy": (original.accuracy, self.accuracy),
            "calibration error": (original.calibration_error, self.calibration_error),
        }
        for name in sorted(after, key=lambda name: after[name] - before[name]):
            pairs[f"class {name}"] = before[name], after[name]
        rows = [("ms/image", *(f"{1e3 * each:.2f}" for each in seconds), "")]
        rows += [(name, *side_by_side(*pair)) for name, pair in pairs.items()]
        return Table(("", "original", "cascade", "points"), rows)

    def _factor_table(self) -> Table:
        rows: list[tuple[str, ...]] = []
        for name, score in self.factors.items():
            images = f"{image_count(score.majority_images)} / {image_count(score.minority_images)}"
            minority, majority, gap = side_by_side(score.minority, score.majority)
            rows.append((name, majority, minority, gap, images))
        return Table(("factor", "majority", "minority", "gap, points", "images"), rows)

    def _exit_table(self) -> Table:
        columns = {
            "share": self.exit_rates,
            "accuracy on those": self.exited_accuracy,
            "accuracy on all": self.exit_accuracy,
            "calibration error": self.exit_calibration_error,
            "gate's error": self.gate_calibration_error,
        }
        rows = enumerate(zip(*columns.values(), strict=True))
        header = ("step" if self.steps else "exit", *columns)
        return Table(header, [(str(j), *map(percent, row)) for j, row in rows])

    def _class_group_table(self) -> Table:
        cells = sorted(self.class_groups, key=lambda cell: cell.accuracy)
        rows = [(c.label, c.group, image_count(c.images), percent(c.accuracy)) for c in cells]
        header = ("class", f"group{worst_of(len(cells))}", "images", "accuracy")
        return Table(header, rows[:LISTED_GROUPS], name_columns=2)


def _score_table(names: str, values: str, scores: dict[str, float]) -> Table:
    return Table((names, values), [(name, percent(score)) for name, score in scores.items()])


def worst_of(groups: int) -> str:
    """Say, for a table's heading, that it lists only the worst of so many groups."""
    return f" (worst {LISTED_GROUPS} of {groups:,})" if groups > LISTED_GROUPS else ""


def image_count(images: int, unit: str = "") -> str:
    return f"{images:,}{unit}" + " (too few)" * (0 < images < TRUSTED_IMAGES)


def side_by_side(one: float | None, other: float | None) -> tuple[str, str, str]:
    """Format two scores, and the points by which the second is higher."""
    change = "-" if one is None or other is None else f"{100 * (other - one):+.1f}"
    return percent(one), percent(other), change


def paired_change(gained: int, lost: int, images: int) -> str:
    """Describe a change in accuracy on the same images, with its paired confidence interval."""
    low, high = (100 * end for end in difference_interval(gained, lost, images))
    return (
        f"{100 * (gained - lost) / images:+.1f} points (95% interval: {low:+.1f} to {high:+.1f})."
        + " That may be chance." * (low <= 0 <= high)
    )
