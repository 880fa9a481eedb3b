"""What the committee made of each training sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from occamnets.debias.committee.losses import sample_weights


@dataclass(frozen=True)
class Consensus:
    """Tensors are `(N,)`, on the CPU, in the order of the samples.

    >>> consensus = Consensus(torch.tensor([4, 4, 4, 0]), members=4, alpha=0.5)
    >>> consensus.weights, consensus.groups
    (tensor([0.6667, 0.6667, 0.6667, 2.0000]), tensor([0, 0, 0, 1]))
    """

    right: Tensor
    """How many members gave the sample's label."""
    members: int
    alpha: float

    @property
    def weights(self) -> Tensor:
        """1 / (the share of members that are right + alpha), scaled to a mean of 1."""
        weights = sample_weights(self.right, self.members, self.alpha)
        return weights / weights.mean()

    @property
    def groups(self) -> Tensor:
        """1 where most members are wrong, else 0: for `PGI` or `GroupDRO`."""
        return (2 * self.right < self.members).long()

    def histogram(self, among: Tensor | Sequence[bool] | None = None) -> Tensor:
        """The number of samples, or of those marked, that 0, 1, ... `members` got right."""
        right = self.right if among is None else self.right[self._marks(among)]
        return right.bincount(minlength=self.members + 1)

    def enrichment(self, conflicting: Tensor | Sequence[bool]) -> float:
        """The bias-conflicting samples' share of the weight, over their share of the samples."""
        if not (marks := self._marks(conflicting)).any():
            raise ValueError("Enrichment needs at least one sample marked as conflicting.")
        return float(self.weights[marks].mean())

    def _marks(self, marks: Tensor | Sequence[bool]) -> Tensor:
        marks = torch.as_tensor(marks, device="cpu")
        if marks.shape != self.right.shape or (marks.bool() != marks).any():
            raise ValueError(f"Give True or False for each of the {len(self.right):,} samples.")
        return marks.bool()
