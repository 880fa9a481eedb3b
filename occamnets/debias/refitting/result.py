"""What a refit gained and cost."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.display import Table
from occamnets._common.inputs import read_rows
from occamnets.debias.refitting.frozen import FrozenFeatures, Images, frozen
from occamnets.debias.refitting.layers import Answers, LastLayers
from occamnets.debias.refitting.shortcut import FoundGroups
from occamnets.debias.refitting.task import FEW


class Accuracies(NamedTuple):
    """Each image is scored by a fit that did not see it. None where there are no such images."""

    familiar: float
    """On all of the training images."""
    against: float | None
    """On those of them that go against the shortcut."""
    balanced: float | None

    @classmethod
    def of(cls, right: Tensor, against: Tensor) -> Accuracies:
        """`right` is for the training images, and then for the balanced ones."""
        training, balanced = right.double().tensor_split([len(against)])
        others = (
            float(each.mean()) if len(each) else None for each in (training[against], balanced)
        )
        return cls(float(training.mean()), *others)


@dataclass(frozen=True)
class Refitted:
    """Print it."""

    model: nn.Module = field(repr=False)
    """The one that was given."""
    found: FoundGroups | None
    """None if the groups were given."""
    against_images: int
    ordinary: Accuracies
    """Of the last layer fitted with no regard for the shortcut."""
    refitted: Accuracies
    exit_rates: tuple[float, ...]
    """On the training images. Empty for a plain model."""
    adjusted: bool
    """Whether the fit was anything but the ordinary one."""
    restyled: bool
    """Whether it had the images in other classes' styles too."""
    _layers: LastLayers = field(repr=False)

    @property
    def focused(self) -> bool:
        """Whether the last exit pools its map by how active each cell is."""
        return self._layers.focused

    def answer(self, batches: Images) -> Answers:
        """The `classes` and `exits` that the refit gives images, or their `FrozenFeatures`."""
        if isinstance(layer := self.model, nn.Linear):  # it was fitted from arrays
            rows = read_rows(batches, "features", layer.in_features)
            batches = FrozenFeatures(rows, torch.empty(0), {}, layer.out_features)
        return self._layers.answer(self.model, frozen(self.model, batches))

    def to_dict(self) -> dict[str, Any]:
        found = self.found
        return {
            "shortcut": found
            and {"likely": found.likely, "strength": found.strength, "layer": found.layer},
            "adjusted": self.adjusted,
            "restyled": self.restyled,
            "focused": self.focused,
            "against_images": self.against_images,
            "ordinary": self.ordinary._asdict(),
            "refitted": self.refitted._asdict(),
            "exit_rates": list(self.exit_rates),
        }

    def __str__(self) -> str:
        lines = [str(self.found)] if self.found else []
        if not self.adjusted:
            accuracy = f"{self.refitted.familiar:.1%}"
            return "\n".join([*lines, f"The fit is an ordinary one, with {accuracy} held out."])
        if self.restyled:
            lines.append("Each image was also fitted in the style of another class.")
        if self.focused:
            lines.append("The last exit looks most at the most active parts of an image.")
        names = (
            "All training images",
            f"The {self.against_images:,} against it",
            "The balanced set",
        )
        rows: list[tuple[str, ...]] = [
            (name, f"{before:.1%}", f"{after:.1%}")
            for name, before, after in zip(names, self.ordinary, self.refitted, strict=True)
            if before is not None
        ]
        lines.append(str(Table(("Held-out accuracy", "Ordinary fit", "Refitted"), rows)))
        if self.against_images < FEW and self.refitted.balanced is None:
            lines.append(
                f"Under {FEW} images go against the shortcut, so there is little to learn from, "
                "and these figures are rough. A small balanced set would help."
            )
        return "\n".join(lines)
