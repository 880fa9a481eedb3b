"""Copy a user's model, so that nothing we do reaches theirs."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from occamnets._common.probe import probing

Model = TypeVar("Model", bound=nn.Module)

_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def deep_copy(model: Model) -> Model:
    """Even of a model that holds a computed tensor, as a pruned one does.

    Its blocks lose any wrapper that only changes how they run, and so have their own keys again.
    """
    computed = {
        id(tensor): tensor.detach().clone()
        for module in model.modules()
        for tensor in vars(module).values()
        if isinstance(tensor, Tensor) and not tensor.is_leaf
    }
    duplicate = copy.deepcopy(model, computed)
    for parent in list(duplicate.modules()):
        for name, child in list(parent._modules.items()):
            if (inner := unwrapped(child)) is not child:
                parent._modules[name] = inner
    return duplicate


def plain_copy(model: Model) -> Model:
    """With each weight that is computed at every call, as a pruned one is, stored as it comes out.

    It has the keys and the layers of a model that was never pruned or parametrised.
    """
    with torch.inference_mode(False):
        duplicate = deep_copy(model)
    with probing(duplicate):
        for module in list(duplicate.modules()):
            for key, hook in reversed(list(module._forward_pre_hooks.items())):
                if isinstance(hook, _WEIGHT_HOOKS):
                    hook.remove(module)
                    del module._forward_pre_hooks[key]
            if parametrize.is_parametrized(module):
                _merge_parametrizations(module)
    return duplicate


def _merge_parametrizations(module: Any) -> None:
    """torch's own function edits the module's class, which a copy shares with its original."""
    weights = {name: getattr(module, name) for name in module.parametrizations}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, weight in weights.items():
        module.register_parameter(name, nn.Parameter(weight))


def is_plain(model: nn.Module) -> bool:
    """Whether `plain_copy` would change nothing."""
    return not any(
        unwrapped(module) is not module
        or parametrize.is_parametrized(module)
        or any(isinstance(hook, _WEIGHT_HOOKS) for hook in module._forward_pre_hooks.values())
        for module in model.modules()
    )


def unwrapped(module: Any) -> Any:
    """What is inside `torch.compile`, DataParallel or DistributedDataParallel, or else `module`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = module is not None and "_orig_mod" in module._modules
    return unwrapped(module._orig_mod) if compiled else module
