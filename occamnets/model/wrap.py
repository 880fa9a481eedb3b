"""Turn a model into an OccamNet."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from occamnets.backbone.copying import private_copy
from occamnets.backbone.cut import cut
from occamnets.backbone.dataflow import tensors_in
from occamnets.backbone.defaults import default_sites
from occamnets.backbone.probe import model_name, placement
from occamnets.backbone.survey import Survey
from occamnets.model.head import ExitHead, HeadOptions
from occamnets.model.hooks import stop_gradient
from occamnets.model.net import OccamNet


def wrap(
    model: nn.Module,
    exits: Sequence[str] | None = None,
    *,
    num_classes: int | None = None,
    example_input: Tensor | None = None,
    detach_gates: bool = True,
    detach_first_exit: bool = True,
    min_head_width: int = 32,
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
        detach_gates: keep the gates' loss from training the features that they read.
        detach_first_exit: keep exit 0, which is trained to be biased, from training the backbone.
        min_head_width: a head on d channels is `max(d // 4, min_head_width)` wide.
        wide_heads: widen each head's second convolution back to d, as the authors' code does.
        gate_width: the hidden units of each gate.
    """
    backbone = private_copy(model)
    if min(min_head_width, gate_width) < 1:
        raise ValueError("min_head_width and gate_width must be at least 1.")
    survey = Survey(backbone, example_input)
    sites = default_sites(survey) if exits is None else survey.named(exits)
    num_classes = _class_count(survey) if num_classes is None else num_classes
    if num_classes < 2:
        raise ValueError(
            f"An OccamNet needs at least two classes, not {num_classes}. For a yes-or-no task, "
            "pass num_classes=2 and use the labels 0 and 1."
        )

    stages = cut(backbone, sites, survey.recording)
    options = HeadOptions(min_head_width, wide_heads, gate_width)
    heads = {
        endpoint.name: ExitHead(endpoint.channels, num_classes, options).to(*placement(backbone))
        for endpoint in (site.endpoint for site in sites)
    }
    net = OccamNet(backbone, stages, heads, options)
    net.training = model.training
    net.exits.train(model.training)

    detached = ["exits.0"] if detach_first_exit else []
    detached += [f"exits.{j}.gate" for j in range(len(heads)) if detach_gates]
    net.stop_gradient_hooks = {name: stop_gradient(net.get_submodule(name)) for name in detached}
    return net


def _class_count(survey: Survey) -> int:
    widths = {out.shape[1] for out in tensors_in(survey.recording.output) if out.ndim == 2}
    headless = getattr(survey.model, "num_classes", None) == 0
    if headless or len(widths) != 1:
        raise ValueError(
            f"{model_name(survey.model)} does not return just (batch, classes) logits, so its "
            "class count is unknown. Pass num_classes=."
        )
    return widths.pop()
