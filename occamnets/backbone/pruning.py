"""Take from a model the layers that its stages do not use, and put them back."""

from __future__ import annotations

import copy
from collections.abc import Collection
from operator import attrgetter

from torch import nn

from occamnets.backbone.probe import placement


def prune(model: nn.Module, targets: Collection[str]) -> nn.Module:
    """Delete the modules and parameters that no target is, holds or lies within.

    Every parameter that is left then gets a gradient. Returns what was deleted, for `restore`,
    with weights that are 0 and take no memory.
    """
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
    needed, pruned, removed = used | holders, holders - whole, nn.Module()
    for path, module in [each for each in model.named_modules() if id(each[1]) in pruned]:
        for name, member in [*module._modules.items(), *module._parameters.items()]:
            if member is not None and id(member) not in needed:
                setattr(removed, f"{path.replace('.', '/')}/{name}", member)
                delattr(module, name)
                if type(module).train is not nn.Module.train:  # its own may name the member
                    vars(module)[name] = nn.Module()
    blanks = {
        id(each): nn.Parameter(each.new_zeros(()).expand_as(each), each.requires_grad)
        for each in removed.parameters()
        if not nn.parameter.is_lazy(each)
    }
    return copy.deepcopy(removed, blanks)


def restore(model: nn.Module, removed: nn.Module) -> None:
    """The model can then be called again, though the layers that come back hold zeros."""
    removed = copy.deepcopy(removed).to(*placement(model)).train(model.training)
    for parameter in removed.parameters():
        parameter.data = parameter.data.contiguous()
    for path, member in [*removed._modules.items(), *removed._parameters.items()]:
        owner, _, name = path.rpartition("/")
        setattr(model.get_submodule(owner.replace("/", ".")), name, member)
