"""Turn a model into an OccamNet."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from occamnets.backbone.copying import private_copy
from occamnets.backbone.cut import cut
from occamnets.backbone.dataflow import answers_in, tensors_in
from occamnets.backbone.defaults import default_sites
from occamnets.backbone.probe import model_name, placement
from occamnets.backbone.survey import Site, Survey
from occamnets.model.head import ExitHead, HeadOptions, check_class_count, make_head
from occamnets.model.hooks import set_missing_hooks
from occamnets.model.kept_head import KeptHead, find_linear_layer
from occamnets.model.net import OccamNet

_ENDINGS = {
    torch.ops.aten._log_softmax: "log_softmax",
    torch.ops.aten._softmax: "softmax",
    torch.ops.aten.sigmoid: "sigmoid",
    torch.ops.aten.sigmoid_: "sigmoid",
    torch.ops.aten.log_sigmoid_forward: "logsigmoid",
}


def wrap(
    model: nn.Module,
    exits: Sequence[str] | None = None,
    *,
    num_classes: int | None = None,
    example_input: Tensor | None = None,
    keep_head: bool = False,
    detach_gates: bool = True,
    detach_first_exit: bool = True,
    min_head_width: int = 32,
    max_head_width: int | None = None,
    wide_heads: bool = False,
    gate_width: int = 16,
) -> OccamNet:
    """Give a copy of `model` gated exits, in place of its classifier.

    >>> import timm
    >>> model = wrap(timm.create_model("resnet18", num_classes=6))
    >>> model.exit_names
    ['layer1', 'layer2', 'layer3', 'layer4']

    Build the optimiser from the result: it shares no parameter with `model`.

    Args:
        model: an image classifier. Its device, dtype, modes and frozen layers carry over.
        exits: at least two module names, in the order in which they run. By default, four.
        num_classes: by default, the width of the model's output.
        example_input: a batch that the model accepts, if its size cannot be guessed. Only its
            shape is used.
        keep_head: make the model's own classifier the last exit, in place of a new head. With
            early exits off, the result then answers as `model` does.
        detach_gates: keep the gates' loss from training the features that they read.
        detach_first_exit: keep exit 0, which is trained to be biased, from training the backbone.
        min_head_width: a head on d channels is `max(d // 4, min_head_width)` wide.
        max_head_width: but no wider than this. Narrow heads make exits cheap on a wide backbone.
        wide_heads: widen each head's second convolution back to d, as the authors' code does.
        gate_width: the hidden units of each gate.
    """
    backbone = private_copy(model)
    if min(min_head_width, gate_width) < 1 or (max_head_width is not None and max_head_width < 1):
        raise ValueError("min_head_width, max_head_width and gate_width must be at least 1.")
    survey = Survey(backbone, example_input)
    sites = default_sites(survey) if exits is None else survey.named(exits)
    if keep_head:
        _check_own_classifier(survey, num_classes)
    num_classes = _class_count(survey) if num_classes is None else num_classes
    check_class_count(num_classes)
    _check_ending(survey, sites[-1], keep_head)

    stages = cut(backbone, sites, survey.recording, keep_head)
    options = HeadOptions(min_head_width, wide_heads, gate_width, max_head_width)
    heads = {}
    for site in sites:
        head: nn.Module
        if keep_head and site is sites[-1]:
            head = KeptHead(site.endpoint.channels, options, find_linear_layer(backbone, stages))
        else:
            head = ExitHead(site.endpoint.channels, num_classes, options)
        heads[site.endpoint.name] = head.to(*placement(backbone))
    net = OccamNet(backbone, stages, heads, options)
    net.training = model.training
    net.exits.train(model.training)

    detached = ["exits.0"] if detach_first_exit else []
    detached += [f"exits.{j}.gate" for j in range(len(heads)) if detach_gates]
    net.gradient_stops = dict.fromkeys(detached, True)
    set_missing_hooks(net, net.gradient_stops)
    return net


def use_linear_heads(model: OccamNet, deviations: bool = True) -> list[Any]:
    """Put fresh ones in place of the model's heads, but for a classifier that `wrap` kept."""
    options = model._head_options = replace(model._head_options, linear=True, deviations=deviations)
    heads, num_classes = [], model.num_classes
    for j in range(len(model.exits) - model.cut.keeps_classifier):
        old: Any = model.exits[j]
        head = make_head(old.widths[0], num_classes, options, is_last=j == len(model.exits) - 1)
        model.exits[j] = head.to(*placement(old)).train(old.training)
        heads.append(head)
    set_missing_hooks(model, model.gradient_stops)
    return heads


def _answers(survey: Survey) -> list[Tensor]:
    return tensors_in(answers_in(survey.recording.output))


def _check_own_classifier(survey: Survey, num_classes: int | None) -> None:
    name, answers = model_name(survey.model), _answers(survey)
    if [answer.ndim for answer in answers] != [2] or _is_headless(survey.model):
        raise ValueError(
            f"{name} does not return just (batch, classes) logits, so it has no classifier to "
            "keep. Drop keep_head=True."
        )
    if num_classes not in (None, answers[0].shape[1]):
        raise ValueError(
            f"{name}'s own classifier has {answers[0].shape[1]} classes, not {num_classes}. Drop "
            "num_classes= to keep it, or keep_head=True to replace it."
        )


def _check_ending(survey: Survey, last: Site, keep_head: bool) -> None:
    """The exits give logits, so say if the model gave something else."""
    name, answers = model_name(survey.model), _answers(survey)
    operators = survey.recording.dataflow.last_operators(answers, after=last.call.ends_at)
    ending = next(filter(None, map(_ENDINGS.get, operators)), None)
    if ending is None and keep_head and _are_probabilities(answers[0]):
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


def _are_probabilities(answer: Tensor) -> bool:
    if answer.is_meta:
        return False
    return bool(answer.min() >= 0 and (answer.float().sum(1) - 1).abs().max() < 0.01)


def _is_headless(model: nn.Module) -> bool:
    return 0 in (getattr(model, "num_classes", None), getattr(model, "num_labels", None))


def _class_count(survey: Survey) -> int:
    widths = {answer.shape[1] for answer in _answers(survey) if answer.ndim == 2}
    if _is_headless(survey.model) or len(widths) != 1:
        raise ValueError(
            f"{model_name(survey.model)} does not return just (batch, classes) logits, so its "
            "class count is unknown. Pass num_classes=."
        )
    return widths.pop()
