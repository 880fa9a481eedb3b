"""Turn a model into an OccamNet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from occamnets._common.modules import check_single_label
from occamnets.backbone.copying import private_copy
from occamnets.backbone.cut import cut
from occamnets.backbone.defaults import default_sites
from occamnets.backbone.probe import placement
from occamnets.backbone.survey import Survey
from occamnets.backbone.trained import is_trained
from occamnets.model import last_exit
from occamnets.model.head import ExitHead, HeadOptions, check_class_count, make_head
from occamnets.model.hooks import update_hooks
from occamnets.model.net import OccamNet


def wrap(
    model: nn.Module,
    exits: Sequence[str] | None = None,
    *,
    num_classes: int | None = None,
    example_input: Tensor | None = None,
    keep_head: bool | None = None,
    detach_gates: bool = True,
    detach_first_exit: bool = True,
    min_head_width: int = 32,
    max_head_width: int | None = None,
    wide_heads: bool = False,
    gate_width: int = 16,
) -> OccamNet:
    """Give a copy of `model` gated exits. They are shut until training shows them safe.

    >>> import timm
    >>> model = wrap(timm.create_model("resnet18", num_classes=6))
    >>> model.exit_names
    ['layer1', 'layer2', 'layer3', 'layer4']

    Build the optimiser from the result: it shares no parameter with `model`. If `model` has
    trained weights, the early exits only read its features, and do not train them.

    Args:
        model: an image classifier. Its device, dtype, modes and frozen layers carry over.
        exits: at least two module names, in the order in which they run. By default, four.
        num_classes: by default, the width of the model's output.
        example_input: a batch that the model accepts, if its size cannot be guessed. Only its
            shape is used.
        keep_head: make the model's own classifier the last exit, in place of a new head. The
            result then answers as `model` does. By default a trained model keeps it, a fresh one
            gets a head with a skip connection, and `load_state_dict` gives the result whichever
            the state dict has. `False` gives the paper's head, which has no skip connection.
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
    if keep_head is not False:
        check_single_label(backbone, num_classes)
    survey = Survey(backbone, example_input)
    sites = default_sites(survey) if exits is None else survey.named(exits)
    if keep_head:
        last_exit.check_own_classifier(survey, num_classes)
    num_classes = last_exit.class_count(survey) if num_classes is None else num_classes
    check_class_count(num_classes)
    last_exit.check_ending(survey, sites[-1], bool(keep_head))

    dropout = last_exit.classifier_dropout(survey, sites[-1])
    widths = min_head_width, wide_heads, gate_width, max_head_width
    options = HeadOptions(*widths, dropout=dropout, skip=keep_head is None)
    trained, stages = is_trained(backbone), None
    if keep_head is None and trained:
        stages = last_exit.cut_keeping_classifier(survey, sites)
    stages = stages or cut(backbone, sites, survey.recording, bool(keep_head))
    heads: dict[str, nn.Module] = {
        site.endpoint.name: ExitHead(site.endpoint.channels, num_classes, options)
        for site in sites[:-1]
    }
    last = sites[-1]
    heads[last.endpoint.name] = last_exit.last_head(survey, last, stages, num_classes, options)
    for head in heads.values():
        head.to(*placement(backbone))
    net = OccamNet(backbone, stages, heads, options)
    net.training = model.training
    net.exits.train(model.training)
    net.ledger.train(model.training)

    detached = ["exits.0"] if detach_first_exit else []
    detached += [f"exits.{j}.gate" for j in range(len(heads)) if detach_gates]
    net.gradient_stops = dict.fromkeys(detached, True)
    net.detach_early_exits(trained and keep_head is not False)
    if keep_head is None:
        if stages.keeps_classifier:
            last_exit.move_last_layer(net)
        net.register_load_state_dict_pre_hook(last_exit.follow_state_dict)
    return net


def renew_last_head(model: OccamNet, options: HeadOptions) -> None:
    """Build it with these options. A saved model's may not be those that `wrap` would choose."""
    old: Any = model.exits[-1]
    model._head_options = options
    head = ExitHead(old.widths[0], model.num_classes, options, is_last=True)
    model.exits[-1] = head.to(*placement(old)).train(old.training)


def use_linear_heads(model: OccamNet, deviations: bool = True) -> list[Any]:
    """Put fresh ones in place of the model's heads, but for a classifier that `wrap` kept."""
    options = model._head_options = replace(model._head_options, linear=True, deviations=deviations)
    heads, num_classes = [], model.num_classes
    for j in range(len(model.exits) - model.cut.keeps_classifier):
        old: Any = model.exits[j]
        head = make_head(old.widths[0], num_classes, options, is_last=j == len(model.exits) - 1)
        model.exits[j] = head.to(*placement(old)).train(old.training)
        heads.append(head)
    update_hooks(model, model.gradient_stops)
    model.shut_exits()
    return heads
