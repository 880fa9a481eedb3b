"""The classes and groups of the calibration images, and what each of them loses."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from occamnets._common.batches import check_in_order, images_and_labels
from occamnets._common.intervals import Interval, difference_interval
from occamnets._common.table import Table
from occamnets.inference.search.observations import Observations, harmed_and_helped

Column = Sequence[Any] | Tensor

_LISTED, _NAMED = 12, 4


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


def group_names(groups: Column) -> list[str | None]:
    """`None` where a group is unknown, which pandas writes as NaN."""
    values = groups.tolist() if hasattr(groups, "tolist") else groups
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise TypeError(f"groups is a list with each image's group, not {groups!r:.40}.")
    values = [value.item() if isinstance(value, Tensor) else value for value in values]
    return [None if value is None or value != value else str(value) for value in values]


class Grouping:
    """`groups` and `classes`, as `calibrate` and `speed_up` take them.

    A shortcut helps one class of a group and harms the others, and that would cancel. So each
    pair of a class and a group is held apart, as in `evaluate`'s worst-group accuracy.
    """

    def __init__(
        self, groups: Column | None, classes: Sequence[str] | None, batches: Iterable[Any]
    ) -> None:
        self._groups = None if groups is None else group_names(groups)
        self._classes = classes
        self._pairs: list[tuple[int, str]] = []
        if self._groups is not None:
            check_in_order(batches)

    def checking(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The batches, and then an error unless each image had a group."""
        images = 0
        for batch in batches:
            images += len(images_and_labels(batch)[0])
            yield batch
        if self._groups is not None and images and len(self._groups) != images:
            raise ValueError(
                f"groups has {len(self._groups):,} entries. Give one for each of the {images:,} "
                "images, in their order."
            )

    def check_classes(self, num_classes: int) -> None:
        if self._classes is not None and len(self._classes) != num_classes:
            raise ValueError(
                f"classes has {len(self._classes):,} names. Give one for each of the model's "
                f"{num_classes:,} logits."
            )

    def assign(self, seen: Observations) -> Observations:
        """With a number for each image's pair of a class and a group."""
        if self._groups is None:
            return seen
        groups = [self._groups[position] for position in seen.positions.tolist()]
        pairs = list(zip(seen.classes.tolist(), groups, strict=True))
        self._pairs = sorted({(label, group) for label, group in pairs if group is not None})
        if not self._pairs:
            return seen
        numbers: dict[Any, int] = {pair: number for number, pair in enumerate(self._pairs)}
        return seen._replace(groups=torch.tensor([numbers.get(p, -1) for p in pairs], device="cpu"))

    def losses(self, seen: Observations, exits: Tensor, too_small: Tensor) -> dict[str, Any]:
        """A result's `classes` and `groups`, if the images leave at `exits`.

        Args:
            too_small: for each of `seen.parts`.
        """
        classes = [(label, "") for label in seen.classes.unique().tolist()]
        if seen.groups is None:
            return {"classes": self._losses(seen, exits, classes, too_small.tolist()), "groups": ()}
        whole = seen._replace(groups=None)
        return {
            "classes": self._losses(whole, exits, classes, [False] * len(classes)),
            "groups": self._losses(seen, exits, self._pairs, too_small.tolist()),
        }

    def _losses(
        self, seen: Observations, exits: Tensor, names: list[tuple[int, str]], small: list[bool]
    ) -> tuple[GroupLoss, ...]:
        was_right, parts = seen.right[:, -1], seen.parts + 1
        kinds = (torch.ones_like(was_right), was_right, *harmed_and_helped(seen.right, exits))
        counts = (parts[kind].bincount(minlength=len(names) + 1)[1:].tolist() for kind in kinds)
        losses = (
            GroupLoss(
                str(label if self._classes is None else self._classes[label]),
                group,
                images,
                before=right / images,
                after=(right - harmed + helped) / images,
                loss_interval=difference_interval(harmed, helped, images),
                too_small=is_small,
            )
            for (label, group), is_small, images, right, harmed, helped in zip(
                names, small, *counts, strict=True
            )
        )
        return tuple(_worst_first(losses))


def _worst_first(losses: Iterable[GroupLoss]) -> list[GroupLoss]:
    return sorted(losses, key=lambda each: math.inf if each.loss is None else -each.loss)


def too_small_note(groups: Sequence[GroupLoss], needed: float) -> str | None:
    """`needed` is the number of images to ask the user for."""
    small = [
        f"class {each.label!r}" + f" in {each.group!r}" * bool(each.group)
        for each in groups
        if each.too_small
    ]
    if not small:
        return None
    remedy = (
        "No number of images can show that nothing is lost."
        if math.isinf(needed)
        else f"Give each about {math.ceil(needed):,} images or more, or allow a larger group drop."
    )
    return (
        f"{len(small):,} of {len(groups):,} groups are too small to keep the promise on unseen "
        f"images: {', '.join(small[:_NAMED])}{', ...' * (len(small) > _NAMED)}. They lose nothing "
        f"on the images that chose the thresholds, and that is all that is known. {remedy}"
    )


def group_clause(groups: Sequence[GroupLoss], max_group_drop: float | None) -> str:
    """To follow a promise about all the images."""
    if max_group_drop is None or all(each.too_small for each in groups):
        return ""
    exception = " that is not too small" * any(each.too_small for each in groups)
    part = "group" if groups[0].group else "class"
    return f", with at most {100 * max_group_drop:g} lost in any {part}{exception}"


def loss_table(groups: Sequence[GroupLoss]) -> Table:
    """The worst first."""
    worst = _worst_first(groups)[:_LISTED]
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
