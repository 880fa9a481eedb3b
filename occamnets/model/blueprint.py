"""Work out which stock model a backbone is, and build it again from that name."""

import inspect
import json
import math
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import timm
import torch
import torchvision
from timm.layers import BatchNormAct2d, DropPath, SyncBatchNormAct, get_act_layer
from torch import nn
from torch.overrides import TorchFunctionMode

from occamnets._common.probe import MULTI_LABEL
from occamnets.model import paper_backbones
from occamnets.model.head import MovedLayer

MAX_CLASSES = 1_000_000
_OWN: dict[str, Callable[..., nn.Module]] = {
    "narrow_resnet": paper_backbones.NarrowResNet,
    "narrow_efficientnet_b2": paper_backbones.narrow_efficientnet_b2,
    "narrow_mobilenet_v3": paper_backbones.narrow_mobilenet_v3,
}
# A blueprint comes from a file, so it may not pass arguments that read or download anything.
_ARGUMENTS = {
    "torchvision": {
        "aux_logits",
        "dropout",
        "image_size",
        "init_weights",
        "num_classes",
        "replace_stride_with_dilation",
        "stochastic_depth_prob",
        "transform_input",
    },
    "transformers": {"config", "num_classes"},
    "occamnets": {"blocks", "num_classes", "stem", "width"},
}
# timm's layers read nothing, so its models may have any argument but those of its two loaders.
_TIMM_LOADER_ARGUMENTS = {
    *inspect.signature(timm.create_model).parameters,
    *inspect.signature(timm.models.build_model_with_cfg).parameters,
    *("device", "dtype", "feature_cls", "features_only", "pruned"),
} - {"exportable", "no_jit", "scriptable"}

_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hard_swish")
_UNSYNCHRONIZED: dict[type, type] = {
    nn.SyncBatchNorm: nn.BatchNorm2d,
    SyncBatchNormAct: BatchNormAct2d,
}
_RUN_TIME_SWITCHES = {"training", "grad_checkpointing", "fused_attn"}

# For each argument, the values to try besides its default.
Guesses = dict[str, list[Any]]


@dataclass(frozen=True)
class Blueprint:
    """The library, name and arguments from which a backbone can be built again."""

    library: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def build(self) -> nn.Module:
        """Build the model with fresh weights, downloading nothing."""
        if self.library != "timm":
            _refuse(set(self.arguments) - _ARGUMENTS.get(self.library, set()))
        if (count := self.arguments.get("num_classes", 0)) > MAX_CLASSES:
            raise ValueError(f"num_classes is {count:,}, and the limit is {MAX_CLASSES:,}")
        if self.library == "timm" and is_timm_name(self.name):
            return create_timm_model(self.name, self.arguments)
        if self.library == "torchvision" and self.name in torchvision_names():
            return torchvision.models.get_model(self.name, **self.arguments)
        if self.library == "transformers" and self.name in _transformers_classifiers():
            return _transformers_model(self.name, **self.arguments)
        if self.library == "occamnets" and self.name in _OWN:
            model = _OWN[self.name](**self.arguments)
            vars(model)["_occamnets_recipe"] = self  # no registry knows it; pickles hold this name
            return model
        raise ValueError(f"the installed {self.library} has no model {self.name!r}")

    def for_classes(self, num_classes: int) -> "Blueprint":
        return replace(self, arguments=self.arguments | {"num_classes": num_classes})


def matching_blueprints(
    backbone: nn.Module, image_shape: tuple[int, ...], known: dict[str, Any]
) -> Iterator[Blueprint]:
    """Yield the blueprints that build all of `backbone` with the same settings and shapes."""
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


def is_timm_name(name: str) -> bool:
    """Whether timm has this model. Its own test also passes a path such as `resnet18.v2/best`."""
    return timm.is_model(name) and not set(name) & set(":/")


def create_timm_model(name: str, arguments: dict[str, Any], pretrained: bool = False) -> nn.Module:
    """Call `timm.create_model` with arguments from a file, which the model keeps for `save`."""
    _refuse(arguments.keys() & _TIMM_LOADER_ARGUMENTS)
    model = timm.create_model(name, pretrained=pretrained, **arguments)
    options = {key: value for key, value in arguments.items() if key != "num_classes"}
    vars(model)["_occamnets_arguments"] = json.loads(json.dumps(options))
    return model


def torchvision_names() -> list[str]:
    return list(torchvision.models.list_models(torchvision.models))


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("This model needs transformers: pip install transformers") from error
    return transformers


def architecture_settings(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Keep only a transformers config's architecture, since other settings can run remote code."""
    general = import_transformers().PretrainedConfig().to_dict()
    return {
        name: architecture_settings(value, defaults[name] or {})
        if isinstance(value, dict)
        else value
        for name, value in config.items()
        if name in defaults and name not in general and not name.startswith("_")
    }


def layer_type(module: nn.Module) -> type:
    """The type that a layer loads as, which for a SyncBatchNorm is the one it was made from."""
    return _UNSYNCHRONIZED.get(type(module), type(module))


def _refuse(arguments: set[str]) -> None:
    if arguments:
        raise ValueError(f"{sorted(arguments)} are not arguments that a file may pass")


def _transformers_classifiers() -> set[str]:
    """List its classifiers, except the wrapper for timm, whose settings can start a download."""
    names = import_transformers().models.auto.modeling_auto
    by_type = names.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    found = (each for kind, each in by_type.items() if kind != "timm_wrapper")
    return {name for each in found for name in ([each] if isinstance(each, str) else each)}


def _transformers_model(name: str, config: dict[str, Any], num_classes: int = 2) -> nn.Module:
    kind = getattr(import_transformers(), name)
    settings = architecture_settings(config, kind.config_class().to_dict())
    task = MULTI_LABEL if num_classes == 1 else None  # yes or no, and not a regression
    return kind(kind.config_class(**settings, problem_type=task, num_labels=num_classes))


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
        # Try the recorded arguments first. They may be wrong if the model was edited since.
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
    """Yield every combination of the guesses, those that change the fewest defaults first."""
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
    """Guess the drop-path argument: the rates rise evenly to it, or to one step short of it."""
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


def _same_settings(built: nn.Module | None, module: nn.Module) -> bool:
    """Compare two layers' settings, since a wrong drop rate does not show in eval outputs."""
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
