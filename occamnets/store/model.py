"""Write a model as JSON and safetensors, and read it again."""

import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from occamnets._common.copying import inference_copy, is_plain, plain_copy, unwrapped
from occamnets._common.files import reporting_damage
from occamnets._common.probe import Shape, agree, logits_of, model_name, placement, probing
from occamnets.data.preprocessing import Preprocessing
from occamnets.debias import without_classifier
from occamnets.debias.committee import Head, OnFeatures
from occamnets.model.blueprint import Blueprint, matching_blueprints
from occamnets.model.head import HeadOptions
from occamnets.model.hub import HubModel
from occamnets.model.net import OccamNet
from occamnets.model.wrap import move_last_layer, renew_last_head, use_linear_heads, wrap
from occamnets.store.formats import (
    BACKBONE,
    CASCADE,
    CONFIG,
    WEIGHTS_FILE,
    as_record,
    read_signatures,
    read_weights,
    write_weights,
)
from occamnets.store.round_trip import changed_output, check_round_trip

_GIVE_IT = (
    "Pass a model that is built exactly as the saved one was, with every edit and hook: "
    "occamnets.load(folder, backbone=...) or Cascade.load(folder, model=...)."
)


@dataclass(frozen=True)
class Config:
    """The `config.json` of an OccamNet."""

    backbone: Blueprint | None
    exits: list[str]
    num_classes: int
    image_shape: list[int]
    dtype: str
    heads: HeadOptions
    stop_gradient_hooks: list[str]
    keep_head: bool = False
    served_shape: list[int] | None = None
    moved_layer: bool = False


@dataclass(frozen=True)
class PlainConfig:
    """The `config.json` of a plain model. Without an `image_shape` it has no signature."""

    plain: Blueprint | None
    head: dict[str, int | float] | None = None
    image_shape: list[int] | None = None
    dtype: str = "float32"


class Saveable(NamedTuple):
    """A model, with the config that builds it again."""

    model: nn.Module
    config: Config | PlainConfig

    @classmethod
    def checked(cls, model: nn.Module, shape: Shape, *, is_called: bool = True) -> "Saveable":
        """Merge pruned weights, check that `load` builds the same exits, and find the blueprint."""
        model = model if is_plain(model) else plain_copy(model)
        if isinstance(model, OccamNet):
            check_round_trip(model, is_called=is_called)
        return cls(model, _describe(model, find_blueprint(model, shape), shape))

    def write(self, draft: Path) -> None:
        found = _signatures(self.model, self.config.image_shape)
        write_weights(draft / WEIGHTS_FILE, self.model.state_dict(), *found)
        CONFIG.write(draft, self.config)

    def warn_unless_stock(self) -> None:
        if blueprint_in(self.config) is None:
            warnings.warn(
                f"{model_name(self.model)} is not a stock timm or torchvision model, so the folder "
                f"cannot rebuild it. {_GIVE_IT}",
                stacklevel=3,
            )


def write_model(model: nn.Module, draft: Path, blueprint: Blueprint | None) -> None:
    """Write a model that was built from `blueprint` into a folder from `writing`."""
    Saveable(model, _describe(model, blueprint, None)).write(draft)


def read_config(folder: Path) -> Config | PlainConfig:
    is_plain = "plain" in CONFIG.read(folder, dict[str, Any])
    config = CONFIG.read(folder, PlainConfig) if is_plain else CONFIG.read(folder, Config)
    with reporting_damage(folder / CONFIG.name):
        check_dtype(config.dtype)
        if (shape := config.image_shape) is not None and (len(shape) != 3 or min(shape) < 1):
            raise ValueError(f"{shape} is not the shape of an image")
    return config


def check_dtype(name: str) -> None:
    if not getattr(torch, name).is_floating_point:
        raise ValueError(f"{name} is not a floating-point dtype")


def blueprint_in(config: Config | PlainConfig) -> Blueprint | None:
    return config.backbone if isinstance(config, Config) else config.plain


def read_model(
    folder: Path, given: nn.Module | None = None, config: Config | PlainConfig | None = None
) -> nn.Module:
    """Read a model in eval mode. `given` is built in place of the config's blueprint."""
    config = config or read_config(folder)
    state = read_weights(folder / WEIGHTS_FILE)
    _check_num_classes(config, state, folder)
    with torch.random.fork_rng([]):
        model = rebuild(config, _stock_model(config, folder) if given is None else given)
    if not is_plain(model) and not dict(model.named_parameters()).keys() <= state.keys():
        model = plain_copy(model)  # as `save` wrote it
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).partition("\n")[2].partition("\n")[0].strip(" \t.")[:300]
        if given is None:
            raise _mismatch(folder, cause) from error
        raise ValueError(
            f"The weights in {folder} do not fit the backbone ({cause}). {_GIVE_IT}"
        ) from error
    if given is not None or isinstance(config, PlainConfig):
        found = _signatures(model, config.image_shape)
        # In this order, since the tolerance goes by the second one's dtype.
        if not all(map(agree, read_signatures(folder / WEIGHTS_FILE), found)):
            raise ValueError(
                f"This model takes the weights in {folder}, but computes something else with "
                f"them. {_GIVE_IT}"
            )
    return model.eval()


def find_blueprint(model: nn.Module, shape: Shape | None = None) -> Blueprint | None:
    """Find a blueprint that is seen to rebuild this model, if any. A plain one needs `shape`."""
    config, backbone, known = _describe(model, None, shape), model, {}
    if isinstance(model, OccamNet):
        backbone, shape = model.backbone, model.cut.image_shape
    assert shape is not None
    if isinstance(config, PlainConfig) or config.keep_head:
        known["num_classes"] = count_classes(model, shape)
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for blueprint in matching_blueprints(backbone, shape, known):
            try:
                rebuilt = rebuild(config, blueprint.build()).to(placement(model)[0])
                rebuilt.load_state_dict(model.state_dict(), assign=True)
            except (ValueError, RuntimeError):
                continue
            if _same_behaviour(rebuilt, model, list(shape)):
                return blueprint
    return None


def count_classes(model: nn.Module, shape: Shape) -> int:
    if isinstance(model, HubModel):  # an OccamNet or a cascade
        return model.num_classes
    return len(_signatures(model, list(shape))[0])


def rebuild(config: Config | PlainConfig, backbone: nn.Module) -> nn.Module:
    """Build the model that `config` describes from a copy of `backbone`, before its weights."""
    backbone, dtype = unwrapped(backbone), getattr(torch, config.dtype)
    if isinstance(backbone, OccamNet):  # it is built already
        return inference_copy(backbone, calls_forward=False).to(dtype)
    if isinstance(config, PlainConfig):
        plain = inference_copy(backbone).requires_grad_()
        if config.head is not None and not isinstance(plain, OnFeatures):
            plain = OnFeatures(without_classifier(plain), Head(**cast(Any, config.head)))
        return plain.to(dtype)
    model = wrap(
        backbone,
        config.exits,
        num_classes=None if config.keep_head else config.num_classes,
        example_input=torch.empty(1, *config.image_shape, device="meta"),
        keep_head=config.keep_head,
        min_head_width=config.heads.min_width,
        max_head_width=config.heads.max_width,
        wide_heads=config.heads.wide,
        gate_width=config.heads.gate_width,
    )
    if not config.keep_head:
        renew_last_head(model, config.heads)
    if config.moved_layer:
        move_last_layer(model)
    if model.num_classes != config.num_classes:
        model.reset_classifier(config.num_classes)
    if config.heads.linear:
        use_linear_heads(model, config.heads.deviations)
    for name in set(model.gradient_stops) - set(config.stop_gradient_hooks):
        model.stop_gradient_hooks[name].remove()
    model.gradient_stops |= dict.fromkeys(config.stop_gradient_hooks, True)
    model.to(dtype)
    if config.served_shape is not None:
        model.served_shape = tuple(config.served_shape)
    return model


def _stock_model(config: Config | PlainConfig, folder: Path) -> nn.Module:
    if (blueprint := blueprint_in(config)) is None:
        raise ValueError(f"{folder} does not hold a stock timm or torchvision model. {_GIVE_IT}")
    try:
        return blueprint.build()
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"The model in {folder} cannot be built: {error}. {_GIVE_IT}") from error


def _check_num_classes(
    config: Config | PlainConfig, state: dict[str, Tensor], folder: Path
) -> None:
    """Check the number of classes before building, since a wrong one can use up the memory."""
    count: int | None
    if isinstance(config, Config):
        count, layers, axes = config.num_classes, "exits.0.classifier.", 1
    else:
        count = config.plain.arguments.get("num_classes") if config.plain else None
        layers, axes = "", 1 if config.head is None else 2  # a committee's layers are stacked
    widths = {n for k, value in state.items() if k.startswith(layers) for n in value.shape[:axes]}
    if count is not None and widths and count not in list(widths):
        raise _mismatch(
            folder, f"num_classes is {count!r:.20}, and no classifier there has as many"
        )


def _mismatch(folder: Path, cause: str) -> ValueError:
    file = folder / CONFIG.name  # or else the model lies in an earlier release's cascade
    return ValueError(
        f"{file if file.exists() else folder.parent / CASCADE.name} is damaged, or was edited: it "
        f"does not describe {WEIGHTS_FILE} ({cause}). Restore it. For other classes, load the "
        "model and train a new classifier."
    )


def _describe(
    model: nn.Module, blueprint: Blueprint | None, shape: Shape | None
) -> Config | PlainConfig:
    dtype = str(placement(model)[1]).removeprefix("torch.")
    if isinstance(model, OccamNet):
        own = {"num_classes": model.num_classes, "served_shape": model.served_shape}
        config = as_record(Config, model.layout() | own | {"backbone": None, "dtype": dtype})
        return replace(config, backbone=blueprint)
    head = model.head.arguments if isinstance(model, OnFeatures) else None
    return PlainConfig(blueprint, head, None if shape is None else list(shape), dtype)


def _same_behaviour(rebuilt: Any, model: nn.Module, shape: list[int]) -> bool:
    if isinstance(model, OccamNet):
        if _code(rebuilt) != _code(model):
            return False
        if any(each._forward_hooks or each._forward_pre_hooks for each in model.backbone.modules()):
            return changed_output(model, rebuilt) is None  # a hook may change little, or seldom
    return all(map(agree, _signatures(rebuilt, shape), _signatures(model, shape)))


def _code(model: OccamNet) -> list[str]:
    stages = model.cut.training
    return [stage.code.source for stage in (*stages, stages[-1].classifier) if stage]


def _signatures(model: nn.Module, shape: list[int] | None) -> list[Tensor]:
    """Run a fixed pattern, and list the last output, then each exit's features and logits."""
    if shape is None:
        return []
    # By a formula, so that no change to a random generator alters it.
    pattern = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu").square().sin()
    image = pattern.reshape(1, *shape).to(*placement(model))
    with probing(model):
        if not isinstance(model, OccamNet):
            return [logits_of(model(image)).flatten()]
        output = model.forward_exits(image)
    pooled, logits = [each.mean(dim=(0, 2, 3)) for each in output.features], output.exit_logits[0]
    last = torch.cat([pooled[-1], logits[-1]]) if model.cut.keeps_classifier else pooled[-1]
    return [last, *pooled, *logits]


class Backbone(NamedTuple):
    """A model without its classifier, which gives features."""

    model: nn.Module
    preprocessing: Preprocessing
    blueprint: Blueprint  # of the model with a classifier


@dataclass(frozen=True)
class _Description:
    """The `backbone.json` of `occamnets pretrain`."""

    recipe: Blueprint
    preprocessing: Preprocessing
    options: Any = None


def write_backbone(backbone: Backbone, draft: Path, options: dict[str, Any]) -> None:
    write_weights(draft / WEIGHTS_FILE, backbone.model.state_dict())
    BACKBONE.write(draft, _Description(backbone.blueprint, backbone.preprocessing, options))


def read_backbone(folder: Path) -> Backbone:
    saved = BACKBONE.read(folder, _Description)
    with reporting_damage(folder / BACKBONE.name):
        model = without_classifier(saved.recipe.build())
    state = read_weights(folder / WEIGHTS_FILE)
    with reporting_damage(folder / WEIGHTS_FILE):
        model.load_state_dict(state)
    return Backbone(model.eval(), saved.preprocessing, saved.recipe)
