"""Cut a model into stages that end at chosen modules."""

from __future__ import annotations

import contextlib
import traceback
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import fx, nn

from occamnets.backbone.check import (
    check_against_model,
    check_rows_are_independent,
    check_token_order,
)
from occamnets.backbone.code import split
from occamnets.backbone.layout import Layout
from occamnets.backbone.probe import Recording, model_name, noise, probing
from occamnets.backbone.pruning import prune
from occamnets.backbone.stage import Cut, Stage
from occamnets.backbone.survey import Site
from occamnets.backbone.trace import trace


def cut(
    model: nn.Module, sites: Sequence[Site], recording: Recording, keep_classifier: bool = False
) -> Cut:
    """Cut `model` after each site, and remove from it whatever no stage uses."""
    names = [site.endpoint.name for site in sites]
    entered = {
        caller.name: model.get_submodule(caller.name)
        for site in sites
        for caller in site.call.callers()
    }
    traceable = _traceable_modules(model, entered, recording)

    def traced(training: Collection[str]) -> fx.Graph:
        # The other modules stay in eval mode, and so keep their statistics.
        for name, module in traceable.items():
            module.training = name in training
        return trace(model, names, entered.values(), recording, keep_classifier)

    with probing(model), _explaining_failure(model, names):
        images = noise(model, recording.image_shape)
        eval_graph = traced(training=())
        eval_stages = check_against_model(model, _stages(eval_graph, sites), sites, images)
        eval_stages = check_rows_are_independent(model, eval_stages, images)
        check_token_order(model, eval_stages, images)

        training_graph = traced(training=traceable)
        training_stages = _stages(training_graph, sites)
        mode_switches = []
        if _sources(training_stages) == _sources(eval_stages):
            training_stages = eval_stages
        else:
            training_stages = check_against_model(model, training_stages, sites, images)
            for name in traceable:
                without = _stages(traced(training=set(traceable) - {name}), sites)
                if _sources(without) != _sources(training_stages):
                    mode_switches.append(name)

    _warn_of_silenced_hooks(entered)
    flags = {f"{name}.training" for name in mode_switches if name}
    members = _members(model)
    removed = prune(model, _targets(eval_graph) | _targets(training_graph) | flags)
    kept = _members(model)
    nodes = (*eval_graph.nodes, *training_graph.nodes)
    called = tuple(sorted({node.target for node in nodes if node.op == "call_module"}))
    if any(_drops_in_place(module) for module in model.modules()):
        training_stages = [replace(stage, writes_to_input=True) for stage in training_stages]
    if keep_classifier:
        training_stages, eval_stages = _joined_at_end(training_stages), _joined_at_end(eval_stages)
    return Cut(
        tuple(training_stages),
        tuple(eval_stages),
        recording.image_shape,
        mode_switches=tuple(mode_switches or [""]),
        checkpoint_switches=tuple(
            n for n, m in entered.items() if hasattr(m, "grad_checkpointing")
        ),
        kept=kept,
        dropped=tuple(name for name in members if name not in kept),
        removed=removed,
        called=called,
        lengths=tuple(
            (name, len(module))
            for name, module in model.named_modules()
            if name in traceable and isinstance(module, nn.Sequential | nn.ModuleList)
        ),
    )


def _traceable_modules(
    model: nn.Module, entered: Collection[str], recording: Recording
) -> dict[str, nn.Module]:
    """Those whose code a trace may hold: all but the ones that it calls whole.

    Besides the entered ones, that is any whose methods are used directly, as `forward_features` is.
    """
    whole = {call.name for call in recording.calls} - set(entered)
    inside = {module for name in whole for module in model.get_submodule(name).modules()}
    return {name: module for name, module in model.named_modules() if module not in inside}


def _stages(graph: fx.Graph, sites: Sequence[Site]) -> list[Stage]:
    layouts = [*(site.layouts for site in sites), (Layout("logits"),)]
    return list(map(Stage, split(graph), layouts))


def _joined_at_end(stages: list[Stage]) -> list[Stage]:
    *earlier, last, classifier = stages
    return [*earlier, replace(last, classifier=classifier, gives=("rows",))]


def _sources(stages: Sequence[Stage]) -> list[str]:
    return [stage.code.source for stage in stages]


def _targets(graph: fx.Graph) -> set[str]:
    return {str(node.target) for node in graph.nodes if node.op in ("call_module", "get_attr")}


def _members(model: nn.Module) -> tuple[str, ...]:
    return (*model._modules, *model._parameters)


def _drops_in_place(module: nn.Module) -> bool:
    """Such a write happens only in training mode, where the checks do not see it."""
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.inplace


@contextlib.contextmanager
def _explaining_failure(model: nn.Module, names: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # a forward can fail on a Proxy in any way
        raise ValueError(
            f"{model_name(model)} cannot be cut at {list(names)}: {str(failure).rstrip('.')}. "
            f"{_culprit(failure)}The forward of each module that holds an exit must be traceable "
            "by torch.fx and treat images separately. Choose exits nearer the top level, or move "
            "that code into a submodule that holds no exit."
        ) from failure


def _culprit(failure: Exception) -> str:
    """The last line of the model's own code that ran."""
    not_the_model = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")
    for frame in reversed(traceback.extract_tb(failure.__traceback__)):
        if not frame.filename.startswith(not_the_model) and frame.filename != contextlib.__file__:
            return f"See {frame.filename}, line {frame.lineno}. "
    return ""


def _warn_of_silenced_hooks(entered: dict[str, nn.Module]) -> None:
    for name, module in entered.items():
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
            warnings.warn(
                f"Hooks on {repr(name) if name else 'the model itself'} will not fire: it holds "
                "an exit, so it runs in pieces. Register them on one of its children.",
                stacklevel=4,
            )
