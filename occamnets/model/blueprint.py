"""How to build a backbone again from its name."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import timm
import torchvision
from torch import nn

from occamnets.model import paper_backbones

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


@dataclass(frozen=True)
class Blueprint:
    library: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def build(self) -> nn.Module:
        """With fresh weights, and nothing downloaded."""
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

    def for_classes(self, num_classes: int) -> Blueprint:
        return replace(self, arguments=self.arguments | {"num_classes": num_classes})


def is_timm_name(name: str) -> bool:
    """Whether timm's registry has it. timm would take `resnet18.v2/best` for a name and a tag."""
    return timm.is_model(name) and not set(name) & set(":/")


def create_timm_model(name: str, arguments: dict[str, Any], pretrained: bool = False) -> nn.Module:
    """`timm.create_model`, with arguments from a file. The model keeps them, to be saved."""
    _refuse(arguments.keys() & _TIMM_LOADER_ARGUMENTS)
    model = timm.create_model(name, pretrained=pretrained, **arguments)
    options = {key: value for key, value in arguments.items() if key != "num_classes"}
    vars(model)["_occamnets_arguments"] = json.loads(json.dumps(options))
    return model


def _refuse(arguments: set[str]) -> None:
    if arguments:
        raise ValueError(f"{sorted(arguments)} are not arguments that a file may pass")


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("This model needs transformers: pip install transformers") from error
    return transformers


def _transformers_classifiers() -> set[str]:
    """Without the wrapper for timm, whose settings can name a model to download."""
    names = import_transformers().models.auto.modeling_auto
    by_type = names.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    found = (each for kind, each in by_type.items() if kind != "timm_wrapper")
    return {name for each in found for name in ([each] if isinstance(each, str) else each)}


def _transformers_model(name: str, config: dict[str, Any], num_classes: int = 2) -> nn.Module:
    kind = getattr(import_transformers(), name)
    settings = architecture_settings(config, kind.config_class().to_dict())
    return kind(kind.config_class(**settings, num_labels=num_classes))


def architecture_settings(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Of a transformers config, the family's own settings. Some others fetch and run code."""
    general = import_transformers().PretrainedConfig().to_dict()
    return {
        name: architecture_settings(value, defaults[name] or {})
        if isinstance(value, dict)
        else value
        for name, value in config.items()
        if name in defaults and name not in general and not name.startswith("_")
    }


def torchvision_names() -> list[str]:
    return list(torchvision.models.list_models(torchvision.models))
