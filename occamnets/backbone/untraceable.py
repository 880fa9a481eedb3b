"""What a forward may do that a trace would lose without a word."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import fx, nn


def autocast_depth() -> int:
    """How many `torch.autocast` blocks are open, enabled or not. Torch has no plain getter."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def check_context(autocast_depth_outside: int) -> None:
    if autocast_depth() != autocast_depth_outside:
        raise ValueError("a trace would lose its torch.autocast block")
    if not torch._C._is_fwd_grad_enabled():  # torch switches it off in just these two
        raise ValueError("a trace would lose its custom autograd.Function or inference mode")


@contextmanager
def without_side_effects(model: nn.Module) -> Iterator[None]:
    """Forget what a traced forward stores on its modules; raise if that matters."""
    attributes = {module: dict(vars(module)) for module in model.modules()}
    random_state = _random_state()
    try:
        yield
    finally:
        for module, before in attributes.items():
            vars(module).clear()
            vars(module).update(before)
    if _random_state() != random_state:
        raise ValueError("its forward draws a random number that a trace would freeze")
    for name, buffer in model.named_buffers():
        if isinstance(buffer, fx.Proxy):
            raise ValueError(f"its forward assigns to the buffer {name!r}; update it in place")


def _random_state() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()))
