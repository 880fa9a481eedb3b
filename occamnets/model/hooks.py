"""Stop gradients at a module's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

_IN_EVAL_MODEL = "_occamnets_in_eval_model"


def stop_gradient(module: nn.Module) -> RemovableHandle:
    """Detach every input of `module`, so that its loss trains nothing before it.

    >>> import torch
    >>> probe, features = nn.Linear(4, 1), torch.ones(4, requires_grad=True)
    >>> handle = stop_gradient(probe)
    >>> probe(features).backward()
    >>> features.grad is None
    True

    `handle.remove()` lets gradients through again. So does an OccamNet that holds the module, while
    it is in eval mode: saliency maps and adversarial attacks need the true gradient.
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
        update_hooks(self._model, self._stops)

    def __reduce__(self) -> tuple[Any, ...]:
        return StopGradientHandle, (self._model, self._stops, self._name)


def update_hooks(model: nn.Module, stops: Mapping[str, bool]) -> None:
    """Hook each submodule that `stops` marks True, and tell every hook the model's mode."""
    for name, stopped in stops.items():
        if stopped and not _hook_keys(module := model.get_submodule(name)):
            stop_gradient(module)  # it is new, or has been replaced
    for module in filter(_hook_keys, model.modules()):
        vars(module)[_IN_EVAL_MODEL] = not model.training


def _hook_keys(module: nn.Module) -> list[int]:
    return [key for key, hook in module._forward_pre_hooks.items() if hook is _detach_inputs]


def _detach_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    # The module's own mode is not enough: a frozen part of a model in training is in eval mode.
    if not module.training and getattr(module, _IN_EVAL_MODEL, False):
        return None
    return tree_map_only(Tensor, lambda tensor: tensor.detach(), (args, kwargs))
