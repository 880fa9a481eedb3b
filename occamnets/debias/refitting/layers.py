"""The layers that a refit gives a model: a classifier for each exit, and the gates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from occamnets._common.answers import NEVER, gate_probability, margin_logit, margin_of
from occamnets._common.probe import agree, placement
from occamnets.debias.features import FOCUS, own_classifier, trained_heads
from occamnets.debias.refitting.frozen import FrozenFeatures
from occamnets.debias.refitting.linear import Fitted
from occamnets.debias.refitting.task import originals_of
from occamnets.model.net import OccamNet
from occamnets.model.wrap import change_last_exit, use_linear_heads
from occamnets.risk.control import RiskController, RiskTarget
from occamnets.risk.observations import Observations
from occamnets.risk.thresholds import Costs


class Answers(NamedTuple):
    classes: Tensor  # (N,)
    exits: Tensor  # (N,); 0 for a plain model


class LastLayers(NamedTuple):
    """A plain model counts as one exit."""

    classifiers: Sequence[Fitted]
    least_margins: Sequence[float]  # of the top logit, for an image to leave at each exit
    shut: bool = False  # whether the early exits may take a shortcut, and must stay so
    focused: bool = False

    @classmethod
    def gated(
        cls,
        classifiers: Sequence[Fitted],
        model: nn.Module,
        features: FrozenFeatures,
        shortcut: bool,
    ) -> LastLayers:
        """With gates that keep `calibrate`'s promise, or let as many leave as trained heads did.

        With a shortcut, new heads are shut: on training images, one that takes it looks right.
        """
        margins, heads = torch.full((len(classifiers),), torch.inf), trained_heads(model)
        if heads:
            margins = _as_open_as(cast(OccamNet, model), classifiers, features)
        elif not shortcut and len(classifiers) > 2:
            margins = _as_open_as_is_safe(classifiers, features)
        return cls(classifiers, [*margins[:-1].tolist(), 0.0], shortcut and not heads)

    def _route(self, exit_logits: Sequence[Tensor]) -> Answers:
        leaves = [
            margin_of(z) >= least for z, least in zip(exit_logits, self.least_margins, strict=True)
        ]
        exits = torch.stack(leaves, dim=1).byte().argmax(dim=1)
        answers = torch.stack([logits.argmax(dim=1) for logits in exit_logits], dim=1)
        return Answers(answers.take_along_dim(exits[:, None], dim=1)[:, 0], exits)

    def held_out(self, images: int) -> Answers:
        """For the first rows that were fitted, each by the fit that did not see it."""
        return self._route([each.held_out[:images] for each in self.classifiers])

    def answer(self, model: nn.Module, features: FrozenFeatures) -> Answers:
        inputs = inputs_of(model, features, self.focused)
        return self._route([fit(each) for fit, each in zip(self.classifiers, inputs, strict=True)])

    @torch.inference_mode(False)  # or new heads could never be trained or loaded into
    @torch.no_grad()
    def write_to(self, model: nn.Module, features: FrozenFeatures) -> None:
        if _gives_up_classifier(model, features):
            change_last_exit(cast(OccamNet, model), keep_head=False)
        own = own_classifier(model)
        layers: list[Any] = [] if own is None else [own]
        if isinstance(model, OccamNet):
            heads: list[Any] = trained_heads(model) or use_linear_heads(model)
            layers[:0] = [head.classifier for head in heads]
            margins = torch.tensor(self.least_margins)[1:-1]
            model.set_gates((margins / (1 + margins)).nan_to_num(NEVER), read_margin=True)
            model.threshold_floors[1:-1] = NEVER * self.shut
            model.ledger.classes.note_every_class()
            if features.source is not None:
                model.served_shape = features.source.image_shape
            if self.focused:
                heads[-1].focus.fill_(FOCUS)
        for layer, fitted in zip(layers, self.classifiers, strict=True):
            layer.weight.copy_(fitted.weight.reshape(layer.weight.shape))
            layer.bias.copy_(fitted.bias)


def _as_open_as_is_safe(classifiers: Sequence[Fitted], features: FrozenFeatures) -> Tensor:
    images, originals = (
        len(features.labels),
        originals_of(features.classifier_input, features.labels),
    )
    logits = torch.stack([each.held_out[:images] for each in classifiers], dim=1)
    gates = gate_probability(margin_logit(logits)).index_fill(1, torch.tensor(0), torch.nan)
    places = torch.randperm(images, generator=torch.Generator().manual_seed(0)).argsort()
    seen = Observations(gates, logits.argmax(dim=2), None, torch.arange(images))
    seen = seen.by_source(places[originals])  # near copies count once
    chosen = RiskController(seen, Costs.by_depth(len(classifiers)), RiskTarget()).kept()[-1]
    return (chosen / (1 - chosen)).where(chosen < NEVER, torch.inf)


@torch.no_grad()
def _as_open_as(model: OccamNet, classifiers: Sequence[Fitted], features: FrozenFeatures) -> Tensor:
    margins = torch.full((len(classifiers),), torch.inf)
    for j, head in list(enumerate(trained_heads(model)))[1:-1]:
        rows = features.of_heads[j]
        _, gate_logit = head.gated(rows.to(*placement(head))[..., None, None])
        if leaving := int((gate_probability(gate_logit) >= model.thresholds[j]).sum()):
            margins[j] = margin_of(classifiers[j](rows)).topk(leaving).values[-1]
    return margins


def can_focus(model: nn.Module, features: FrozenFeatures) -> bool:
    """Only a last exit that `refit` builds can. Features from an older pickle cannot either."""
    is_new = not (trained_heads(model) or _keeps_classifier(model, features))
    return is_new and features.focused_width > 0


def _keeps_classifier(model: nn.Module, features: FrozenFeatures) -> bool:
    if not isinstance(model, OccamNet):
        return True
    return model.cut.keeps_classifier and not _gives_up_classifier(model, features)


def _gives_up_classifier(model: nn.Module, features: FrozenFeatures) -> bool:
    """One that `wrap` chose to keep stays only if it reads more than the pooled map."""
    if not (isinstance(model, OccamNet) and model.moved_layer):
        return False
    pooled = features.means(list(features.channels)[-1])
    return agree(features.classifier_input[:64], pooled[:64])


def inputs_of(model: nn.Module, features: FrozenFeatures, focused: bool = False) -> list[Tensor]:
    """What each exit's classifier reads."""
    own, is_plain = own_classifier(model), not isinstance(model, OccamNet)
    has_own = _keeps_classifier(model, features)
    if has_own and not features.reads_classifier:
        raise ValueError(
            "The model's logits do not come from one last linear layer with a bias. Refit "
            "occamnets.wrap(model, keep_head=False), which has classifiers of its own."
        )
    fits = is_plain or model.exit_names == list(features.channels)
    inputs = [] if is_plain else [features.means(name) for name in features.channels]
    if has_own:
        assert own is not None
        inputs[-1:] = [features.classifier_input]
        fits = fits and own.weight.shape[:2] == (features.num_classes, inputs[-1].shape[1])
    elif heads := trained_heads(model):
        inputs = list(features.of_heads)
        fits = fits and features.head_widths == tuple(head.widths[1] for head in heads)
    elif focused:
        inputs[-1], fits = features.focused, fits and features.focused_width > 0
    else:
        inputs[-1] = features.means_and_deviations(list(features.channels)[-1])
    if not fits:
        raise ValueError("These FrozenFeatures are another model's. Compute them with this one.")
    return inputs
