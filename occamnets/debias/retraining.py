"""Last-layer retraining: refit a model's classifiers on frozen features, against a shortcut."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.answers import (
    NEVER,
    exit_rates,
    first_met,
    gate_probability,
    margin_logit,
    margin_of,
    top_class,
)
from occamnets._common.display import Table
from occamnets._common.inputs import Column, check_in_order, read_rows
from occamnets._common.probe import check_single_label, placement
from occamnets.debias.features import FrozenFeatures, Images, features_of
from occamnets.debias.linear_probe import FEW, LinearProbe, find_originals
from occamnets.debias.reader import FOCUS, parts_of
from occamnets.debias.selection import Plan, Selection
from occamnets.debias.shortcut import FoundGroups, find_groups
from occamnets.debias.style_augmentation import is_a_style, restyle_images
from occamnets.model.wrap import change_last_exit, use_linear_heads
from occamnets.risk.control import RiskController, RiskTarget
from occamnets.risk.observations import Observations
from occamnets.risk.thresholds import Costs


def refit(
    model: nn.Module,
    batches: Images,
    *,
    groups: Column | FoundGroups | None = None,
    balanced: Images | None = None,
    strength: float = 1.0,
    restyle: bool = True,
    seed: int = 0,
) -> Refitted:
    """Retrain a model's last layers so that they do not rely on a shortcut.

    ```python
    result = debias.refit(model, training_loader)
    print(result)  # held-out accuracy with and without debiasing
    ```

    The model is changed in place, and its backbone stays as it is. Each classifier is fitted with
    logit adjustment: during the fit, what an image's group predicts of its class is added to the
    logits, so that the classifier has to learn the rest. Cross-validation chooses the weight decay,
    and drops the adjustment, style augmentation or activation-weighted pooling if it does not help.

    An OccamNet that was trained with a new last head keeps its heads, and as many images leave
    early as before. Any other OccamNet gets linear heads. Those stay shut if there is a shortcut,
    and otherwise open only as far as they nearly always agree with the last exit.

    Args:
        model: A plain classifier or an OccamNet, ideally with pretrained weights. Its last layers
            need not be trained.
        batches: The training set as batches of `(images, labels)`, not augmented, or its
            `FrozenFeatures`.
        groups: A name or number for each image's spurious attribute, such as its background, in
            order. By default `find_groups` infers them, and nothing is adjusted if it finds no
            shortcut.
        balanced: More labelled images, in which that attribute does not predict the class. Even a
            few for each class and group help.
        strength: Higher values gain accuracy on bias-conflicting images, and lose it on the others.
            0 is an ordinary fit.
        restyle: If a shallow layer holds the whole shortcut, also fit each image in the colours,
            texture and marks of another class. This reads the batches again, so it needs more than
            a generator.
        seed: The seed for the folds and the styles.
    """
    if not 0 <= strength < math.inf:
        raise ValueError(f"strength must be 0 or more, not {strength}.")
    check_single_label(model)
    if groups is not None:
        check_in_order(batches)
    features = features_of(model, batches, labelled=True)
    features.exit_inputs(model)  # refuses the wrong model before any work
    # Groups that are found on these very rows match them in any order.
    find = partial(find_groups, model, replace(features, in_order=True), seed=seed)
    groups = find() if groups is None else groups
    found = groups if isinstance(groups, FoundGroups) else None
    extra = [] if balanced is None else [features_of(model, balanced, labelled=True)]

    selection, restyled = Selection(model, [features, *extra], groups, strength, seed), None
    against = found.against if found else selection.minority
    if restyle and selection.adjusts and is_a_style(found or find(), selection.minority):
        restyled = restyle_images(model, features, selection.minority, seed)
    plan = selection.best(against, restyled)
    layers = _last_layers(model, features, selection, plan)
    ordinary = _last_layers(model, features, selection, Plan()) if any(plan) else layers
    layers.write_to(model, features)

    labels, num_exits = selection.labels, len(layers.classifiers)
    if absent := features.num_classes - len(labels.unique()):
        warnings.warn(
            f"{absent:,} of the model's {features.num_classes:,} classes have no images here, and "
            "it will no longer answer with those. To keep them, give images of every class.",
            stacklevel=2,
        )
    before, after = (each.held_out(len(labels)) for each in (ordinary, layers))
    return Refitted(
        model,
        found,
        int(against.sum()),
        _accuracies(before.classes == labels, against),
        _accuracies(after.classes == labels, against),
        exit_rates(after.exits[: len(against)], num_exits) if num_exits > 1 else (),
        any(plan),
        plan.restyled,
        layers,
    )


def refit_from_arrays(
    features: Any,
    labels: Any,
    groups: Column | FoundGroups,
    *,
    balanced: tuple[Any, Any] | None = None,
    strength: float = 1.0,
    seed: int = 0,
) -> Refitted:
    """Fit a linear layer that does not rely on a shortcut, on features that you already have.

    Examples:
        >>> features, labels, groups = torch.randn(60, 8), torch.arange(60) % 2, [*"abc"] * 20
        >>> refit_from_arrays(features, labels, groups).model
        Linear(in_features=8, out_features=2, bias=True)

    Args:
        features: The `(N, width)` features of the training images.
        labels: `(N,)` classes, numbered from 0.
        groups: A name or number for each image's spurious attribute, such as its background, or the
            result of `find_groups_from_arrays`.
        balanced: The `(features, labels)` of more images, in which that attribute does not predict
            the class.
        strength: As in `refit`.
        seed: The seed for the folds.
    """
    if groups is None:
        raise ValueError("Give each image's group, or what find_groups_from_arrays gives.")
    if not (balanced is None or (isinstance(balanced, tuple | list) and len(balanced) == 2)):
        raise ValueError("balanced must be a pair: (features, labels).")
    training = FrozenFeatures.from_arrays(features, labels)
    with torch.inference_mode(False):
        layer = nn.utils.skip_init(nn.Linear, training.rows.shape[1], training.num_classes)
    extra = None if balanced is None else FrozenFeatures.from_arrays(*balanced, *layer.weight.shape)
    return refit(
        layer, training, groups=groups, balanced=extra, strength=strength, restyle=False, seed=seed
    )


class Accuracies(NamedTuple):
    """Cross-validated accuracies. Each is None where there are no such images."""

    familiar: float  # on all of the training images
    against: float | None  # on those of them that go against the shortcut
    balanced: float | None


class Answers(NamedTuple):
    classes: Tensor  # (N,)
    exits: Tensor  # (N,); 0 for a plain model


@dataclass(frozen=True)
class Refitted:
    """What `refit` did, and what that gained and cost. It prints as a summary.

    Attributes:
        model: The model that was given, with its new last layers.
        found: The groups that `find_groups` inferred, or None if you gave them.
        against_images: The number of training images that go against the shortcut.
        ordinary: The cross-validated accuracies of a fit without debiasing: `familiar` on all the
            training images, `against` on those against the shortcut, and `balanced`.
        refitted: The same accuracies for the fit that the model now has.
        exit_rates: The share of the training images that leave at each exit, if there are exits.
        adjusted: Whether any debiasing was applied.
        restyled: Whether style augmentation was used.
    """

    model: nn.Module = field(repr=False)
    found: FoundGroups | None
    against_images: int
    ordinary: Accuracies
    refitted: Accuracies
    exit_rates: tuple[float, ...]
    adjusted: bool
    restyled: bool
    _layers: LastLayers = field(repr=False)

    @property
    def focused(self) -> bool:
        """Whether the last exit uses activation-weighted pooling."""
        return self._layers.focused

    def answer(self, batches: Images) -> Answers:
        """Predict the `classes` and `exits` of `batches` of images, or of their features."""
        if isinstance(layer := self.model, nn.Linear):  # it was fitted from arrays
            rows = read_rows(batches, "features", layer.in_features)
            batches = FrozenFeatures(rows, torch.empty(0), {}, layer.out_features)
        inputs = features_of(self.model, batches).exit_inputs(self.model, self.focused)
        pairs = zip(self._layers.classifiers, inputs, strict=True)
        return self._layers.route([classifier(rows) for classifier, rows in pairs])

    def to_dict(self) -> dict[str, Any]:
        found = self.found
        return {
            "shortcut": found
            and {"likely": found.likely, "strength": found.strength, "layer": found.layer},
            "adjusted": self.adjusted,
            "restyled": self.restyled,
            "focused": self.focused,
            "against_images": self.against_images,
            "ordinary": self.ordinary._asdict(),
            "refitted": self.refitted._asdict(),
            "exit_rates": list(self.exit_rates),
        }

    def __str__(self) -> str:
        lines = [str(self.found)] if self.found else []
        if not self.adjusted:
            accuracy = f"{self.refitted.familiar:.1%}"
            return "\n".join(
                [*lines, f"No debiasing was applied. Held-out accuracy is {accuracy}."]
            )
        if self.restyled:
            lines.append("Style augmentation was used: each image also got another class's style.")
        if self.focused:
            lines.append("The last exit uses activation-weighted pooling.")
        names = (
            "All training images",
            f"{self.against_images:,} against the shortcut",
            "The balanced set",
        )
        rows = [
            (name, f"{before:.1%}", f"{after:.1%}")
            for name, before, after in zip(names, self.ordinary, self.refitted, strict=True)
            if before is not None
        ]
        lines.append(str(Table(("Held-out accuracy", "Ordinary fit", "Refitted"), rows)))
        if self.against_images < FEW and self.refitted.balanced is None:
            lines.append(
                f"Under {FEW} images go against the shortcut, so there is little to learn from, "
                "and these figures are rough. A small balanced set would help."
            )
        return "\n".join(lines)


class LastLayers(NamedTuple):
    """A classifier and a gate for each exit. A plain model counts as one exit."""

    classifiers: Sequence[LinearProbe]
    least_margins: Sequence[float]  # of the top logit, for an image to leave at each exit
    shut: bool = False  # whether the early exits may take a shortcut, and so must stay shut
    focused: bool = False

    def route(self, exit_logits: list[Tensor]) -> Answers:
        margins = torch.stack([margin_of(logits) for logits in exit_logits], dim=1)
        classes = torch.stack([top_class(logits) for logits in exit_logits], dim=1)
        exits = first_met(margins, torch.tensor(self.least_margins))
        return Answers(classes.gather(1, exits[:, None])[:, 0], exits)

    def held_out(self, images: int) -> Answers:
        """Route the first rows that were fitted, each by the fit that did not see it."""
        return self.route([each.held_out[:images] for each in self.classifiers])

    @torch.inference_mode(False)  # or new heads could never be trained or loaded into
    @torch.no_grad()
    def write_to(self, model: Any, features: FrozenFeatures) -> None:
        """Overwrite each exit's classifier and gate. A plain model has only the one layer."""
        keeps_classifier, layers = features.keeps_classifier(model), []
        if parts_of(model).exit_names:
            if model.cut.keeps_classifier and not keeps_classifier:
                change_last_exit(model, keep_head=False)
            # Trained heads stay, since their convolutions hold the accuracy.
            heads: list[Any] = [*parts_of(model).trained_heads] or use_linear_heads(model)
            layers = [head.classifier for head in heads]
            margins = torch.tensor(self.least_margins[1:-1])
            model.set_gates((margins / (1 + margins)).nan_to_num(NEVER), read_margin=True)
            model.threshold_floors[1:-1] = NEVER * self.shut
            model.exit_policy.assume_all_classes_known()
            if features.source:
                model.served_shape = features.source.image_shape
            if self.focused:
                heads[-1].focus.fill_(FOCUS)
        if keeps_classifier:
            layers.append(parts_of(model).classifier)
        for layer, probe in zip(layers, self.classifiers, strict=True):
            for own, fitted in ((layer.weight, probe.weight), (layer.bias, probe.bias)):
                # One logit is that of yes less that of no.
                own.copy_((fitted.diff(dim=0) if len(own) == 1 else fitted).reshape(own.shape))


@torch.no_grad()
def _last_layers(
    model: Any, features: FrozenFeatures, selection: Selection, plan: Plan
) -> LastLayers:
    """Fit the classifiers by a plan, and choose the margin at which each exit opens."""
    probes, heads = selection.probes(plan), parts_of(model).trained_heads
    margins = torch.full((len(probes),), torch.inf)
    # On training images, a new head that takes the shortcut would look right.
    shut = selection.has_shortcut and not heads
    for j in range(1, len(heads) - 1):  # trained heads let as many images leave as before
        rows = features.exit_inputs(model)[j]
        _, gate_logit = heads[j].gated(rows.to(*placement(heads[j]))[..., None, None])
        if leaving := int((gate_probability(gate_logit) >= model.thresholds[j]).sum()):
            margins[j] = margin_of(probes[j](rows)).topk(leaving).values[-1]
    if not (heads or shut) and len(probes) > 2:
        margins = _risk_controlled_margins(probes, features)
    return LastLayers(probes, [*margins[:-1].tolist(), 0.0], shut, plan.focused)


def _risk_controlled_margins(probes: Sequence[LinearProbe], features: FrozenFeatures) -> Tensor:
    """Open the exits as far as `calibrate` would by default, on the held-out logits."""
    images = len(features.labels)
    logits = torch.stack([each.held_out[:images] for each in probes], dim=1)
    gates = gate_probability(margin_logit(logits)).index_fill(1, torch.tensor(0), torch.nan)
    places = torch.randperm(images, generator=torch.Generator().manual_seed(0)).argsort()
    originals = find_originals(features.classifier_input, features.labels)
    seen = Observations(gates, top_class(logits), None, torch.arange(images))
    seen = seen.by_source(places[originals])  # near copies count once
    chosen = RiskController(seen, Costs.by_depth(len(probes)), RiskTarget()).kept()[-1]
    return (chosen / (1 - chosen)).where(chosen < NEVER, torch.inf)


def _accuracies(right: Tensor, against: Tensor) -> Accuracies:
    """`right` holds the training images, and then the balanced ones."""
    training, balanced = right.double().tensor_split([len(against)])
    others = (float(each.mean()) if len(each) else None for each in (training[against], balanced))
    return Accuracies(float(training.mean()), *others)
