"""Find what has been done to a wrapped model in vain, and give the remedy."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NoReturn

from timm.models import group_parameters
from torch import nn

from occamnets._common.probe import placement
from occamnets.backbone.cut import EDIT_FIRST, NEW_CLASSIFIERS, drop
from occamnets.backbone.stage import Cut
from occamnets.model.head import KeptHead, MovedLayer, check_class_count, resize_classifier

if TYPE_CHECKING:
    from occamnets.model.net import OccamNet


FOR_FEATURES = "For features, register a forward hook on a layer of model.backbone."
NO_TRACE = (
    "TorchScript's compiler and torch.fx cannot read an OccamNet, and torch.jit.trace needs it in "
    "eval mode. Use torch.export.export or torch.jit.trace on model.eval(), or "
    f"occamnets.export_onnx, which also skips the work after an exit. {FOR_FEATURES}"
)

_PARAMETERS_PER_GROUP = 12  # as timm groups a model that has no matcher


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


class TimmInterface:
    """Answers for the backbone and the exits, under the names that their parameters now have."""

    backbone: Any
    cut: Cut
    exits: Any
    shut_exits: Callable[[], None]
    grad_checkpointing = False

    @property
    def num_classes(self) -> int:
        layers = self.exits[0].classifier.modules()  # quantised ones too
        return [layer.out_features for layer in layers if hasattr(layer, "out_features")][-1]

    @num_classes.setter
    def num_classes(self, count: int) -> None:
        if count != self.num_classes:
            warnings.warn(
                f"num_classes follows the classifiers, which have {self.num_classes} classes. To "
                f"change them, call model.reset_classifier({count}).",
                stacklevel=4,
            )

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Give every exit a fresh classifier for this many classes, and shut the early ones.

        Build the optimiser afterwards.
        """
        if num_classes == 0 or global_pool is not None:
            raise ValueError(
                "An OccamNet needs at least two classes, and its pooling is fixed. Call "
                f"reset_classifier(num_classes) with no global_pool. {FOR_FEATURES}"
            )
        check_class_count(num_classes)
        remove_strays(self)  # type: ignore[arg-type]
        for head in self.exits:
            if hasattr(head, "classifier"):
                width = (
                    head.classifier.in_features if isinstance(head, KeptHead) else head.widths[1]
                )
                head.classifier = nn.Linear(width, num_classes).to(*placement(head))
            else:
                resize_classifier(self.backbone, num_classes)
        self.shut_exits()

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        return dict(self.backbone.pretrained_cfg)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each stage in the backward pass, to save memory. Works on any backbone."""
        self.grad_checkpointing = enable

    def no_weight_decay(self) -> set[str]:
        return {f"backbone.{name}" for name in getattr(self.backbone, "no_weight_decay", set)()}

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Each parameter's depth, for layer-wise rate decay. The exits are new, and come last."""
        if hasattr(self.backbone, "group_matcher"):
            depths = group_parameters(
                self.backbone, self.backbone.group_matcher(coarse), reverse=True
            )
        else:
            names = dict(self.backbone.named_parameters())
            depths = {name: i // _PARAMETERS_PER_GROUP for i, name in enumerate(names)}
        depths = {f"backbone.{name}": depth for name, depth in depths.items()}
        return lambda name: depths.get(name, len(depths))
