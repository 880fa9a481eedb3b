"""Choose by cross-validation which remedies for a shortcut a refit uses, and fit with them."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.answers import top_class
from occamnets._common.inputs import Column, group_names, numbered
from occamnets.debias.features import FrozenFeatures
from occamnets.debias.linear_probe import (
    DECAYS,
    FEW,
    LinearProbe,
    Targets,
    find_originals,
    fit_probe,
)
from occamnets.debias.reader import parts_of
from occamnets.debias.shortcut import FoundGroups, cell_counts
from occamnets.debias.style_augmentation import Restyled

_MANY = 200  # images against the shortcut; with fewer, the loss chooses a decay more reliably
_RESTYLED_SHARE = 0.75  # their total weight beside the training images', at a strength of 1
_PSEUDO_COUNT = 0.5  # added to each class in each group, for logit adjustment
_SHARPNESS = 8  # of the sigmoid that turns a margin into a soft accuracy
_OVERALL_SHARE = 0.25  # of a score, or a chance gain on a few images would outweigh any loss


class Plan(NamedTuple):
    """The remedies that a fit uses. With none, it is an ordinary fit."""

    adjusted: bool = False  # logit adjustment and group reweighting
    balanced: bool = False  # a balanced set joins the training images
    restyled: bool = False  # style augmentation
    focused: bool = False  # activation-weighted pooling at the last exit


class Selection:
    """Fits a model's last layers under different plans, and compares them on held-out folds.

    `sets` are the training images, and then any balanced ones. `given` is `refit`'s `groups`.
    """

    def __init__(
        self, model: nn.Module, sets: list[FrozenFeatures], given: Any, strength: float, seed: int
    ) -> None:
        self._model, self._sets, self._strength = model, sets, strength
        self._groups, self.minority = _read_groups(given, sets[0])
        self.labels = torch.cat([each.labels for each in sets])
        # The sets share their folds, since one may hold copies of the other's images.
        inputs = [each.classifier_input for each in sets]
        originals = find_originals(torch.cat(inputs) if sets[1:] else inputs[0], self.labels)
        targets = Targets.of(originals, self.labels, sets[0].num_classes, seed)
        ends = pairwise(accumulate(map(len, inputs), initial=0))
        self._training, *self._balanced = (targets.take(slice(*each)) for each in ends)

        shape = sets[0].num_classes, int(self._groups.max()) + 1
        self._counts = counts = cell_counts(sets[0].labels, self._groups, *shape)
        # Groups such as "majority" and "minority" do not predict the class.
        guessed, guessed_blind = counts.amax(dim=0).sum(), counts.sum(dim=1).max()
        self._predictive = bool(guessed - guessed_blind > 0.1 * (counts.sum() - guessed_blind))
        # Groups are a cue to work against only if some class leans towards one of them.
        is_likely = given.likely if isinstance(given, FoundGroups) else True
        self._is_cue = is_likely and (self._predictive or bool(self.minority.any()))
        self.adjusts = self._is_cue and strength > 0
        self.has_shortcut = self._is_cue or bool(self._balanced)
        self._restyled: Restyled | None = None
        self._score = _WorstGroup(self.labels, self.minority)
        self._last_fits: dict[Plan, LinearProbe] = {}

    def best(self, against: Tensor, restyled: Restyled | None) -> Plan:
        """Start with every remedy that applies, and drop each that the folds do better without.

        `against` marks the bias-conflicting images among the groups' minority.
        """
        self._restyled, score, minority = restyled, self._score, self.minority
        balanced, is_scored = bool(self._balanced), self.has_shortcut and score.support >= FEW
        focused = is_scored and (self.adjusts or balanced) and self._can_focus()
        plan = Plan(self.adjusts, balanced, restyled is not None, focused)

        def unless_beaten(rival: Plan, score: Callable[[Tensor], float], lead: float) -> Plan:
            scores = [score(self._last_fit(each).held_out) for each in (rival, plan)]
            return rival if scores[0] > scores[1] + lead else plan

        if plan.adjusted and not (self._predictive or self._ordinary_fit_fails_minority()):
            return Plan(balanced=balanced)
        if self._is_cue and is_scored and against.sum() >= FEW:
            # The rest of the minority have their own class's cue, so they favour the shortcut.
            minority, score = against, _WorstGroup(self.labels, against)
        if is_scored:
            # A style covers the object too, so beside restyling, focus has to win clearly.
            lead = -_clear_lead(score.support) * plan.restyled
            plan = unless_beaten(plan._replace(focused=False), score, lead)
        if plan.adjusted and minority.any():
            # These two gain on nearly every shortcut, so chance should not drop them.
            lead = _clear_lead(int(minority.sum()))
            shifted = partial(self._shifted_accuracy, minority)
            plan = unless_beaten(plan._replace(restyled=False), shifted, lead)
            plan = unless_beaten(Plan(balanced=balanced), shifted, lead)
        return plan

    def probes(self, plan: Plan) -> list[LinearProbe]:
        """Fit each exit's classifier. The early exits take the last one's weight decay."""
        (*early, _), targets = self._problem(plan)
        last = self._last_fit(plan)
        return [*(fit_probe(blocks, targets, [last.decay]) for blocks in early), last]

    def _last_fit(self, plan: Plan) -> LinearProbe:
        if plan not in self._last_fits:
            inputs, targets = self._problem(plan)
            # Decay favours the plainest cue, and without a remedy the folds do not show the cost.
            least_only = self._is_cue and not (self.adjusts or self._balanced)
            score = self._score if self.has_shortcut and self._score.support >= _MANY else None
            decays = DECAYS[-1:] if least_only else DECAYS
            self._last_fits[plan] = fit_probe(inputs[-1], targets, decays, score)
        return self._last_fits[plan]

    def _problem(self, plan: Plan) -> tuple[list[tuple[Tensor, ...]], Targets]:
        """Give each exit's blocks of features, and their targets.

        A plan without the balanced images gives them no weight, so that they are still scored.
        """
        training, balanced, sets = self._training, self._balanced, list(self._sets)
        if plan.adjusted:
            training, balanced = self._adjusted(), [each.class_balanced() for each in balanced]
        shares = [(training, 1.0), *((each, float(plan.balanced)) for each in balanced)]
        if self._restyled and plan.restyled:
            sets.append(self._restyled.features)
            copies = self._restyled.targets(self._training, training.weights)
            shares.append((copies, _RESTYLED_SHARE * self._strength))
        parts = [t._replace(weights=share * t.weights / t.weights.sum()) for t, share in shares]
        inputs = (each.exit_inputs(self._model, plan.focused) for each in sets)
        return list(zip(*inputs, strict=True)), Targets(*map(torch.cat, zip(*parts, strict=True)))

    def _adjusted(self) -> Targets:
        """Weight the training images by group, and adjust their logits if classes share groups."""
        targets, counts, groups = self._training, self._counts, self._groups
        sizes = counts[targets.labels, groups].float()
        if not (self._predictive and ((counts > 0).sum(dim=0) > 1).any()):
            return targets._replace(weights=sizes**-self._strength)
        # Weights alone leave the fit to a few images, and offsets alone cost more on familiar ones.
        half, log_priors = self._strength / 2, (counts + _PSEUDO_COUNT).log().log_softmax(dim=0)
        return targets._replace(weights=sizes**-half, offsets=half * log_priors.T[groups])

    def _can_focus(self) -> bool:
        """Focus needs a last head that the refit builds, and features that older pickles lack."""
        return not parts_of(self._model).trained_heads and all(
            each.focused_width > 0 and not each.keeps_classifier(self._model) for each in self._sets
        )

    def _right(self, logits: Tensor) -> Tensor:
        return (top_class(logits[: len(self._training.labels)]) == self._training.labels).float()

    def _ordinary_fit_fails_minority(self) -> bool:
        right, minority = self._right(self._last_fit(Plan()).held_out), self.minority
        gap = right[~minority].mean() - right[minority].mean()
        return bool(gap > 2 * _clear_lead(int(minority.sum())))

    def _shifted_accuracy(self, minority: Tensor, logits: Tensor) -> float:
        """Score mostly by the estimated accuracy on data in which groups do not predict classes.

        If the minority images are only mislabelled, no fit can raise this score.
        """
        right, (labels, weights, *_) = self._right(logits), self._training.class_balanced()
        usual = (right * weights)[~minority].sum() / weights[~minority].sum()
        rare = (right * weights)[minority].sum() / weights[minority].sum()
        # Estimate how many minority groups a class has, from how often two images share one.
        num_groups = self._counts.shape[1]
        cells = (labels * num_groups + self._groups)[minority]
        others = (_equal_pairs(labels[minority]) + num_groups - 1) / (_equal_pairs(cells) + 1)
        shifted = (usual + others * rare) / (1 + others)
        return float(torch.lerp(shifted, right.mean(), _OVERALL_SHARE))


class _WorstGroup:
    """Scores held-out logits mostly by the worst group's accuracy.

    A class has three groups: its training images with the shortcut, those `against` it, and its
    balanced images, which come last in `labels`. `support` counts the last two kinds.
    """

    def __init__(self, labels: Tensor, against: Tensor) -> None:
        kinds = torch.cat([against.long(), torch.full((len(labels) - len(against),), 2)])
        groups = 3 * (1 + labels) + kinds
        for pooled in (kinds, kinds.clamp(max=1)):  # small groups are merged across classes
            groups = groups.where(groups.bincount()[groups] >= FEW, pooled)
        self._labels, self._groups, self.support = labels, groups, int((kinds > 0).sum())

    def __call__(self, logits: Tensor) -> float:
        logits, own = logits[: len(self._labels)], self._labels[:, None]
        leads = logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).amax(dim=1)
        # A near miss counts in part, which steadies the choice.
        right = (_SHARPNESS * leads / leads.abs().mean().clamp(min=1e-12)).sigmoid()
        # Pad small groups with right answers, so that a few images cannot be the worst group.
        sizes = self._groups.bincount()
        extra = (FEW - sizes).clamp(min=0)
        worst = ((self._groups.bincount(right) + extra) / (sizes + extra)).min()
        return float(torch.lerp(worst, right.mean(), _OVERALL_SHARE))


def _read_groups(given: Column | FoundGroups, features: FrozenFeatures) -> tuple[Tensor, Tensor]:
    """Give each image's group number, and whether that group is a minority in its class."""
    labels = features.labels
    if isinstance(given, FoundGroups):
        if not given.labels.equal(labels):
            raise ValueError("These groups were found on other images, or in another order.")
        # The fit gains from every image whose group is not its class, even an ambiguous one.
        return given.groups, given.groups != labels
    numbers, names = numbered(group_names(given))
    if len(numbers) != len(labels) or (numbers < 0).any() or len(names) == len(labels) > 1:
        raise ValueError(
            f"groups must hold a name or a whole number for each of the {len(labels):,} images, "
            f"which several share. It has {int((numbers >= 0).sum()):,}, such as {names[:3]}."
        )
    counts = cell_counts(labels, numbers, features.num_classes, len(names))
    return numbers, 2 * counts[labels, numbers] <= counts.amax(dim=1)[labels]


def _clear_lead(images: int) -> float:
    """The least gain in accuracy that counts: about a standard error, and at least 3 points."""
    return max(0.25 / math.sqrt(images), 0.03)


def _equal_pairs(values: Tensor) -> int:
    counts = values.unique(return_counts=True)[1]
    return int((counts * (counts - 1)).sum()) // 2
