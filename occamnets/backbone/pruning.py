"""Take from a model the layers that its stages do not use, and put them back."""

from __future__ import annotations

import copy
from collections.abc import Collection
from operator import attrgetter
from typing import Any, NoReturn

from torch import nn

from occamnets.backbone.probe import placement

NEW_CLASSIFIERS = (
    "For other classes, call model.reset_classifier(num_classes) on the OccamNet, which gives "
    "every exit a new classifier. Make any other such edit before occamnets.wrap."
)
EDIT_FIRST = (
    "Make that edit before occamnets.wrap. load_state_dict then carries over what you have trained."
)


class Dropped(nn.Module):
    """Tells whoever looks for a deleted layer why it is gone.

    It is no submodule, but it is a module, since a model's own `train` may call the layer's.
    """

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise AttributeError(
            "occamnets.wrap took this layer out of model.backbone, since the exits take the place "
            f"of the classifier. Call the OccamNet, and not its backbone. {NEW_CLASSIFIERS}"
        )

    forward = __getattr__ = __getitem__ = __setitem__ = add_module = _refuse

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._refuse()
        super().__setattr__(name, value)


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
                drop(module, name)
    blanks = {
        id(each): nn.Parameter(each.new_zeros(()).expand_as(each), each.requires_grad)
        for each in removed.parameters()
        if not nn.parameter.is_lazy(each)
    }
    return copy.deepcopy(removed, blanks)


def drop(module: nn.Module, name: str) -> None:
    delattr(module, name)
    if name.isidentifier():  # a number would keep a list from growing
        vars(module)[name] = Dropped()


def restore(model: nn.Module, removed: nn.Module) -> None:
    """The model can then be called again, though the layers that come back hold zeros."""
    removed = copy.deepcopy(removed).to(*placement(model)).train(model.training)
    for parameter in removed.parameters():
        parameter.data = parameter.data.contiguous()
    for path, member in [*removed._modules.items(), *removed._parameters.items()]:
        owner, _, name = path.rpartition("/")
        setattr(model.get_submodule(owner.replace("/", ".")), name, member)
