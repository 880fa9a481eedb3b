"""Find what has been done to a wrapped model in vain, and give the remedy."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

from occamnets.backbone.pruning import EDIT_FIRST, NEW_CLASSIFIERS, drop
from occamnets.model.kept_head import MovedLayer

if TYPE_CHECKING:
    from occamnets.model.net import OccamNet

FOR_FEATURES = "For features, register a forward hook on a layer of model.backbone."
NO_TRACE = (
    "TorchScript's compiler and torch.fx cannot read an OccamNet, and torch.jit.trace needs it in "
    "eval mode. Use torch.export.export or torch.jit.trace on model.eval(), or "
    f"occamnets.export_onnx, which also skips the work after an exit. {FOR_FEATURES}"
)


class Exits(nn.ModuleList):
    """The heads of an OccamNet. Only `nn.Sequential(*model.children())` would call this."""

    def forward(self, *_: Any) -> NoReturn:
        raise TypeError(f"An OccamNet's children do not run one after another. {FOR_FEATURES}")


def check_exits(model: OccamNet) -> None:
    if len(model.exits) != len(model.exit_names):
        raise ValueError(
            f"model.exits must hold one head for each of {model.exit_names}. Choose the exits "
            "with occamnets.wrap(exits=...), or shut one with model.thresholds[j] = 2."
        )


def check_layers(model: OccamNet) -> None:
    """Raise unless the stages, which `wrap` fixed, would call the backbone's layers as they are."""
    backbone, cut, moved = model.backbone, model.cut, _moved(model)
    for path in (*cut.called, *moved):
        if _find(backbone, path) is None:
            raise ValueError(
                f"model.backbone.{path}, which the stages call, is gone or inside a wrapper. "
                f"{EDIT_FIRST}"
            )
    for path in (*cut.lost, *moved):
        if isinstance(layer := _find(backbone, path), nn.Module) and list(layer.parameters()):
            raise ValueError(
                f"model.backbone.{path} is never called as the classifier, since the exits have "
                f"taken its place. {NEW_CLASSIFIERS}"
            )
    for path, length in cut.lengths:
        layers = _find(backbone, path)
        if isinstance(layers, nn.Sequential | nn.ModuleList) and len(layers) != length:
            raise ValueError(
                f"{f'model.backbone.{path}'.rstrip('.')} has {len(layers)} layers, and the "
                f"stages call the {length} that wrap saw. {EDIT_FIRST}"
            )


def adapters_are_disabled(model: OccamNet) -> bool:
    """Whether PEFT has, for now, put back the exits as they were before it trained them."""
    layers = [layer for head in model.exits for layer in (head, *head.children())]
    return any(getattr(layer, "disable_adapters", False) for layer in layers)


def remove_strays(model: OccamNet) -> None:
    """Take out again whatever has been put where `wrap` took a layer out."""
    for path in model.cut.lost:
        parent, _, name = path.rpartition(".")
        if name in getattr(owner := _find(model.backbone, parent), "_modules", ()):
            drop(owner, name)
    for path in _moved(model):
        if _find(model.backbone, path) is not None:
            model.backbone.set_submodule(path, MovedLayer().train(model.backbone.training))


def check_keys(backbone: nn.Module, keys: Collection[str], prefix: str) -> None:
    """Of a state dict. With `strict=False`, none of a plain model's would load, in silence."""
    is_wrapped = any(key.startswith(f"{prefix}backbone.") for key in keys)
    if not is_wrapped and any(prefix + name in keys for name, _ in backbone.named_parameters()):
        raise RuntimeError(
            "This state dict is of the model as it was before occamnets.wrap, so its keys do not "
            "fit. Load it into the plain model, and then wrap that."
        )


def _moved(model: OccamNet) -> list[str]:
    return [path] if (path := getattr(model.exits[-1], "moved_from", None)) else []


def _find(module: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        module = getattr(module, name, None)
    return module
