"""Write a model as JSON and safetensors, and read it again."""

import math
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.copying import is_plain, plain_copy
from occamnets._common.files import reporting_damage
from occamnets._common.probe import agree, placement, probing
from occamnets.data.preprocessing import Preprocessing
from occamnets.debias import without_classifier
from occamnets.debias.committee import Head, OnFeatures
from occamnets.model.blueprint import Blueprint, matching_blueprints
from occamnets.model.head import HeadOptions
from occamnets.model.net import OccamNet
from occamnets.model.wrap import move_last_layer, renew_last_head, use_linear_heads, wrap
from occamnets.store.formats import (
    BACKBONE,
    CONFIG,
    WEIGHTS_FILE,
    read_signatures,
    read_weights,
    write_weights,
)
from occamnets.store.round_trip import changed_output


@dataclass(frozen=True)
class _Config:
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
class _PlainConfig:
    """The `config.json` of a plain model. An OccamNet's reads as one with only `num_classes`."""

    plain: Blueprint | None = None
    head: dict[str, int | float] | None = None
    num_classes: int | None = None


def write_model(model: nn.Module, draft: Path, blueprint: Blueprint) -> None:
    """Write an OccamNet or a plain model into a folder from `writing`."""
    if isinstance(model, OccamNet):
        write_occamnet(model, draft, blueprint)
        return
    head = {"head": model.head.arguments} if isinstance(model, OnFeatures) else {}
    write_weights(draft / WEIGHTS_FILE, model.state_dict())
    CONFIG.write(draft, {"plain": asdict(blueprint)} | head)


def write_occamnet(model: OccamNet, folder: Path, blueprint: Blueprint | None) -> None:
    signature, *of_exits = _signatures(model)
    write_weights(folder / WEIGHTS_FILE, model.state_dict(), signature, of_exits)
    CONFIG.write(folder, _describe(model, blueprint))


def read_model(folder: Path, backbone: nn.Module | None = None) -> tuple[nn.Module, Blueprint]:
    """Read a model in eval mode, with its blueprint. Only an OccamNet may need a `backbone`."""
    config: Any = CONFIG.read(folder, _PlainConfig)
    state, _ = read_weights(folder / WEIGHTS_FILE)
    _check_num_classes(config, state, folder)
    if config.plain is None:
        return _read_occamnet(folder, state, backbone)
    with reporting_damage(folder / CONFIG.name), torch.random.fork_rng([]):
        model = config.plain.build()
        if config.head is not None:
            model = OnFeatures(without_classifier(model), Head(**config.head))
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise _mismatch(folder, str(error).splitlines()[1].strip(" \t.")[:300]) from error
    return model.eval(), config.plain


def has_exits(folder: Path) -> bool:
    """Whether the model that is saved in `folder` is an OccamNet."""
    return CONFIG.read(folder, _PlainConfig).plain is None


def find_blueprint(model: OccamNet) -> Blueprint | None:
    """Find a blueprint whose backbone is seen to rebuild this model, if there is one."""
    config = _describe(model, None)
    known = {"num_classes": config.num_classes} if config.keep_head else {}
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for blueprint in matching_blueprints(model.backbone, model.cut.image_shape, known):
            try:
                rebuilt = _rebuild(config, blueprint.build()).to(placement(model)[0])
                rebuilt.load_state_dict(model.state_dict(), assign=True)
            except (ValueError, RuntimeError):
                continue
            if _same_behaviour(rebuilt, model):
                return blueprint
    return None


def gives_saved_signatures(model: OccamNet, folder: Path) -> bool:
    """Whether the model computes what the one saved in `folder` did."""
    # In this order, since the tolerance goes by the second one's dtype.
    return all(map(agree, read_signatures(folder / WEIGHTS_FILE), _signatures(model)))


def fixed_pattern(model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """Make one test image by a formula, so that no change to a random generator alters it."""
    pattern = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu").square().sin()
    return pattern.reshape(1, *shape).to(*placement(model))


def _read_occamnet(
    folder: Path, state: dict[str, Tensor], backbone: nn.Module | None
) -> tuple[OccamNet, Any]:
    config = CONFIG.read(folder, _Config)
    with reporting_damage(folder / CONFIG.name):
        if not getattr(torch, config.dtype).is_floating_point:
            raise ValueError(f"{config.dtype} is no dtype for a model")
        if len(config.image_shape) != 3 or min(config.image_shape) < 1:
            raise ValueError(f"{config.image_shape} is no shape of an image")
    with torch.random.fork_rng([]):
        model = _rebuild(config, _stock_backbone(config, folder) if backbone is None else backbone)
    if not is_plain(model) and not dict(model.named_parameters()).keys() <= state.keys():
        model = plain_copy(model)  # as `save` wrote it
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(
            f"The weights in {folder} do not fit the backbone. Pass backbone=, built exactly as "
            f"the saved one was.\n{error}"
        ) from error
    if backbone is not None and not gives_saved_signatures(model, folder):
        raise ValueError(
            f"This backbone takes the weights in {folder}, but computes something else with them. "
            "Build it exactly as the saved one was, with every edit and hook."
        )
    return model.eval(), config.backbone


def _stock_backbone(config: _Config, folder: Path) -> nn.Module:
    remedy = "Pass occamnets.load(folder, backbone=...), giving a model built as the saved one was."
    if config.backbone is None:
        raise ValueError(f"{folder} does not hold a stock timm or torchvision backbone. {remedy}")
    try:
        return config.backbone.build()
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"The backbone in {folder} cannot be built: {error}. {remedy}") from error


def _check_num_classes(config: _PlainConfig, state: dict[str, Tensor], folder: Path) -> None:
    """Check the number of classes before building, since a wrong one can use up the memory."""
    count, layers = config.num_classes, "exits.0.classifier."
    if config.plain is not None:
        count, layers = config.plain.arguments.get("num_classes"), ""
    axes = 1 if config.head is None else 2  # a committee's layers are stacked
    widths = {n for k, value in state.items() if k.startswith(layers) for n in value.shape[:axes]}
    if count is not None and widths and count not in widths:
        raise _mismatch(
            folder, f"num_classes is {count!r:.20}, and no classifier there has as many"
        )


def _mismatch(folder: Path, cause: str) -> ValueError:
    return ValueError(
        f"{folder / CONFIG.name} is damaged, or was edited: it does not describe {WEIGHTS_FILE} "
        f"({cause}). Restore it. For other classes, load the model and train a new classifier."
    )


def _describe(model: OccamNet, blueprint: Blueprint | None) -> _Config:
    return _Config(
        backbone=blueprint,
        exits=model.exit_names,
        num_classes=model.num_classes,
        image_shape=list(model.cut.image_shape),
        dtype=str(placement(model)[1]).removeprefix("torch."),
        heads=model.head_options,
        stop_gradient_hooks=[name for name, stopped in model.gradient_stops.items() if stopped],
        keep_head=model.cut.keeps_classifier,
        served_shape=None if model.served_shape is None else list(model.served_shape),
        moved_layer=model.moved_layer is not None,
    )


def _rebuild(config: _Config, backbone: nn.Module) -> OccamNet:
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
    model.to(getattr(torch, config.dtype))
    if config.served_shape is not None:
        model.served_shape = tuple(config.served_shape)
    return model


def _same_behaviour(rebuilt: OccamNet, model: OccamNet) -> bool:
    if _code(rebuilt) != _code(model):
        return False
    if any(each._forward_hooks or each._forward_pre_hooks for each in model.backbone.modules()):
        return changed_output(model, rebuilt) is None  # a hook may change little, or seldom
    return all(map(agree, _signatures(rebuilt), _signatures(model)))


def _code(model: OccamNet) -> list[str]:
    stages = model.cut.training
    return [stage.code.source for stage in (*stages, stages[-1].classifier) if stage]


def _signatures(model: OccamNet) -> list[Tensor]:
    """Run the fixed pattern, and list the last exit's output, then all features and logits."""
    with probing(model):
        output = model.forward_exits(fixed_pattern(model, model.cut.image_shape))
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
    state, _ = read_weights(folder / WEIGHTS_FILE)
    with reporting_damage(folder / WEIGHTS_FILE):
        model.load_state_dict(state)
    return Backbone(model.eval(), saved.preprocessing, saved.recipe)
