"""Save an OccamNet as JSON and safetensors, and load it again."""

from __future__ import annotations

import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.files import reporting_damage
from occamnets._common.folders import writing
from occamnets.backbone.copying import is_plain, plain_copy
from occamnets.backbone.probe import agree, noise, placement, probing
from occamnets.backbone.stage import Carried
from occamnets.model.blueprint import Blueprint
from occamnets.model.guess import layer_type, matching_blueprints
from occamnets.model.head import DeviationHead, ExitHead, HeadOptions, LinearHead, make_head
from occamnets.model.kept_head import KeptHead
from occamnets.model.last_exit import move_last_layer
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.model.wrap import use_linear_heads, wrap
from occamnets.serve.cascade import Cascade
from occamnets.store.formats import CONFIG, WEIGHTS_FILE
from occamnets.store.weights import read_weights, write_weights


@dataclass(frozen=True)
class _Config:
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


def save(model: OccamNet | Cascade, folder: str | os.PathLike[str]) -> None:
    """Write `config.json` and `model.safetensors` to `folder`, in place of any there, in one step.

    A stock timm or torchvision backbone then loads from the folder alone, offline. For any
    other this warns, and `load` needs `backbone=`. A cascade is written as by its own `save`.
    Pruned and parametrised weights are written as the plain ones that they come to.
    """
    if isinstance(model, Cascade):
        model.save(folder)
        return
    check_occamnet(model, "save")
    if not is_plain(model):
        model = plain_copy(model)
    if strays := _keys_that_load_would_miss(model):
        raise ValueError(
            f"load could not open this model, since wrap does not build {strays[0]} as it is now. "
            "Undo that edit or merge it into the weights, as PEFT's merge_and_unload does, or else "
            "keep the model with torch.save(model.state_dict(), FILE). Nothing was written."
        )
    blueprint = find_blueprint(model)
    with writing(Path(folder)) as draft:
        write_occamnet(model, draft, blueprint)
    if not _has_stock_exits(model):
        warnings.warn(
            "The exits have been edited, and load builds stock ones. To keep the edit, wrap and "
            "edit a model again, then load model.safetensors into it.",
            stacklevel=2,
        )
    if blueprint is None:
        warnings.warn(
            f"{type(model.backbone).__name__} is not a stock timm or torchvision model, so the "
            "folder cannot rebuild it. Load it with occamnets.load(folder, backbone=...), giving "
            "a model built as this one was.",
            stacklevel=2,
        )


def read_occamnet(folder: Path, backbone: nn.Module | None = None) -> tuple[OccamNet, Any]:
    """In eval mode, and with its blueprint if it has one."""
    config, state, signature = _read(folder)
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
    if backbone is not None and signature is not None and not agree(signature, signature_of(model)):
        raise ValueError(
            f"This backbone takes the weights in {folder}, but computes something else with them. "
            "Build it exactly as the saved one was, with every edit and hook."
        )
    return model.eval(), config.backbone


def find_blueprint(model: OccamNet) -> Blueprint | None:
    """A blueprint that is seen to rebuild this model, if there is one."""
    config = _describe(model, None)
    known = {"num_classes": config.num_classes} if config.keep_head else {}
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for blueprint in matching_blueprints(model.backbone, model.cut.image_shape, known):
            try:
                rebuilt = _rebuild(config, blueprint.build()).to(placement(model)[0])
                rebuilt.load_state_dict(model.state_dict())
            except (ValueError, RuntimeError):
                continue
            if _same_behaviour(rebuilt, model):
                return blueprint
    return None


def write_occamnet(model: OccamNet, folder: Path, blueprint: Blueprint | None) -> None:
    """Into a folder from `writing`."""
    write_weights(folder / WEIGHTS_FILE, model.state_dict(), signature_of(model))
    CONFIG.write(folder, _describe(model, blueprint))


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
    return _code(rebuilt) == _code(model) and agree(signature_of(rebuilt), signature_of(model))


def _code(model: OccamNet) -> list[str]:
    stages = model.cut.training
    return [stage.code.source for stage in (*stages, stages[-1].classifier) if stage]


def signature_of(model: OccamNet) -> Tensor:
    """What the last exit makes of the fixed pattern."""
    with probing(model):
        output = model.forward_exits(fixed_pattern(model, model.cut.image_shape))
    pooled = output.features[-1].mean(dim=(0, 2, 3))
    return torch.cat([pooled, output.exit_logits[0, -1]]) if model.cut.keeps_classifier else pooled


def fixed_pattern(model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """One image for the model, which no change to a random generator can alter."""
    pattern = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu").square().sin()
    return pattern.reshape(1, *shape).to(*placement(model))


def _keys_that_load_would_miss(model: OccamNet) -> list[str]:
    """Those that `load(backbone=...)` cannot match, whatever backbone it is given."""
    cut, options = model.cut, model.head_options
    built = dict(model.named_buffers(recurse=False)) | model.ledger.state_dict(prefix="ledger.")
    carried: Carried = (noise(model, cut.image_shape),)
    for j, stage in enumerate(cut.eval):
        with probing(model):
            feature_map, carried = stage(model.backbone, carried, cut.image_shape[1:])
        is_last = j == len(model.exits) - 1
        with torch.device("meta"):
            head = (
                KeptHead(feature_map.shape[1], options, None)
                if stage.classifier
                else make_head(feature_map.shape[1], model.num_classes, options, is_last)
            )
            if stage.classifier and (moved := model.moved_layer):
                head.classifier = nn.Linear(
                    carried[0].shape[1], model.num_classes, moved.bias is not None
                )
        built |= head.state_dict(prefix=f"exits.{j}.")
    attached = set(model.backbone._modules) - set(cut.kept or model.backbone._modules)
    state = model.state_dict()
    if packed := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        return packed  # as a quantised layer's are
    for key, value in model.backbone.state_dict().items():
        if key.split(".")[0] not in attached:
            built[f"backbone.{key}"] = value
    shapes = [{(key, value.shape) for key, value in each.items()} for each in (state, built)]
    return sorted(key for key, _ in shapes[0] ^ shapes[1])


def _has_stock_exits(model: OccamNet) -> bool:
    with torch.device("meta"):
        heads = [ExitHead(1, 2, HeadOptions()), KeptHead(1, HeadOptions(), None)]
        heads += [LinearHead(1, 2), DeviationHead(1, 2), KeptHead(1, HeadOptions(), None)]
        heads[-1].classifier = nn.Linear(1, 2)
    stock = [[type(layer) for layer in head.modules()] for head in heads]
    return all([layer_type(layer) for layer in head.modules()] in stock for head in model.exits)


def _stock_backbone(config: _Config, folder: Path) -> nn.Module:
    remedy = "Pass occamnets.load(folder, backbone=...), giving a model built as the saved one was."
    if config.backbone is None:
        raise ValueError(f"{folder} does not hold a stock timm or torchvision backbone. {remedy}")
    try:
        return config.backbone.build()
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"The backbone in {folder} cannot be built: {error}. {remedy}") from error


def _read(folder: Path) -> tuple[_Config, dict[str, Tensor], Tensor | None]:
    config = CONFIG.read(folder, _Config)
    with reporting_damage(folder / CONFIG.name):
        if not getattr(torch, config.dtype).is_floating_point:
            raise ValueError(f"{config.dtype} is no dtype for a model")
        if len(config.image_shape) != 3 or min(config.image_shape) < 1:
            raise ValueError(f"{config.image_shape} is no shape of an image")
    return config, *read_weights(folder / WEIGHTS_FILE)
