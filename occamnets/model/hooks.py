"""Stop gradients at a module's inputs."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle


def stop_gradient(module: nn.Module) -> RemovableHandle:
    """Detach every input of `module`, so that its loss trains nothing before it.

    >>> import torch
    >>> probe, features = nn.Linear(4, 1), torch.ones(4, requires_grad=True)
    >>> handle = stop_gradient(probe)
    >>> probe(features).backward()
    >>> features.grad is None
    True

    `handle.remove()` lets gradients through again.
    """
    return module.register_forward_pre_hook(_detach_inputs, with_kwargs=True)


def is_active(handle: RemovableHandle) -> bool:
    return handle.id in (handle.hooks_dict_ref() or ())


def _detach_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach(), (args, kwargs))
