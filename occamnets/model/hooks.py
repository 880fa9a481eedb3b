"""Stop gradients at a module's inputs."""

from __future__ import annotations

from collections.abc import Mapping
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


class StopGradientHandle(RemovableHandle):
    """Of a hook that `wrap` set. It names a place, so it outlives the module that is there now."""

    def __init__(self, model: nn.Module, stops: dict[str, bool], name: str) -> None:
        self._model, self._stops, self._name = model, stops, name

    def remove(self) -> None:
        self._stops[self._name] = False
        # Also further in: an adapter library puts a module and its hooked copy in a wrapper.
        for module in self._model.get_submodule(self._name).modules():
            for key in _hook_keys(module):
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
        set_missing_hooks(self._model, self._stops)

    def __reduce__(self) -> tuple[Any, ...]:
        return StopGradientHandle, (self._model, self._stops, self._name)


def set_missing_hooks(model: nn.Module, stops: Mapping[str, bool]) -> None:
    """On each submodule whose name is marked True, such as a gate that has been replaced."""
    for name, stopped in stops.items():
        if stopped and not _hook_keys(module := model.get_submodule(name)):
            stop_gradient(module)


def _hook_keys(module: nn.Module) -> list[int]:
    return [key for key, hook in module._forward_pre_hooks.items() if hook is _detach_inputs]


def _detach_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach(), (args, kwargs))
