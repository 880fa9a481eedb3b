"""How training has shown each class, and which classes it has shown too little to judge by."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

RANKS = 16  # coarser than the ledger's, since there may be thousands of classes
_RARE = 0.2  # of the share of a typical image's class
_ENOUGH_MISTAKES = 200  # on a rare class, which then has too many images to learn by heart
_PRIOR_IMAGES = 5  # of each class, so that chance in the first batches makes none small
_TRACE = 1e-6  # of an image, which is more than none and too little to move a share
_NAMED_CLASSES = 5
_OVERDUE = 12  # missed turns. In shuffled batches, that happens about once in e^12 steps.


class ClassCounts(nn.Module):
    """The part of a `Ledger` that has an entry for each of C classes."""

    shown: Tensor  # (C,): images in all of training
    waited: Tensor  # (C,): images of other classes since the last batch that had one
    mistakes: Tensor  # (E, C), in all of training
    lost: Tensor  # (E, C, RANKS), fading as the ledger's do
    mixed_steps: Tensor  # since any class was overdue

    def __init__(self, num_exits: int, num_classes: int) -> None:
        super().__init__()
        shapes = dict.fromkeys(("shown", "waited"), (num_classes,)) | {
            "mistakes": (num_exits, num_classes),
            "lost": (num_exits, num_classes, RANKS),
            "mixed_steps": (),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))

    def record(self, tally: Tensor, kept: Tensor) -> None:
        """Add a batch's `(3, E, C, RANKS)` lost answers, images and mistakes.

        Each exit's earlier lost answers are first multiplied by its entry in `kept`.
        """
        shown, mistakes = tally[1:].sum(dim=3)
        self.shown.add_(shown[0])
        self.waited.add_(shown[0].sum()).mul_(shown[0] == 0)
        self.mistakes.add_(mistakes)
        self.lost.mul_(kept[:, None, None]).add_(tally[0])
        self.mixed_steps.add_(1).mul_(~self.overdue().any())

    def note_every_class(self) -> None:
        """Say that the model has learnt them all, in training that was not counted here."""
        self.shown.data.clamp_(min=_TRACE)

    def shares(self) -> Tensor:
        return self.shown / self.shown.sum().clamp(min=1)

    def weights(self) -> Tensor:
        """`(C,)`: how many answers a lost one counts for, which tests small classes together.

        The ratio of sizes is squared, since a small class is also learnt by heart sooner.
        """
        shown = self.shown + _PRIOR_IMAGES
        return (shown.square().sum() / shown.sum() / shown).clamp(1, 1 / _RARE).square()

    def rare(self, even_if_never_shown: bool) -> Tensor:
        """`(E, C)`: the classes that an exit may know only by heart, or not at all."""
        shares = self.shares()
        is_rare = (shares < _RARE * shares.square().sum()) & ((shares > 0) | even_if_never_shown)
        return is_rare & (self.mistakes < _ENOUGH_MISTAKES)

    def overdue(self) -> Tensor:
        """`(C,)`: the classes that have been missing for longer than chance explains.

        The batches are then sorted by class, or training has moved on to some classes only.
        """
        return self.waited * self.shares() > _OVERDUE + math.log(len(self.shown))


def named_classes(is_listed: Tensor) -> str:
    numbers = is_listed.nonzero()[:, 0].tolist()
    listed = ", ".join(map(str, numbers[:_NAMED_CLASSES]))
    if len(numbers) > _NAMED_CLASSES:
        return f"{len(numbers):,} classes ({listed}, ...)"
    return f"class{'es' * (len(numbers) > 1)} {listed}"
