"""The contract that every method keeps."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from occamnets._common.labels import Labels
from occamnets.debias.groups import read_groups
from occamnets.loss.occam_loss import OccamLoss
from occamnets.model.output import OccamOutput

_WATCHED_STEPS = 20


class Method(nn.Module):
    """A loss that takes a plain model's logits or an OccamNet's output, and each sample's group.

    On an OccamNet it stands in for the cross-entropy at every exit. Logits that need no gradient
    get plain cross-entropy, with or without groups, so a validation loop needs no change. State
    is in `state_dict()`, the same on all ranks, and moves only while the method is in training
    mode and gradients are on.
    """

    needs_groups = True
    known_groups: Tensor | None
    _steps_watched = 0
    _has_compared: Tensor | bool = False

    def __init__(self, loss: OccamLoss | None, known_groups: Tensor | None = None) -> None:
        super().__init__()
        if loss is not None and not isinstance(loss, OccamLoss):
            raise TypeError(
                f"loss must be an OccamLoss, not {type(loss).__name__}. That takes the options of "
                "nn.CrossEntropyLoss, and serves plain models too."
            )
        self.loss = OccamLoss() if loss is None else loss
        self.register_buffer("known_groups", known_groups, persistent=False)

    def forward(
        self,
        output: OccamOutput | Tensor,
        target: Tensor,
        groups: Tensor | Sequence[int] | None = None,
        *,
        index: Tensor | Sequence[int] | None = None,
        sample_weight: Tensor | None = None,
    ) -> Tensor:
        """The mean loss of a batch. `groups` is `(B,)`; the rest is as for `OccamLoss`."""
        terms = self.terms(output, target, groups, index=index, sample_weight=sample_weight)
        return terms["output"] + terms["cam"] + terms["gate"] + terms["penalty"]

    def terms(
        self,
        output: OccamOutput | Tensor,
        target: Tensor,
        groups: Tensor | Sequence[int] | None = None,
        *,
        index: Tensor | Sequence[int] | None = None,
        sample_weight: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """`OccamLoss`'s terms and the method's `penalty`, which sum to the loss."""
        if isinstance(output, Tensor) and not output.requires_grad:
            terms = self.loss.terms(output, target, sample_weight=sample_weight)
            return terms | {"penalty": torch.zeros_like(terms["output"])}
        if groups is None and self.needs_groups:
            raise ValueError(
                f"{type(self).__name__} needs each sample's group: criterion(output, target, "
                "groups). If the data has none, occamnets.debias.jtt_groups infers two."
            )
        self.to(target.device)
        groups = torch.zeros(len(target), dtype=torch.long) if groups is None else groups
        groups = read_groups(groups, target, self.known_groups)
        adjust = partial(self._adjust, groups=groups)
        terms = self.loss.adjusted_terms(output, target, index, sample_weight, adjust)
        return terms | {"penalty": self._penalty(output, target, groups).to(terms["output"])}

    def _adjust(self, losses: Tensor, logits: Tensor, labels: Labels, groups: Tensor) -> Tensor:
        """From `(B, E)` cross-entropies and `(B, E, C)` logits, the losses to use instead."""
        return losses

    def _penalty(self, output: OccamOutput | Tensor, target: Tensor, groups: Tensor) -> Tensor:
        """A term of the batch as a whole."""
        return torch.zeros((), device=target.device)

    def _watch(self, compared: Tensor, lacking: str) -> None:
        """Warns if none of the first batches had groups to compare. That reads the device once."""
        if torch.compiler.is_compiling() or not self._learning:
            return
        if self._steps_watched < _WATCHED_STEPS:
            self._steps_watched += 1
            self._has_compared = compared | self._has_compared
            if self._steps_watched == _WATCHED_STEPS and not self._has_compared:
                warnings.warn(
                    f"None of the first {_WATCHED_STEPS} batches held {lacking}, so "
                    f"{type(self).__name__} has been plain training. Shuffle the loader, use "
                    "larger batches, or draw the rare groups more often.",
                    stacklevel=2,
                )

    @property
    def _learning(self) -> bool:
        return self.training and torch.is_grad_enabled()


def check_not_negative(**values: float) -> None:
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more, not {value}.")
