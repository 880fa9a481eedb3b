"""What `EarlyExit` and `Cascade` share: an engine behind the interface of a module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.batches import check_batches
from occamnets.inference.engine import Engine, by_thresholds
from occamnets.inference.prediction import Prediction
from occamnets.inference.stream import DEFAULT_WAIT, stream


class Router(nn.Module):
    """Answers each image at the first step whose confidence meets that step's threshold."""

    _thresholds: tuple[float, ...]
    _engine: Engine

    @property
    def thresholds(self) -> tuple[float, ...]:
        return self._thresholds

    def forward(self, images: Tensor) -> Prediction:
        return self._engine.route(images, by_thresholds(self._thresholds))

    def stream(
        self, batches: Iterable[Any], *, max_wait: int = DEFAULT_WAIT
    ) -> Iterator[Prediction]:
        """One `Prediction` for each batch, in order. Survivors wait to fill the deep stages.

        Args:
            batches: of images, or of `(images, ...)` as a DataLoader gives them.
            max_wait: a batch's result comes before more than this many later batches have been
                read. It counts batches, not seconds, so give 0 where the source can stall.
        """
        check_batches(batches)
        if not isinstance(max_wait, int) or max_wait < 0:
            raise ValueError(f"max_wait is a number of batches, 0 or more, not {max_wait!r}.")
        return stream(self._engine, by_thresholds(self._thresholds), batches, max_wait)

    def train(self, mode: bool = True) -> Router:
        """Stays in eval mode, even inside a module that trains."""
        return super().train(False)

    # Compiled code and graphs point at the weights, so a move, a load or a copy starts afresh.

    def _new_engine(self) -> Engine:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
        self._engine = self._new_engine()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._engine = self._new_engine()
