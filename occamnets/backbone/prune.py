"""Remove from a model what its stages do not use, so that every parameter gets a gradient."""

from __future__ import annotations

from collections.abc import Collection
from operator import attrgetter

from torch import nn


def prune(model: nn.Module, targets: Collection[str]) -> None:
    """Delete the modules and parameters that no target is, holds or lies within."""
    used = {id(attrgetter(target)(model)) for target in targets}
    holders = {id(model)} | {
        id(model.get_submodule(target[:dot]))
        for target in targets
        for dot, character in enumerate(target)
        if character == "."
    }
    whole = {
        id(inner) for module in model.modules() if id(module) in used for inner in module.modules()
    }
    needed, pruned = used | holders, holders - whole
    for module in [module for module in model.modules() if id(module) in pruned]:
        for name, member in [*module._modules.items(), *module._parameters.items()]:
            if member is not None and id(member) not in needed:
                delattr(module, name)
                if type(module).train is not nn.Module.train:  # its own may name the member
                    vars(module)[name] = nn.Module()
