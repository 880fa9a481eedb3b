"""Turn a model into an OccamNet, whose last exit is its own classifier or a new head."""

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

from occamnets._common.probe import (
    agree,
    answers_in,
    check_single_label,
    classifier_of,
    logits_of,
    noise,
    placement,
    probing,
    tensors_in,
)
from occamnets.backbone.cut import cut, restore
from occamnets.backbone.stage import Carried, Cut
from occamnets.backbone.survey import Site, Survey, default_sites, is_trained, private_copy
from occamnets.model.edits import resize_classifier
from occamnets.model.head import (
    ExitHead,
    HeadOptions,
    KeptHead,
    MovedLayer,
    make_head,
    update_hooks,
)
from occamnets.model.net import OccamNet

_COSTLY_SHARE = 0.05  # of the backbone's multiply-adds. ResNet-18's heads are just under it.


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
    """Add early exits to a copy of a model, and return it as an `OccamNet`.

    Examples:
        >>> import timm
        >>> model = wrap(timm.create_model("resnet18", num_classes=6))
        >>> model.exit_names
        ['layer1', 'layer2', 'layer3', 'layer4']

    Exits are numbered from 0, and no image leaves at exit 0, which is used only in training. The
    others are shut until training or `calibrate` opens them. Build the optimiser from the result,
    which shares no parameter with `model`. If `model` has trained weights, the early exits read its
    features but do not train them.

    Args:
        model: An image classifier. Its device, dtype, modes and frozen layers carry over.
        exits: The names of two or more modules after which to put exits, in the order in which they
            run. `endpoints` lists the choices. By default four are chosen.
        num_classes: By default, the width of the model's output. Give 1 for one yes-or-no logit.
        example_input: A batch that the model accepts, if its image size cannot be guessed. Only its
            shape is used.
        keep_head: Whether the last exit is the model's own classifier, so that the result starts
            with the model's answers. By default it is for a trained model, a fresh model gets a new
            head with a skip connection, and `load_state_dict` switches to whichever the state dict
            has. `False` gives the paper's head, which has no skip connection.
        detach_gates: Put a stop-gradient hook on each gate, so that its loss trains no features.
        detach_first_exit: Put one on exit 0, which is trained to be biased.
        min_head_width: A head on `d` channels is `max(d // 4, min_head_width)` channels wide.
        max_head_width: An upper limit on that width, which makes exits cheap on a wide backbone.
        wide_heads: Widen each head's second convolution back to `d`, as the authors' code does.
        gate_width: The number of hidden units in each gate.
    """
    backbone = private_copy(model)
    if min(min_head_width, gate_width) < 1 or (max_head_width is not None and max_head_width < 1):
        raise ValueError("min_head_width, max_head_width and gate_width must be at least 1.")
    survey = Survey(backbone, example_input)
    sites = default_sites(survey) if exits is None else survey.named(exits)
    if keep_head:
        _check_own_classifier(survey, num_classes)
    num_classes = _class_count(survey) if num_classes is None else num_classes
    if num_classes < 1:
        raise ValueError(f"num_classes must be at least 1, not {num_classes}.")
    if keep_head is not False:
        check_single_label(backbone, num_classes)
    _check_ending(survey, sites[-1], bool(keep_head))

    dropout = _classifier_dropout(survey, sites[-1])
    widths = min_head_width, wide_heads, gate_width, max_head_width
    options = HeadOptions(*widths, dropout=dropout, skip=keep_head is None)
    trained, stages = is_trained(backbone), None
    if keep_head is None and trained:
        stages = _cut_keeping_classifier(survey, sites)
    stages = stages or cut(survey, sites, bool(keep_head))
    heads: dict[str, nn.Module] = {}
    for site in sites[:-1]:
        heads[site.endpoint.name] = early = ExitHead(site.endpoint.channels, num_classes, options)
        if trained and stages.keeps_classifier and _is_costly(early, site, survey):
            early.set_strided(True)
    last = sites[-1].endpoint
    heads[last.name] = _last_head(survey, last.channels, stages, num_classes, options)
    for head in heads.values():
        head.to(*placement(backbone))
    net = OccamNet(backbone, stages, heads, options)
    net.training = model.training
    for part in (net.exits, net.exit_policy):
        part.train(model.training)

    detached = ["exits.0"] if detach_first_exit else []
    detached += [f"exits.{j}.gate" for j in range(len(heads)) if detach_gates]
    net.gradient_stops = dict.fromkeys(detached, True)
    net.detach_early_exits(trained and keep_head is not False)
    if keep_head is None:
        if stages.keeps_classifier:
            move_last_layer(net)
        net.register_load_state_dict_pre_hook(follow_state_dict)
    return net


def renew_last_head(model: OccamNet, options: HeadOptions) -> None:
    """Build the last head again with a saved model's options, which may not be `wrap`'s own."""
    model.head_options = options
    _renew_head(model, len(model.exits) - 1)


def use_linear_heads(model: OccamNet, deviations: bool = True) -> list[Any]:
    """Replace every head but a kept classifier with a fresh linear one, and return those."""
    model.head_options = replace(model.head_options, linear=True, deviations=deviations)
    heads = [_renew_head(model, j) for j in range(len(model.exits) - model.cut.keeps_classifier)]
    update_hooks(model, model.gradient_stops)
    model.shut_exits()
    return heads


def move_last_layer(model: OccamNet) -> None:
    """Move the last layer of a kept classifier from the backbone into the last exit."""
    head, (name, layer) = model.exits[-1], classifier_of(model.backbone)
    head.classifier, head.moved_from, head.moved_type = layer.requires_grad_(), name, type(layer)
    model.backbone.set_submodule(name, MovedLayer().train(layer.training))
    if name in (kept := model.cut.kept or ()):
        rest = tuple(each for each in kept if each != name)
        model.cut = replace(model.cut, kept=rest, dropped=(*model.cut.dropped, name))


def change_last_exit(model: OccamNet, keep_head: bool) -> None:
    """Swap the model's own classifier for a new head, or the reverse. New weights are untrained."""
    old, backbone, before = model.exits[-1], model.backbone, list(model.parameters())
    assert model.cut.removed is not None
    if not keep_head:
        backbone.set_submodule(old.moved_from, old.classifier)
    with torch.inference_mode(False), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `wrap` has given them
        restore(backbone, model.cut.removed)
        survey = Survey(backbone, torch.empty(1, *model.cut.image_shape, device="meta"))
        sites = survey.named(model.exit_names)
        model.cut = cut(survey, sites, keep_head)
        model.exit_policy.keeps_classifier, channels = keep_head, sites[-1].endpoint.channels
        head = _last_head(survey, channels, model.cut, model.num_classes, model.head_options)
        model.exits[-1] = head.to(*placement(backbone)).train(old.training)
        if keep_head:
            move_last_layer(model)
    model.detach_early_exits(keep_head)
    _update_optimizers(before, list(model.parameters()))


def follow_state_dict(model: OccamNet, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Before a state dict loads, give the model the kind of last exit that the dict has."""
    head = f"{prefix}exits.{len(model.exits) - 1}."
    has_head = f"{head}gate.0.weight" in state and f"{head}classifier.weight" in state
    kept = not any(key.startswith(f"{head}conv1.") for key in state)
    if has_head and not model.head_options.linear and kept != model.cut.keeps_classifier:
        change_last_exit(model, kept)


def _renew_head(model: OccamNet, j: int) -> nn.Module:
    old, is_last = model.exits[j], j == len(model.exits) - 1
    head = make_head(old.widths[0], model.num_classes, model.head_options, is_last)
    model.exits[j] = head.to(*placement(old)).train(old.training)
    return head


def _is_costly(head: ExitHead, site: Site, survey: Survey) -> bool:
    """Whether a head adds too much to the backbone's work, on a map large enough to halve."""
    height, width = site.map_size
    macs = height * width * (head.conv1.weight.numel() + head.conv2.weight.numel())
    return min(height, width) >= 4 and macs > _COSTLY_SHARE * survey.macs


def _last_head(
    survey: Survey, channels: int, stages: Cut, num_classes: int, options: HeadOptions
) -> nn.Module:
    if not stages.keeps_classifier:
        return ExitHead(channels, num_classes, options, is_last=True)
    if _class_count(survey) != num_classes:
        resize_classifier(survey.model, num_classes)
    return KeptHead(channels, options, _find_linear_layer(survey.model, stages))


def _find_linear_layer(backbone: nn.Module, stages: Cut) -> str | None:
    """Name the last layer if it reads the plain mean of the last map, and so gives class maps."""
    try:
        name, layer = classifier_of(backbone)
    except ValueError:
        return None
    calls: list[tuple[Tensor, Tensor]] = []

    def keep(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        calls.append((tensors_in((args, kwargs))[0], output.clone()))

    with probing(backbone), layer.register_forward_hook(keep, with_kwargs=True):
        carried: Carried = (noise(backbone, stages.image_shape),)
        for stage in stages.eval:
            feature_map, carried = stage(backbone, carried, stages.image_shape[1:])
    expected = (feature_map.mean(dim=(2, 3)), carried[0])
    return name if calls and all(map(agree, calls[-1], expected)) else None


def _update_optimizers(before: list[nn.Parameter], after: list[nn.Parameter]) -> None:
    """Swap the parameters in live optimisers too, since a script builds one before it resumes."""
    gone, new = set(before) - set(after), set(after) - set(before)
    position = {parameter: i for i, parameter in enumerate(after)}
    for optimizer in (each for each in gc.get_objects() if issubclass(type(each), Optimizer)):
        groups = [g["params"] for g in vars(optimizer).get("param_groups", ())]
        if not (groups := [group for group in groups if gone.intersection(group)]):
            continue
        # Scripts keep vectors in another group than matrices, to spare them the weight decay.
        homes = {p.ndim > 1: group for group in groups for p in gone.intersection(group)}
        for parameter in new:
            homes.get(parameter.ndim > 1, groups[0]).append(parameter)
        for group in groups:
            staying = (parameter for parameter in group if parameter not in gone)
            group[:] = sorted(staying, key=lambda p: position.get(p, len(after)))
        for parameter in gone:
            optimizer.state.pop(parameter, None)


def _class_count(survey: Survey) -> int:
    widths = {answer.shape[1] for answer in _answers(survey) if answer.ndim == 2}
    if _is_headless(survey.model) or len(widths) != 1:
        raise ValueError(
            f"{survey.name} does not return just (batch, classes) logits, so its class count "
            "is unknown. Pass num_classes=."
        )
    return widths.pop()


def _check_own_classifier(survey: Survey, num_classes: int | None) -> None:
    if not _has_classifier(survey):
        raise ValueError(
            f"{survey.name} does not return just (batch, classes) logits, so it has no classifier "
            "to keep. Drop keep_head=True."
        )
    if num_classes not in (None, own := _class_count(survey)):
        raise ValueError(
            f"{survey.name}'s own classifier has {own} classes, not {num_classes}. Drop "
            "num_classes= to keep it, or keep_head=True to replace it."
        )


def _cut_keeping_classifier(survey: Survey, sites: Sequence[Site]) -> Cut | None:
    """Cut the model with its classifier if that ends in a linear layer, or else return None."""
    if not _has_classifier(survey):
        return None
    model, given = survey.model, []
    with suppress(ValueError):
        _, layer = classifier_of(model)
        with probing(model), layer.register_forward_hook(lambda *a: given.append(a[2].clone())):
            logits = logits_of(model(noise(model, survey.recording.image_shape)))
        gives_logits = len(given) == 1 and isinstance(logits, Tensor) and given[0].equal(logits)
        if gives_logits and isinstance(layer, nn.Linear):
            return cut(survey, sites, keep_classifier=True)
    return None


def _classifier_dropout(survey: Survey, last: Site) -> float:
    """The rate of the model's last dropout, if that comes after the last exit, or else 0."""
    model, calls = survey.model, _DropoutCalls()
    endpoint = model.get_submodule(last.endpoint.name)
    with probing(model), endpoint.register_forward_hook(lambda *_: calls.rates.clear()), calls:
        model(noise(model, survey.recording.image_shape, rows=1))
    return calls.rates[-1] if calls.rates else 0.0


class _DropoutCalls(TorchFunctionMode):
    """Records the rate of each dropout, whether a layer or a bare call, and in eval mode too."""

    def __init__(self) -> None:
        super().__init__()
        self.rates: list[float] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.dropout, F.dropout2d):
            self.rates.append(float(kwargs["p"]))
        return func(*args, **(kwargs or {}))


def _check_ending(survey: Survey, last: Site, keep_head: bool) -> None:
    """Warn or raise if the model ends in a softmax or the like, since the exits give logits."""
    name, answers = survey.name, _answers(survey)
    ending = survey.recording.dataflow.ending(answers, after=last.call.ends_at)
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


def _answers(survey: Survey) -> list[Tensor]:
    return tensors_in(answers_in(survey.recording.output))


def _has_classifier(survey: Survey) -> bool:
    return [answer.ndim for answer in _answers(survey)] == [2] and not _is_headless(survey.model)


def _is_headless(model: nn.Module) -> bool:
    return 0 in (getattr(model, "num_classes", None), getattr(model, "num_labels", None))


def _are_probabilities(rows: Tensor) -> bool:
    return not rows.is_meta and bool(
        rows.min() >= 0 and (rows.float().sum(1) - 1).abs().max() < 0.01
    )
