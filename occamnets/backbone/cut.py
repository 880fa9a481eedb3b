"""Cut a model into stages that end at chosen modules."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter

from torch import fx, nn

from occamnets.backbone.check import (
    check_against_model,
    check_rows_are_independent,
    check_token_order,
)
from occamnets.backbone.code import split
from occamnets.backbone.probe import Recording, model_name, noise, probing
from occamnets.backbone.stage import Cut, Stage
from occamnets.backbone.survey import Site
from occamnets.backbone.trace import trace


def cut(model: nn.Module, sites: Sequence[Site], recording: Recording) -> Cut:
    """Cut `model` after each site, and remove from it whatever no stage uses."""
    names = [site.endpoint.name for site in sites]
    entered = {
        caller.name: model.get_submodule(caller.name)
        for site in sites
        for caller in site.call.callers()
    }
    with probing(model), _explaining_failure(model, names):
        images = noise(model, recording.image_shape)
        eval_graph = trace(model, names, entered.values(), recording.calls)
        eval_stages = check_against_model(model, _stages(eval_graph, sites), sites, images)
        eval_stages = check_rows_are_independent(model, eval_stages, images)
        check_token_order(model, eval_stages, images)

        for module in entered.values():  # the rest stay in eval mode and keep their statistics
            module.training = True
        training_graph = trace(model, names, entered.values(), recording.calls)
        training_stages = _stages(training_graph, sites)
        if _sources(training_stages) == _sources(eval_stages):
            training_stages = eval_stages
        else:
            training_stages = check_against_model(model, training_stages, sites, images)

    _warn_of_silenced_hooks(entered)
    _prune(model, _targets(eval_graph) | _targets(training_graph))
    if any(_drops_in_place(module) for module in model.modules()):
        training_stages = [replace(stage, writes_to_input=True) for stage in training_stages]
    switches = [name for name, module in entered.items() if hasattr(module, "grad_checkpointing")]
    return Cut(tuple(training_stages), tuple(eval_stages), recording.image_shape, tuple(switches))


def _stages(graph: fx.Graph, sites: Sequence[Site]) -> list[Stage]:
    return [Stage(code, site.layouts) for code, site in zip(split(graph), sites, strict=True)]


def _sources(stages: Sequence[Stage]) -> list[str]:
    return [stage.code.source for stage in stages]


def _targets(graph: fx.Graph) -> set[str]:
    return {str(node.target) for node in graph.nodes if node.op in ("call_module", "get_attr")}


def _drops_in_place(module: nn.Module) -> bool:
    """Such a write happens only in training mode, where the checks do not see it."""
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.inplace


@contextmanager
def _explaining_failure(model: nn.Module, names: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # a forward can fail on a Proxy in any way
        raise ValueError(
            f"{model_name(model)} cannot be cut at {list(names)}: {str(failure).rstrip('.')}. "
            "The forward of each module that holds an exit must be traceable by torch.fx and "
            "treat images separately. Choose exits nearer the top level, or move that code into "
            "a submodule that holds no exit."
        ) from failure


def _warn_of_silenced_hooks(entered: dict[str, nn.Module]) -> None:
    for name, module in entered.items():
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
            warnings.warn(
                f"Hooks on {repr(name) if name else 'the model itself'} will not fire: it holds "
                "an exit, so it runs in pieces. Register them on one of its children.",
                stacklevel=4,
            )


def _prune(model: nn.Module, targets: Collection[str]) -> None:
    """Delete the modules and parameters that no target is, holds or lies within."""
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
    for module in list(model.modules()):
        if id(module) in holders - whole:
            for name, member in [*module._modules.items(), *module._parameters.items()]:
                if member is not None and id(member) not in used | holders:
                    delattr(module, name)
