"""The classes and groups of the calibration images, and what each of them loses."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from occamnets._common.inputs import Column, check_in_order, check_one_each, group_names, numbered
from occamnets.risk.bounds import Tally, difference_interval, effective_size
from occamnets.risk.observations import Observations, at_exits, harmed_and_helped
from occamnets.serve.results import GroupLoss, worst_first

_NAMED = 4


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

    def check_images(self, images: int) -> None:
        check_one_each(self._groups, "groups", images)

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
        pairs = zip(seen.classes.tolist(), groups, strict=True)
        numbers, self._pairs = numbered([None if pair[1] is None else pair for pair in pairs])
        return seen._replace(groups=numbers) if self._pairs else seen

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
        tally, right = Tally(seen.source_numbers, seen.parts), seen.right
        harmed, helped = harmed_and_helped(right, exits)
        shares = (tally.plain(r) / tally.images for r in (right[:, -1], at_exits(right, exits)))
        columns = (tally.images.long(), *shares, tally(harmed), tally(helped), tally.sizes)
        losses = (
            GroupLoss(
                str(label if self._classes is None else self._classes[label]),
                group,
                images,
                before,
                after,
                loss_interval=difference_interval(*counts),
                too_small=is_small,
            )
            for (label, group), is_small, images, before, after, *counts in zip(
                names, small, *(column.tolist() for column in columns), strict=True
            )
        )
        return tuple(worst_first(losses))


def coverage(seen: Observations, num_classes: int) -> dict[str, Any]:
    """The fields of a result that tell how far its images fall short of a random sample."""
    sources = seen.source_numbers
    return {
        "copies": len(sources) - len(sources.unique()),
        "effective_images": effective_size(sources),
        "missing_classes": num_classes - len(seen.classes.unique()),
    }


def too_small_note(groups: Sequence[GroupLoss], needed: float) -> str | None:
    """`needed` is the number of images to ask the user for."""
    small = [
        f"class {each.label!r}" + f" in {each.group!r}" * bool(each.group)
        for each in groups
        if each.too_small
    ]
    if not small:
        return None
    kind = "groups" if groups[0].group else "classes"
    remedy = (
        "No number of images can show that nothing is lost."
        if math.isinf(needed)
        else f"Give each about {math.ceil(needed):,} images or more, or allow a larger group drop."
    )
    return (
        f"{len(small):,} of {len(groups):,} {kind} are too small to keep the promise on unseen "
        f"images: {', '.join(small[:_NAMED])}{', ...' * (len(small) > _NAMED)}. They lose nothing "
        f"on the images that chose the thresholds, and that is all that is known. {remedy}"
    )
