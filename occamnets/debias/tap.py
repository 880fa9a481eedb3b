"""Run a classifier again with its weights held still, so that a loss trains only what feeds it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call


class Tap:
    """A hook that keeps a module's latest training input until `rerun` takes it."""

    def __init__(self) -> None:
        self._latest: tuple[Any, Any, AbstractContextManager[Any]] | None = None

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            device = next(module.parameters()).device.type
            precision: AbstractContextManager[Any] = nullcontext()
            if torch.amp.is_autocast_available(device):  # as it is set now, to enter again later
                precision = torch.autocast(device, enabled=torch.is_autocast_enabled(device))
            self._latest = (args, kwargs, precision)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tap, ()  # a copy of the model must not take a batch's graph along

    def rerun(self, module: nn.Module) -> Any:
        """None if the module has not run with gradients since the last time."""
        if self._latest is None:
            return None
        args, kwargs, precision = self._latest
        state: dict[str, Tensor] = {name: p.detach() for name, p in module.named_parameters()}
        state |= {name: buffer.clone() for name, buffer in module.named_buffers()}
        with precision:
            output = functional_call(module, state, args, kwargs)
        self._latest = None
        return output
