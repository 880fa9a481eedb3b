"""Batched inference in which each row runs only as deep as it needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from occamnets.backbone.probe import placement
from occamnets.inference.engine import Options, routed_engine
from occamnets.inference.inputs import check_batches
from occamnets.inference.prediction import Prediction
from occamnets.inference.rules import by_thresholds, open_exits
from occamnets.inference.stream import stream
from occamnets.inference.tuning import Tuned, tuned_copy
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.model.routing import as_thresholds

DEFAULT_WAIT = 8


class EarlyExit(nn.Module):
    """A tuned inference copy of an OccamNet, in which later stages see only the surviving rows.

    >>> import occamnets, timm
    >>> model = occamnets.wrap(timm.create_model("resnet10t", num_classes=6))
    >>> router = EarlyExit(model, thresholds=0.0)  # every row leaves at its first chance
    >>> router(torch.randn(3, 3, 64, 64)).exit
    tensor([1, 1, 1])

    It answers as `model.eval()(images)` does, with the weights and thresholds that the model has
    now. Images are moved to its device and dtype. Threads may share it, and each result is the
    caller's own.

    Args:
        model: left as it is.
        thresholds: one for each exit, or one for all, in place of `model.thresholds`.
        compile: compile every stage at the first call, once for all row counts.
        dtype: to run in, such as `torch.bfloat16`. By default, the model's.
        cuda_graphs: replay a CUDA graph for each stage and bucket. Each is checked against the
            eager result when it is recorded.
        buckets: the row counts that survivors are padded to. By default a ladder up to 512 on
            CUDA, and no padding elsewhere.
    """

    def __init__(
        self,
        model: OccamNet,
        *,
        thresholds: Sequence[float] | Tensor | float | None = None,
        compile: bool = False,
        dtype: torch.dtype | None = None,
        cuda_graphs: bool = False,
        buckets: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        check_occamnet(model, "EarlyExit")
        given = model.thresholds if thresholds is None else thresholds
        self._thresholds = tuple(as_thresholds(given, len(model.exits)).tolist())
        options = Options(compile, cuda_graphs, copy(buckets))
        self._options = options.check(placement(model)[0])
        self._model, self._channels_last = tuned_copy(model, dtype)
        self._start_engine()
        self.eval()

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

    def train(self, mode: bool = True) -> EarlyExit:
        """Stays in eval mode, even inside a module that trains."""
        return super().train(False)

    # Compiled code and graphs point at the weights, so a move, a load or a copy starts afresh.

    def _start_engine(self) -> None:
        tuned = Tuned(self._model, self._channels_last)
        self._engine = routed_engine(tuned, open_exits(self._thresholds), self._options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
        self._start_engine()
        return self

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._thresholds)

    def set_extra_state(self, state: Tensor) -> None:
        self._thresholds = tuple(as_thresholds(state, len(self._thresholds)).tolist())
        self._start_engine()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_engine()
