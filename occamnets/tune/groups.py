"""The classes and groups of the calibration images, and what each of them loses."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from occamnets._common.batches import check_in_order, images_and_labels
from occamnets._common.groups import Column, group_names, numbered
from occamnets._common.intervals import difference_interval
from occamnets.tune.observations import Observations, harmed_and_helped
from occamnets.tune.result import GroupLoss, worst_first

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
        return tuple(worst_first(losses))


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
