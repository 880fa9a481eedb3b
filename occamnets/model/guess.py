"""Work out which stock model a backbone is. No library records how a model was built."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch
import torchvision
from timm.layers import BatchNormAct2d, DropPath, SyncBatchNormAct, get_act_layer
from torch import nn
from torch.overrides import TorchFunctionMode

from occamnets.model.blueprint import Blueprint, architecture_settings, torchvision_names
from occamnets.model.kept_head import MovedLayer

_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hard_swish")
_UNSYNCHRONIZED: dict[type, type] = {
    nn.SyncBatchNorm: nn.BatchNorm2d,
    SyncBatchNormAct: BatchNormAct2d,
}
_RUN_TIME_SWITCHES = {"training", "grad_checkpointing", "fused_attn"}

# For each argument, the values to try besides its default.
Guesses = dict[str, list[Any]]


def matching_blueprints(
    backbone: nn.Module, image_shape: tuple[int, ...], known: dict[str, Any]
) -> Iterator[Blueprint]:
    """Blueprints that build every module of `backbone` with the same settings and shapes."""
    for guess in _candidates(backbone, image_shape):
        blueprint = replace(guess, arguments=guess.arguments | known)
        try:
            with _WeightlessLayers(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                candidate = blueprint.build()
        except Exception:  # a wrong guess can fail in any way
            continue
        if _contains(candidate, backbone):
            yield blueprint


def _candidates(backbone: nn.Module, image_shape: tuple[int, ...]) -> Iterator[Blueprint]:
    kind = type(backbone)
    if own := getattr(backbone, "_occamnets_recipe", None):
        yield own
    elif re.match(r"transformers\..*ForImageClassification", f"{kind.__module__}.{kind.__name__}"):
        settings: Any = backbone.config
        own = architecture_settings(settings.to_dict(), type(settings)().to_dict())
        arguments = {"config": own, "num_classes": settings.num_labels}
        yield Blueprint("transformers", kind.__name__, arguments)
    elif config := getattr(backbone, "pretrained_cfg", None):
        name = ".".join(filter(None, [config.get("architecture"), config.get("tag")]))
        # Those that we built it with come first, and may no longer hold if it was edited since.
        recorded = getattr(backbone, "_occamnets_arguments", None)
        guessed = list(_combinations(_timm_guesses(backbone, image_shape)))
        for arguments in [recorded | each for each in guessed if recorded] + guessed:
            if image_shape[0] != config.get("input_size", (3,))[0]:
                arguments["in_chans"] = image_shape[0]
            yield Blueprint("timm", name, arguments)
    else:
        for name in torchvision_names():
            if torchvision.models.get_model_builder(name).__module__ == kind.__module__:
                for arguments in _combinations(_torchvision_guesses(backbone)):
                    if hasattr(backbone, "transform_input"):  # GoogLeNet and Inception
                        arguments.update(transform_input=backbone.transform_input)
                        arguments.update(init_weights=False)
                    yield Blueprint("torchvision", name, arguments)


def _combinations(guesses: Guesses) -> Iterator[dict[str, Any]]:
    """Those that change the fewest defaults first."""
    choices = product(*([None, *values] for values in guesses.values()))
    for choice in sorted(choices, key=lambda choice: -choice.count(None)):
        yield {name: v for name, v in zip(guesses, choice, strict=True) if v is not None}


def _timm_guesses(backbone: nn.Module, image_shape: tuple[int, ...]) -> Guesses:
    modules = list(backbone.modules())
    types = {type(module) for module in modules}
    guesses: Guesses = {"act_layer": [a for a in _ACTIVATIONS if get_act_layer(a) in types]}
    guesses["drop_path_rate"] = _top_rates(
        [m.drop_prob for m in modules if isinstance(m, DropPath)]
    )
    if any(isinstance(module, nn.Conv2d) and max(module.dilation) > 1 for module in modules):
        guesses["output_stride"] = [16, 8]
    if image_shape[1:] != tuple(getattr(backbone, "pretrained_cfg", {}).get("input_size", ()))[1:]:
        guesses["img_size"] = [image_shape[1], list(image_shape[1:])]
    guesses["drop_rate"] = _classifier_dropout(modules)
    for name in ("drop_rate", "dynamic_img_size"):
        if value := getattr(backbone, name, None):
            guesses[name] = [value]
    return guesses


def _torchvision_guesses(backbone: nn.Module) -> Guesses:
    modules = list(backbone.modules())
    rates = [module.p for module in modules if isinstance(module, torchvision.ops.StochasticDepth)]
    guesses: Guesses = {"stochastic_depth_prob": _top_rates(rates)}
    guesses["dropout"] = _classifier_dropout(modules)
    if any(isinstance(module, nn.Conv2d) and max(module.dilation) > 1 for module in modules):
        guesses["replace_stride_with_dilation"] = [[False, False, True], [False, True, True]]
    if size := getattr(backbone, "image_size", None):
        guesses["image_size"] = [size]
    if hasattr(backbone, "aux_logits"):
        guesses["aux_logits"] = [False]
    return guesses


def _classifier_dropout(modules: list[nn.Module]) -> list[float]:
    return [module.p for module in modules if isinstance(module, nn.Dropout)][-1:]


def _top_rates(rates: list[float]) -> list[float]:
    """Rates rise evenly with depth, up to the argument or to one step short of it."""
    if not rates:
        return []
    *_, below, top = sorted([0.0, *rates])
    return [round(top, 6), round(2 * top - below, 6)]


def _contains(whole: nn.Module, pruned: nn.Module) -> bool:
    modules = dict(whole.named_modules())
    shapes = {key: value.shape for key, value in whole.state_dict().items()}
    return (
        type(whole) is type(pruned)
        and all(shapes.get(key) == value.shape for key, value in pruned.state_dict().items())
        and all(_same_settings(modules.get(name), m) for name, m in pruned.named_modules() if name)
    )


def layer_type(module: nn.Module) -> type:
    """A layer converted for distributed training loads as the one that it was made from."""
    return _UNSYNCHRONIZED.get(type(module), type(module))


def _same_settings(built: nn.Module | None, module: nn.Module) -> bool:
    """Outputs cannot tell: a wrong drop rate changes nothing in eval mode."""
    if isinstance(module, MovedLayer):
        return isinstance(built, nn.Linear)
    if built is None or type(built) is not layer_type(module) or "forward" in vars(module):
        return False
    numbers = [
        (value, vars(module).get(name))
        for name, value in vars(built).items()
        if isinstance(value, int | float) and name not in _RUN_TIME_SWITCHES
    ]
    return built.extra_repr() == module.extra_repr() and all(
        isinstance(theirs, int | float) and math.isclose(ours, theirs, rel_tol=1e-5)
        for ours, theirs in numbers
    )


class _WeightlessLayers(TorchFunctionMode):
    """Puts layers' weights on the meta device, but not the sums that size them, as in RegNet."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"device": "meta"} if func is torch.empty else kwargs))
