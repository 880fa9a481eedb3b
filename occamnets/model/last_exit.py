"""Whether the last exit is the model's own classifier, or a new head in its place."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from occamnets._common.modules import classifier_of, logits_of
from occamnets.backbone.cut import cut
from occamnets.backbone.dataflow import answers_in, tensors_in
from occamnets.backbone.probe import model_name, noise, placement, probing
from occamnets.backbone.pruning import restore
from occamnets.backbone.stage import Cut
from occamnets.backbone.survey import Site, Survey
from occamnets.model.head import ExitHead, HeadOptions
from occamnets.model.kept_head import KeptHead, find_linear_layer, resize_classifier
from occamnets.model.net import OccamNet

_ENDINGS = {
    torch.ops.aten._log_softmax: "log_softmax",
    torch.ops.aten._softmax: "softmax",
    torch.ops.aten.sigmoid: "sigmoid",
    torch.ops.aten.sigmoid_: "sigmoid",
    torch.ops.aten.log_sigmoid_forward: "logsigmoid",
}


def class_count(survey: Survey) -> int:
    widths = {answer.shape[1] for answer in _answers(survey) if answer.ndim == 2}
    if _is_headless(survey.model) or len(widths) != 1:
        raise ValueError(
            f"{model_name(survey.model)} does not return just (batch, classes) logits, so its "
            "class count is unknown. Pass num_classes=."
        )
    return widths.pop()


def check_own_classifier(survey: Survey, num_classes: int | None) -> None:
    name = model_name(survey.model)
    if not _has_classifier(survey):
        raise ValueError(
            f"{name} does not return just (batch, classes) logits, so it has no classifier to "
            "keep. Drop keep_head=True."
        )
    if num_classes not in (None, own := class_count(survey)):
        raise ValueError(
            f"{name}'s own classifier has {own} classes, not {num_classes}. Drop num_classes= to "
            "keep it, or keep_head=True to replace it."
        )


def cut_keeping_classifier(survey: Survey, sites: Sequence[Site]) -> Cut | None:
    """None, with the model left as it was, unless its logits come from a last linear layer."""
    with suppress(ValueError):
        if _has_classifier(survey) and _ends_in_linear_layer(survey):
            return cut(survey.model, sites, survey.recording, keep_classifier=True)
    return None


def classifier_dropout(survey: Survey, last: Site) -> float:
    """The rate of the model's last dropout, if that comes after the last exit, or else 0."""
    model, calls = survey.model, _DropoutCalls()
    endpoint = model.get_submodule(last.endpoint.name)
    with probing(model), endpoint.register_forward_hook(lambda *_: calls.rates.clear()), calls:
        model(noise(model, survey.recording.image_shape, rows=1))
    return calls.rates[-1] if calls.rates else 0.0


class _DropoutCalls(TorchFunctionMode):
    """Sees dropout layers and bare calls alike, and in eval mode too."""

    def __init__(self) -> None:
        super().__init__()
        self.rates: list[float] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.dropout, F.dropout2d):
            self.rates.append(float(kwargs["p"]))
        return func(*args, **(kwargs or {}))


def last_head(
    survey: Survey, site: Site, stages: Cut, num_classes: int, options: HeadOptions
) -> nn.Module:
    if not stages.keeps_classifier:
        return ExitHead(site.endpoint.channels, num_classes, options, is_last=True)
    if class_count(survey) != num_classes:
        resize_classifier(survey.model, num_classes)
    return KeptHead(site.endpoint.channels, options, find_linear_layer(survey.model, stages))


def move_last_layer(model: OccamNet) -> None:
    """Of a kept classifier, from the backbone to the last exit."""
    head: Any = model.exits[-1]
    head.take_last_layer(model.backbone)
    if head.moved_from in (kept := model.cut.kept or ()):
        rest = tuple(name for name in kept if name != head.moved_from)
        model.cut = replace(model.cut, kept=rest, dropped=(*model.cut.dropped, head.moved_from))


def change_last_exit(model: OccamNet, keep_head: bool) -> None:
    """Gives it a new head for its own classifier, or the reverse. The new weights are untrained."""
    old: Any = model.exits[-1]
    backbone, before = model.backbone, list(model.parameters())
    assert model.cut.removed is not None
    if not keep_head:
        backbone.set_submodule(old.moved_from, old.classifier)
    with torch.inference_mode(False), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `wrap` has given them
        restore(backbone, model.cut.removed)
        survey = Survey(backbone, torch.empty(1, *model.cut.image_shape, device="meta"))
        sites = survey.named(model.exit_names)
        model.cut = cut(backbone, sites, survey.recording, keep_head)
        head = last_head(survey, sites[-1], model.cut, model.num_classes, model._head_options)
        model.exits[-1] = head.to(*placement(backbone)).train(old.training)
        if keep_head:
            move_last_layer(model)
    model.detach_early_exits(keep_head)
    _update_optimizers(before, list(model.parameters()))


def _update_optimizers(before: list[nn.Parameter], after: list[nn.Parameter]) -> None:
    """A script builds its optimiser before it resumes, and that would not train the new weights."""
    gone, new = set(before) - set(after), set(after) - set(before)
    position = {parameter: i for i, parameter in enumerate(after)}
    for optimizer in (each for each in gc.get_objects() if issubclass(type(each), Optimizer)):
        groups = [g["params"] for g in vars(optimizer).get("param_groups", ())]
        if not (groups := [group for group in groups if gone.intersection(group)]):
            continue
        # Scripts part matrices from vectors, to spare those the weight decay.
        homes = {p.ndim > 1: group for group in groups for p in gone.intersection(group)}
        for parameter in new:
            homes.get(parameter.ndim > 1, groups[0]).append(parameter)
        for group in groups:
            staying = (parameter for parameter in group if parameter not in gone)
            group[:] = sorted(staying, key=lambda p: position.get(p, len(after)))
        for parameter in gone:
            optimizer.state.pop(parameter, None)


def follow_state_dict(model: OccamNet, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """A hook, by which trained weights load into a model that was built without any."""
    head = f"{prefix}exits.{len(model.exits) - 1}."
    if {
        f"{head}gate.0.weight",
        f"{head}classifier.weight",
    } <= state.keys() and not model._head_options.linear:
        kept = not any(key.startswith(f"{head}conv1.") for key in state)
        if kept != model.cut.keeps_classifier:
            change_last_exit(model, kept)


def check_ending(survey: Survey, last: Site, keep_head: bool) -> None:
    """The exits give logits, so say if the model gave something else."""
    name, ending = model_name(survey.model), _ending(survey, last)
    if ending is None and keep_head and _gives_probabilities(survey):
        ending = "softmax"  # written out by hand
    if ending is None:
        return
    if keep_head and ending != "log_softmax":  # which alone gives the same softmax as the logits
        raise ValueError(
            f"{name} returns probabilities, from a {ending}, and the exits give logits. Take the "
            f"{ending} off its end, and apply it to what the OccamNet returns."
        )
    fate = "the new exits lack" if keep_head else "is dropped with its classifier"
    warnings.warn(
        f"{name} ends in a {ending}, which {fate}: an OccamNet gives logits. Train it with "
        f"OccamLoss, and apply the {ending} yourself wherever you need its values.",
        stacklevel=3,
    )


def _answers(survey: Survey) -> list[Tensor]:
    return tensors_in(answers_in(survey.recording.output))


def _has_classifier(survey: Survey) -> bool:
    return [answer.ndim for answer in _answers(survey)] == [2] and not _is_headless(survey.model)


def _is_headless(model: nn.Module) -> bool:
    return 0 in (getattr(model, "num_classes", None), getattr(model, "num_labels", None))


def _ends_in_linear_layer(survey: Survey) -> bool:
    model, given = survey.model, []
    _, layer = classifier_of(model)
    with probing(model), layer.register_forward_hook(lambda *call: given.append(call[2].clone())):
        logits = logits_of(model(noise(model, survey.recording.image_shape)))
    is_all = len(given) == 1 and isinstance(logits, Tensor) and given[0].equal(logits)
    return is_all and isinstance(layer, nn.Linear)


def _ending(survey: Survey, last: Site) -> str | None:
    dataflow = survey.recording.dataflow
    operators = dataflow.last_operators(_answers(survey), after=last.call.ends_at)
    return next(filter(None, map(_ENDINGS.get, operators)), None)


def _gives_probabilities(survey: Survey) -> bool:
    (answer,) = _answers(survey)
    if answer.is_meta:
        return False
    return bool(answer.min() >= 0 and (answer.float().sum(1) - 1).abs().max() < 0.01)
