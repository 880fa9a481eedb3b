"""Batched inference in which each row runs only as deep as it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from occamnets.backbone.probe import placement
from occamnets.inference.segment import Batch, plan_segments
from occamnets.inference.tuning import tuned_copy
from occamnets.model.head import ExitHead
from occamnets.model.net import OccamNet, check_images, check_occamnet
from occamnets.model.routing import as_thresholds, gate_probability, goes_on

# Given an exit and its gate's probabilities, the positions of the rows that go on.
Rule = Callable[[int, Tensor], Tensor]


class Prediction(NamedTuple):
    """One answer for each image, in input order."""

    logits: Tensor
    """`(B, C)`."""
    exit: Tensor
    """`(B,)`, the exit that each row took: from 1 to E - 1."""
    gate_probability: Tensor
    """`(B,)` float32, from that exit's gate."""


class EarlyExit(nn.Module):
    """A tuned inference copy of an OccamNet, in which later stages see only the surviving rows.

    >>> import occamnets, timm
    >>> model = occamnets.wrap(timm.create_model("resnet10t", num_classes=6))
    >>> router = EarlyExit(model, thresholds=0.0)  # every row leaves at its first chance
    >>> router(torch.randn(3, 3, 64, 64)).exit
    tensor([1, 1, 1])

    It answers as `model.eval()(images)` does, with the weights and thresholds that the model has
    now. Images are moved to its device and dtype. Calls keep no state, so threads may share it.

    Args:
        model: left as it is.
        thresholds: one for each exit, or one for all, in place of `model.thresholds`.
    """

    def __init__(
        self, model: OccamNet, *, thresholds: Sequence[float] | Tensor | float | None = None
    ) -> None:
        super().__init__()
        check_occamnet(model, "EarlyExit")
        last = len(model.exits) - 1
        chosen = as_thresholds(model.thresholds if thresholds is None else thresholds, last + 1)
        self._thresholds = tuple(chosen.tolist())
        self._model, channels_last = tuned_copy(model)
        reachable = [j for j in range(1, last) if self._thresholds[j] <= 1]
        self._segments = plan_segments(self._model, [*reachable, last], channels_last)
        self.eval()

    @property
    def thresholds(self) -> tuple[float, ...]:
        return self._thresholds

    def train(self, mode: bool = True) -> EarlyExit:
        """Stays in eval mode, even inside a module that trains."""
        return super().train(False)

    def forward(self, images: Tensor) -> Prediction:
        return self._route(images, self._by_threshold)

    def _by_threshold(self, exit: int, probability: Tensor) -> Tensor:
        return goes_on(probability, self._thresholds[exit]).nonzero()[:, 0]

    def _head(self, exit: int) -> ExitHead:
        return cast(ExitHead, self._model.exits[exit])

    def _route(self, images: Tensor, rule: Rule) -> Prediction:
        check_images(images)
        device, dtype = placement(self._model)
        # Made outside inference mode, so that the caller may change them in place.
        result = Prediction(
            torch.empty(len(images), self._model.num_classes, device=device, dtype=dtype),
            torch.empty(len(images), device=device, dtype=torch.long),
            torch.empty(len(images), device=device, dtype=torch.float32),
        )
        with torch.inference_mode():
            batch = Batch.of(images.to(device, dtype))
            rows = torch.arange(len(images), device=device)
            for segment in self._segments:
                if batch.rows == 0:
                    break
                (logits, gate_logit), batch = segment.run(
                    self._model.backbone, batch, self._head(segment.exit).predict
                )
                # Every row writes its answer, and those that go on overwrite it.
                probability = gate_probability(gate_logit)
                result.logits[rows] = logits.to(dtype)
                result.exit.index_fill_(0, rows, segment.exit)
                result.gate_probability[rows] = probability
                if segment is not self._segments[-1]:
                    survivors = rule(segment.exit, probability)
                    if len(survivors) < batch.rows:
                        batch, rows = batch.take(survivors), rows[survivors]
        return result
