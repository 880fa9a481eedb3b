"""What the results of `calibrate` and `speed_up` share: the promise, and who loses what."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from occamnets._common.intervals import Interval
from occamnets._common.table import Table

_LISTED = 12


@dataclass(frozen=True)
class GroupLoss:
    """Of a class, or of its images in one group. Without labels, the model's answer is that."""

    label: str
    group: str
    """Empty for the whole class."""
    images: int
    before: float | None
    """The accuracy with no early answers."""
    after: float | None
    loss_interval: Interval | None
    """Of `before - after`, with 95% confidence."""
    too_small: bool
    """For `max_group_drop` to hold on its unseen images."""

    @property
    def loss(self) -> float | None:
        return None if self.before is None or self.after is None else self.before - self.after


@dataclass(frozen=True, kw_only=True)
class Result:
    confidence: float | None
    """That the promise holds. None in a saved result whose promise was an average."""
    batch_size: int
    device: str
    max_group_drop: float | None = None
    classes: tuple[GroupLoss, ...] = ()
    """What each class loses on all of the images, worst first."""
    groups: tuple[GroupLoss, ...] = ()
    """What each class loses in each group."""
    copies: int = 0
    """Further images, which share a source with those counted or are near copies of them."""
    effective_images: int | None = None
    """The number of independent images that all are worth. None in a result that did not count."""
    missing_classes: int = 0
    """How many of the model's classes no image has. Nothing is known of what they lose."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _loss_tables(self) -> list[str]:
        return [str(_loss_table(each)) for each in (self.classes, self.groups) if each]

    def _promise(self, images: int, drop: float | None, agreement: float | None = None) -> str:
        terms = [] if drop is None else [f"lose at most {100 * drop:g} point(s)"]
        terms += [] if agreement is None else [f"keep {100 * agreement:g}% of the answers"]
        what, parts = " and ".join(terms), self.groups or self.classes
        if self.max_group_drop is not None and not all(each.too_small for each in parts):
            what += f", with at most {100 * self.max_group_drop:g} lost in any "
            what += "group" if self.groups else "class"
            what += " that is not too small" * any(each.too_small for each in parts)
        how = f"with {100 * self.confidence:g}% confidence" if self.confidence else "on average"
        sentences = [
            f"Chosen on {images:,} images to {what}, {how}.",
            "That holds only for images like these, and takes these to be independent.",
        ]
        if self.copies and self.effective_images is not None:
            sentences.append(
                f"With {self.copies:,} more that are near copies of them or share their sources, "
                f"they count as {self.effective_images:,}."
            )
        if self.missing_classes:
            sentences.append(
                f"It says nothing of {self.missing_classes:,} class(es) that they lack."
            )
        return " ".join(sentences)


def worst_first(losses: Iterable[GroupLoss]) -> list[GroupLoss]:
    by_name = sorted(losses, key=lambda each: (each.label, each.group))
    return sorted(by_name, key=lambda each: math.inf if each.loss is None else -each.loss)


def _loss_table(groups: Sequence[GroupLoss]) -> Table:
    """The worst first."""
    worst = worst_first(groups)[:_LISTED]
    cut = f" (worst {len(worst)} of {len(groups):,})" * (len(worst) < len(groups))
    rows: list[tuple[str, ...]] = [
        (
            each.label,
            each.group,
            f"{each.images:,}",
            *("-" if share is None else f"{share:.1%}" for share in (each.before, each.after)),
            "-" if each.loss is None else f"{100 * each.loss:.1f}",
            "too small" * each.too_small,
        )
        for each in worst
    ]
    names = ("class", f"group{cut}") if groups[0].group else (f"class{cut}", "")
    return Table((*names, "images", "before", "after", "points lost", ""), rows, 2)
