"""Cut a model into stages that end at chosen modules, and check them against it."""

import contextlib
import copy
import traceback
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.dropout import _DropoutNd

from occamnets._common.probe import agree, answers_in, noise, placement, probing, tensors_in
from occamnets.backbone.stage import Carried, Cut, Layout, Stage, feature_map, infer_kind, take_rows
from occamnets.backbone.survey import Site, Survey
from occamnets.backbone.trace import CutTracer, split

NEW_CLASSIFIERS = (
    "For other classes, call model.reset_classifier(num_classes) on the OccamNet, which gives "
    "every exit a new classifier. Make any other such edit before occamnets.wrap."
)
EDIT_FIRST = (
    "Make that edit before occamnets.wrap. load_state_dict then carries over what you have trained."
)


def cut(survey: Survey, sites: Sequence[Site], keep_classifier: bool) -> Cut:
    """Cut the surveyed model after each site, and remove from it whatever no stage uses."""
    model, recording = survey.model, survey.recording
    names = [site.endpoint.name for site in sites]
    entered = {
        caller.name: model.get_submodule(caller.name)
        for site in sites
        for caller in site.call.callers()
    }
    traceable = _traceable_modules(survey, entered)

    def traced(training: Collection[str]) -> fx.Graph:
        # The other modules stay in eval mode, and so keep their statistics.
        for name, module in traceable.items():
            module.training = name in training
        return CutTracer(model, names, entered.values(), recording, keep_classifier).run()

    with probing(model), _explaining_failure(survey, names):
        images = noise(model, recording.image_shape)
        eval_graph = traced(training=())
        eval_stages = _check_against_model(model, _stages(eval_graph, sites), sites, images)
        eval_stages = _check_rows_are_independent(model, eval_stages, images)
        _check_token_order(model, eval_stages, images)

        training_graph = traced(training=traceable)
        training_stages = _stages(training_graph, sites)
        mode_switches = []
        if _sources(training_stages) == _sources(eval_stages):
            training_stages = eval_stages
        else:
            training_stages = _check_against_model(model, training_stages, sites, images)
            for name in traceable:
                without = _stages(traced(training=set(traceable) - {name}), sites)
                if _sources(without) != _sources(training_stages):
                    mode_switches.append(name)

    _warn_of_silenced_hooks(entered)
    flags = {f"{name}.training" for name in mode_switches if name}
    members = _members(model)
    removed = _prune(model, _targets(eval_graph) | _targets(training_graph) | flags)
    kept = _members(model)
    nodes = (*eval_graph.nodes, *training_graph.nodes)
    called = tuple(sorted({node.target for node in nodes if node.op == "call_module"}))
    # The checks ran in eval mode, where they could not see in-place dropout write.
    if any(isinstance(module, _DropoutNd) and module.inplace for module in model.modules()):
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


def restore(model: nn.Module, removed: nn.Module) -> None:
    """Undo `_prune`, so that the model can be called again. The restored layers hold zeros."""
    removed = copy.deepcopy(removed).to(*placement(model)).train(model.training)
    for parameter in removed.parameters():
        parameter.data = parameter.data.contiguous()
    for path, member in [*removed._modules.items(), *removed._parameters.items()]:
        owner, _, name = path.rpartition("/")
        setattr(model.get_submodule(owner.replace("/", ".")), name, member)


def drop(module: nn.Module, name: str) -> None:
    delattr(module, name)
    if name.isidentifier():  # a number would keep a list from growing
        vars(module)[name] = Dropped()


class Dropped(nn.Module):
    """Tells whoever looks for a deleted layer why it is gone.

    It is no submodule, but it is a module, since a model's own `train` may call the layer's.
    """

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise AttributeError(
            "occamnets.wrap took this layer out of model.backbone, since the exits take the place "
            f"of the classifier. Call the OccamNet, and not its backbone. {NEW_CLASSIFIERS}"
        )

    forward = __getattr__ = __getitem__ = __setitem__ = add_module = _refuse

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._refuse()
        super().__setattr__(name, value)


def _prune(model: nn.Module, targets: Collection[str]) -> nn.Module:
    """Delete the modules and parameters that no target is, holds or lies within.

    Every parameter that is left then gets a gradient. Returns what was deleted, for `restore`,
    with weights that are 0 and take no memory.
    """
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
    needed, pruned, removed = used | holders, holders - whole, nn.Module()
    for path, module in [each for each in model.named_modules() if id(each[1]) in pruned]:
        for name, member in [*module._modules.items(), *module._parameters.items()]:
            if member is not None and id(member) not in needed:
                setattr(removed, f"{path.replace('.', '/')}/{name}", member)
                drop(module, name)
    blanks = {
        id(each): nn.Parameter(each.new_zeros(()).expand_as(each), each.requires_grad)
        for each in removed.parameters()
        if not nn.parameter.is_lazy(each)
    }
    return copy.deepcopy(removed, blanks)


def _check_against_model(
    model: nn.Module, stages: Sequence[Stage], sites: Sequence[Site], images: Tensor
) -> list[Stage]:
    """Raise unless the stages give the model's own maps. Returns them, with in-place ones noted."""
    with _same_randomness(images.device):
        expected = _own_results(model, sites, images.clone())
    names = [*(repr(site.endpoint.name) for site in sites), "the classifier"]
    checked = []
    carried: Carried = (images.clone(),)
    with _same_randomness(images.device):
        for stage, name, own in zip(stages, names, expected, strict=False):
            versions = [(tensor, tensor._version) for tensor in tensors_in(carried)]
            actual, carried = stage(model, carried, images.shape[2:])
            if not agree(actual, own):
                raise ValueError(
                    f"its stages do not reproduce its own output at {name}, as "
                    "happens when its forward is random, keeps state or relies on a hook"
                )
            written = any(tensor._version != version for tensor, version in versions)
            checked.append(replace(stage, writes_to_input=written))
    return checked


def _check_rows_are_independent(
    model: nn.Module, stages: Sequence[Stage], images: Tensor
) -> list[Stage]:
    """Raise unless a batch can shrink at each cut. Returns the stages, with what they carry."""
    checked: list[Stage] = []
    pair: Carried = (images,)
    takes = stages[0].takes
    for stage in stages:
        alone = take_rows(pair, takes, range(1, 2))
        map_alone, alone = stage(model, alone, images.shape[2:])
        map_of_pair, pair = stage(model, pair, images.shape[2:])
        if not agree(map_alone, map_of_pair[1:]):
            raise ValueError(
                "in eval mode an image's features depend on the rest of its batch, as with "
                "BatchNorm that tracks no running statistics"
            )
        checked.append(replace(stage, takes=takes, gives=infer_kind(alone, pair)))
        takes = checked[-1].gives
    return checked


def _check_token_order(model: nn.Module, stages: Sequence[Stage], images: Tensor) -> None:
    """Raise unless repainting a patch changes the token that we lay at that patch's place."""
    with_tokens = [i for i, s in enumerate(stages) if any(x and x.axes == "BNC" for x in s.layouts)]
    if any(type(m).__name__.startswith("PatchDropout") and m.prob for m in model.modules()):
        raise ValueError("patch dropout leaves its tokens on no grid; set patch_drop_rate=0")
    if not with_tokens or images.is_meta:
        return

    def first_token_map(image: Tensor) -> Tensor:
        carried: Carried = (image[None].clone(),)
        for stage in stages[: with_tokens[0] + 1]:
            tokens, carried = stage(model, carried, image.shape[1:])
        return tokens[0].float()

    before = first_token_map(images[0])
    (rows, columns), (height, width) = before.shape[1:], images.shape[2:]
    row, column = rows // 4, 2 * columns // 3  # off the diagonal, which a transpose would keep
    patch = (
        slice(None),
        slice(row * height // rows, (row + 1) * height // rows),
        slice(column * width // columns, (column + 1) * width // columns),
    )
    repainted = images[0].clone()
    repainted[patch] = images[1][patch]
    change = (first_token_map(repainted) - before).norm(dim=0) / before.norm(dim=0)
    if change[row, column] < change.max() / 4:
        raise ValueError("its tokens are not in row order, so they cannot be laid on their grid")


def _traceable_modules(survey: Survey, entered: Collection[str]) -> dict[str, nn.Module]:
    """Find the modules whose code a trace may hold: all but those that it calls whole.

    Besides the entered ones, that is any whose methods are used directly, as `forward_features` is.
    """
    model = survey.model
    whole = {call.name for call in survey.recording.calls} - set(entered)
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


@contextmanager
def _explaining_failure(survey: Survey, names: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # a forward can fail on a Proxy in any way
        raise ValueError(
            f"{survey.name} cannot be cut at {list(names)}: {str(failure).rstrip('.')}. "
            f"{_culprit(failure)}The forward of each module that holds an exit must be traceable "
            "by torch.fx and treat images separately. Choose exits nearer the top level, or move "
            "that code into a submodule that holds no exit."
        ) from failure


def _culprit(failure: Exception) -> str:
    """Point to the last line of the model's own code that ran."""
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


def _own_results(model: nn.Module, sites: Sequence[Site], images: Tensor) -> list[Tensor]:
    """Run the uncut model, and return the map at each site and then the logits."""
    maps = {}

    def keep(site: Site, module: nn.Module, args: Any, output: Any) -> None:
        maps[site.endpoint.name] = feature_map(output, site.layouts, images.shape[2:]).clone()

    with ExitStack() as hooks:
        for site in sites:
            module = model.get_submodule(site.endpoint.name)
            hooks.enter_context(module.register_forward_hook(partial(keep, site)))
        output = model(images)
    return [*(maps[site.endpoint.name] for site in sites), *tensors_in(answers_in(output))[:1]]


def _same_randomness(device: torch.device) -> AbstractContextManager[None]:
    """Restore the random state afterwards, so that each such block draws the same numbers."""
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    return torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu")
