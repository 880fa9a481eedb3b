"""Batched inference in which each row runs only as deep as it needs."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy

import torch
from torch import Tensor

from occamnets.backbone.probe import placement
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.model.routing import as_thresholds
from occamnets.serve.engine import Engine
from occamnets.serve.router import Router
from occamnets.serve.runtimes.runner import Options
from occamnets.serve.runtimes.tuning import Tuned, tuned_copy
from occamnets.serve.stages import open_exits, routed_engine


class EarlyExit(Router):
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
            eager result when it is recorded: by `warm_up`, or else at its first use.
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
        tuned = tuned_copy(model, dtype)
        self._model, self._channels_last = tuned.model, tuned.channels_last
        self._start_afresh()
        self.eval()

    def _new_engine(self) -> Engine:
        tuned = Tuned(self._model, self._channels_last)
        return routed_engine(tuned, open_exits(self._thresholds), self._options)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._thresholds)

    def set_extra_state(self, state: Tensor) -> None:
        self._thresholds = tuple(as_thresholds(state, len(self._thresholds)).tolist())
        self._start_afresh()
