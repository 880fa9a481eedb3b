"""The exit policy: the rule that sets the thresholds from statistics of the training batches.

An exit *loses* an answer when it is wrong and the last exit is right. Each early exit gets the
lowest threshold at which its lost answers stay within a budget. "When an exit opens" in
docs/method.md gives the reasons. E is the number of exits, and C the number of classes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.answers import (
    NEVER,
    class_count,
    class_logits,
    exits_taken,
    full_precision,
    gate_probability,
    margin_logit,
    top_class,
)
from occamnets._common.display import Table
from occamnets._common.inputs import Labels
from occamnets.model.output import OccamOutput

POLICY_KEY = "ledger"  # the policy's name in saved state dicts and pickles

_BUDGET = 0.008  # the accuracy that all early exits together may lose
_BINS = 256  # of gate probability, and of its rank among recent images
_RECENT_IMAGES = 512
_DECAY_POWER = 4  # a batch's weight is the exit's error count at that time, to this power
_MIN_ERROR = 0.025  # an exit that errs less may have memorised its images, so they count less
_MIN_STEPS = 20  # until then a head's BatchNorm gives other results in eval mode
_MAX_RANK = 0.9 * _BINS  # an exit that takes under a tenth of the images costs time
_OUTLIERS = 0.002  # the share of least confident images that never leaves early
_USUAL_ERROR, _MAX_SHORTCUT_FACTOR = 0.25, 30  # of exit 0: see `_shortcut_factor`

_CLASS_BINS = 16  # fewer than `_BINS`, since there may be thousands of classes
_CLASS_ALLOWANCE = 5  # one class may lose this many times the budget
_CLASS_SLACK = 2  # extra answers, or one of many small classes would always fail by chance
_RARE = 0.2  # a class is rare below this fraction of the size of a typical image's class
_ENOUGH_MISTAKES = 200  # a rare class with this many errors has too many images to memorise
_PRIOR_IMAGES = 5  # added to each class, so that none looks small by chance in the first batches
_OVERDUE = 12  # expected images that a class has missed; by chance, about once in e^12 steps
_NAMED_CLASSES = 5
_FIGURES = ("threshold", "share", "cost")


class ExitPolicy(nn.Module):
    """Counts the answers that each exit loses in training, and derives thresholds from the counts.

    Accuracy on training images overstates accuracy on new ones, which the counts allow for in two
    ways. They decay with each error, not with each step, so an exit that has memorised its images
    gains no more budget. And they are binned by the rank of an image's margin among recent ones.
    Memorising raises the margin at each rank, and with it the threshold.

    `keeps_classifier` says that the last exit is the wrapped model's own classifier, which may know
    classes that this training never shows.
    """

    recent: Tensor  # (3, E, bins): recent images, errors and departures, by gate probability
    lost: Tensor  # (E, bins): lost answers, by rank
    visits: Tensor  # (E,): the number of images that the budget is a share of
    mistakes: Tensor  # (E,): errors in all of training
    steps: Tensor

    def __init__(self, num_exits: int, num_classes: int, keeps_classifier: bool) -> None:
        super().__init__()
        self.keeps_classifier = keeps_classifier
        binned, each = (num_exits, _BINS), (num_exits,)
        _add_counters(self, recent=(3, *binned), lost=binned, steps=(), visits=each, mistakes=each)
        self.classes = ClassCounts(num_exits, class_count(num_classes))

    @torch.no_grad()
    def count(
        self,
        output: OccamOutput,
        labels: Labels,
        thresholds: Tensor,
        process_groups: Iterable[Any],
        has_dropout: bool,
    ) -> Tensor:
        """Count a batch that was routed by `thresholds`, and return the new ones.

        The batches of the other ranks in `process_groups` are counted too. Nothing is read back
        from the device.
        """
        logits = full_precision(output.exit_logits)
        logits = class_logits(_without_dropout(output, logits) if has_dropout else logits)
        _, num_exits, num_classes = logits.shape
        answers, probability = top_class(logits), gate_probability(margin_logit(logits))
        if labels.soft:  # an answer is worth its share of a mixed label
            wrong = labels.target.amax(dim=1, keepdim=True) - labels.target.gather(1, answers)
        else:
            wrong = (answers != labels.target[:, None]).float()
        lost = weighted = wrong - wrong[:, -1:]
        if self.keeps_classifier:
            # A new head can memorise faster than that classifier, so its corrections do not count.
            lost = lost.clamp(min=0)
            # Or the whole budget would be spent on the few images that go against a shortcut.
            weighted = lost * (1 + wrong[:, :1] * (self._shortcut_factor() - 1))
        class_weights = self.classes.weights()[labels.classes, None]
        weighted = weighted.where(weighted < 0, weighted * class_weights)
        exits = torch.arange(num_exits, device=logits.device)
        left = exits_taken(probability, thresholds)[:, None] == exits
        counted = (labels.counted & logits.sum(dim=(1, 2)).isfinite())[:, None]
        amounts = torch.stack([lost, torch.ones_like(lost), wrong, left, weighted])
        amounts = amounts.where(counted, 0).float().transpose(1, 2)

        bins = (probability.T * _BINS).nan_to_num().long().clamp(0, _BINS - 1)
        class_ranks = self._ranks()[0].gather(1, bins) // (_BINS // _CLASS_BINS)
        class_bins = labels.classes * _CLASS_BINS + class_ranks
        overall = _histogram(amounts[1:], bins, _BINS)
        by_class = _histogram(amounts[:3], class_bins, num_classes * _CLASS_BINS)
        for group in process_groups:
            dist.all_reduce(both := torch.cat([overall.flatten(), by_class.flatten()]), group=group)
            first, second = both.split([overall.numel(), by_class.numel()])
            overall, by_class = first.view_as(overall), second.view_as(by_class)

        images, mistakes = overall[:2].sum(dim=2)
        self.recent.mul_((images[:, None] / -_RECENT_IMAGES).exp()).add_(overall[:3])
        recent_images, recent_mistakes = self.recent[:2].sum(dim=2)
        error = recent_mistakes / recent_images.clamp(min=1)
        earlier = self.mistakes + 1
        decay = (earlier / (earlier + mistakes)) ** _DECAY_POWER
        ranks, cumulative = self._ranks()
        self.lost.copy_((self.lost * decay[:, None]).scatter_add(1, ranks, overall[3]))
        self.visits.mul_(decay).addcmul_(images, (error / _MIN_ERROR).clamp(max=1))
        self.mistakes.add_(mistakes)
        self.steps.add_(1)
        self.classes.add(by_class.unflatten(2, (num_classes, _CLASS_BINS)), decay)
        return self._thresholds(ranks, cumulative)

    def thresholds(self) -> Tensor:
        """The lowest threshold that keeps each exit within its budget, overall and by class."""
        return self._thresholds(*self._ranks())

    def _thresholds(self, ranks: Tensor, cumulative: Tensor) -> Tensor:
        overall, by_class = self._first_safe_ranks()
        first_rank = overall.maximum(by_class.amax(dim=1))
        stays = (ranks < first_rank[:, None]) | (cumulative < _OUTLIERS)
        is_open = (first_rank <= _MAX_RANK) & ~self.classes.rare(self.keeps_classifier).any(dim=1)
        is_open &= self.classes.mixed_steps >= _MIN_STEPS
        return (stays.sum(dim=1) / _BINS).where(is_open, NEVER).float()

    def unknown_classes(self) -> Tensor:
        """An `(E, C)` mask of the classes that each exit has seen too seldom, or not lately."""
        return self.classes.rare(self.keeps_classifier) | self.classes.overdue()

    def assume_all_classes_known(self) -> None:
        """Record that the model has learnt every class, in training that was not counted here."""
        self.classes.shown.data.clamp_(min=1e-6)  # above zero, and too small to change any share

    def metrics(self, names: Sequence[str], thresholds: Tensor) -> dict[str, float]:
        """Compute `OccamNet.exit_metrics` for a model with these exits and thresholds."""
        columns = {"threshold": thresholds[1:-1]}
        # The shares and costs hold only for the policy's own thresholds.
        if self.steps > 0 and thresholds[1:-1].equal((own := self.thresholds())[1:-1]):
            left = self.recent[2, 1:].sum(dim=1)
            columns |= {"share": left / left.sum().clamp(min=1), "cost": self._costs(own)[1:]}
        return {
            f"exit_{kind}/{name}": value
            for kind, column in columns.items()
            for name, value in zip(names[1:], column.tolist(), strict=False)
        }

    def summary(self, names: Sequence[str], thresholds: Tensor, floors: Tensor) -> str:
        """Format the table of `OccamNet.summary`."""
        if thresholds.is_meta:
            return "The thresholds are on the meta device."
        figures, rows = self.metrics(names, thresholds), list[tuple[str, ...]]()
        is_current = f"exit_share/{names[-1]}" in figures
        header = ("exit", "after", "threshold", *is_current * ("share", "points lost"))
        shut: dict[str, list[str]] = {}  # the exits that are shut for each reason
        for j, name in enumerate(names[1:], start=1):
            threshold, share, cost = (figures.get(f"exit_{kind}/{name}", 0) for kind in _FIGURES)
            state, points = f"{threshold:.3f}", f"{round(100 * cost, 1) + 0:.1f}"
            if j == len(names) - 1:
                state, points = "last", ""
            elif threshold > 1:
                state = "shut"
                why = "refit found a shortcut that it may use" if floors[j] else self._why_shut(j)
                shut.setdefault(why, []).append(f"{j} ({name})")
            rows.append((str(j), name, state, f"{share:.0%}", points)[: len(header)])
        lines = [str(Table(header, rows, name_columns=2))]
        lines += is_current * [
            "Shares and accuracy points are estimated on recent training images."
        ]
        lines += [f"Shut at exit {', '.join(exits)}: {why}." for why, exits in shut.items()]
        return "\n".join(lines)

    def _why_shut(self, exit: int) -> str:
        classes = self.classes
        if self.thresholds()[exit] <= 1:
            return "calibrate or your code shut it"
        if self.steps == 0 or classes.shown.sum() < 1:
            return "it has not yet been trained with OccamLoss() or calibrated"
        if (rare := classes.rare(self.keeps_classifier)[exit]).any():
            return f"training seldom or never showed {named_classes(rare)}, which it may not know"
        if classes.mixed_steps < self.steps.clamp(max=_MIN_STEPS):
            missing = named_classes(late) if (late := classes.overdue()).any() else "some classes"
            return f"recent batches lacked {missing}. Shuffle them, and train on every class"
        if self.steps < _MIN_STEPS:
            return f"it has trained for fewer than {_MIN_STEPS} steps"
        if self._budget()[exit] < 1:
            return "it has seen too few images, or has memorised them"
        overall, by_class = self._first_safe_ranks()
        if overall[exit] > _MAX_RANK:
            return "it loses too much accuracy, even on the images that it is most confident of"
        return f"it loses too much accuracy in {named_classes(by_class[exit] > _MAX_RANK)}"

    def _costs(self, thresholds: Tensor) -> Tensor:
        """Estimate the accuracy that each exit loses at its threshold."""
        first_bin = (thresholds * _BINS).long()[:, None]
        first_rank = self._ranks()[0].gather(1, first_bin.clamp(max=_BINS - 1))
        lost = _from_each_rank_up(self.lost).gather(1, first_rank).where(first_bin < _BINS, 0)
        return lost[:, 0] / self.visits.clamp(min=1)

    def _budget(self) -> Tensor:
        """The number of answers that each exit may lose.

        The early exits get equal parts. But in a model that learns a shortcut from scratch, exit 1
        is the least biased, so it takes over most of the others' parts.
        """
        early = max(len(self.lost) - 2, 1)
        parts = torch.full_like(self.visits, _BUDGET / early)
        if not self.keeps_classifier:
            parts = parts / self._shortcut_factor()
            parts[1] += _BUDGET - early * parts[0]
        return parts * self.visits

    def _first_safe_ranks(self) -> tuple[Tensor, Tensor]:
        """The lowest rank from which images may leave: `(E,)` overall, and `(E, C)` by class."""
        budget = self._budget()[:, None]
        # The count is noisy, so hold back one answer, or a standard error where corrections count.
        overall = budget - (1 if self.keeps_classifier else budget.sqrt().clamp(min=1))
        by_class = _CLASS_ALLOWANCE * budget * self.classes.shares() + _CLASS_SLACK
        return (
            _first_rank_within(overall, self.lost),
            _first_rank_within(by_class[..., None], self.classes.lost),
        )

    def _shortcut_factor(self) -> Tensor:
        """This is 1 on ordinary data, and more if exit 0 seldom errs, a sign of a shortcut."""
        images, mistakes = self.recent[:2, 0].sum(dim=1) + 1
        return (_USUAL_ERROR * images / mistakes).square().clamp(1, _MAX_SHORTCUT_FACTOR)

    def _ranks(self) -> tuple[Tensor, Tensor]:
        """Each bin's rank among recent images, from 0 to `_BINS - 1`, and their share up to it."""
        shares = self.recent[0] / self.recent[0].sum(dim=1, keepdim=True).clamp(min=1e-6)
        cumulative = shares.cumsum(dim=1)
        return (cumulative.sub(shares, alpha=0.5) * _BINS).long().clamp(0, _BINS - 1), cumulative

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        own = self.classes.shown
        if state.get(f"{prefix}classes.shown", own).shape != own.shape:
            # A checkpoint for other classes, loaded without its classifiers: start counting again.
            state |= {prefix + name: torch.zeros_like(each) for name, each in self.named_buffers()}
        super()._load_from_state_dict(state, prefix, *args)


class ClassCounts(nn.Module):
    """The exit policy's statistics for each class."""

    shown: Tensor  # (C,): images in all of training
    waited: Tensor  # (C,): images seen since the last batch that had the class
    mistakes: Tensor  # (E, C): errors in all of training
    lost: Tensor  # (E, C, class bins): lost answers, by rank
    mixed_steps: Tensor  # steps since any class was overdue

    def __init__(self, num_exits: int, num_classes: int) -> None:
        super().__init__()
        each, by_exit = (num_classes,), (num_exits, num_classes)
        lost = (*by_exit, _CLASS_BINS)
        _add_counters(self, shown=each, waited=each, mistakes=by_exit, lost=lost, mixed_steps=())

    def add(self, counts: Tensor, decay: Tensor) -> None:
        """Decay each exit's lost answers, then add a batch's lost answers, images and errors."""
        shown, mistakes = counts[1:].sum(dim=3)
        self.shown.add_(shown[0])
        self.waited.add_(shown[0].sum()).mul_(shown[0] == 0)
        self.mistakes.add_(mistakes)
        self.lost.mul_(decay[:, None, None]).add_(counts[0])
        self.mixed_steps.add_(1).masked_fill_(self.overdue().any(), 0)

    def shares(self) -> Tensor:
        return self.shown / self.shown.sum().clamp(min=1)

    def weights(self) -> Tensor:
        """The weight of a lost answer in each class, which is higher in small classes.

        The ratio of sizes is squared, since a small class is also memorised sooner.
        """
        shown = self.shown + _PRIOR_IMAGES
        return (_typical(shown) / shown).clamp(1, 1 / _RARE).square()

    def rare(self, even_if_never_shown: bool) -> Tensor:
        """An `(E, C)` mask of the classes that an exit may have only memorised, or never seen."""
        is_rare = (self.shown < _RARE * _typical(self.shown)) & (self.mistakes < _ENOUGH_MISTAKES)
        return is_rare if even_if_never_shown else is_rare & (self.shown > 0)

    def overdue(self) -> Tensor:
        """A `(C,)` mask of the classes that have been absent for longer than chance explains.

        The batches are then sorted by class, or training has moved on to some classes only.
        """
        return self.waited * self.shares() > _OVERDUE + math.log(len(self.shown))


def named_classes(is_listed: Tensor) -> str:
    """Put a `(C,)` mask into words, such as "classes 3, 4"."""
    numbers = is_listed.nonzero()[:, 0].tolist()
    listed = ", ".join(map(str, numbers[:_NAMED_CLASSES]))
    if len(numbers) > _NAMED_CLASSES:
        return f"{len(numbers):,} classes ({listed}, ...)"
    return f"class{'es' * (len(numbers) > 1)} {listed}"


def history_of(thresholds: Tensor) -> Tensor:
    """Three rows from which `correct_average` can repair a moving average of the thresholds.

    A shut exit has the threshold 2, so the plain average of an exit that is sometimes shut lets no
    image leave. These do average well: whether the exit is open, its threshold if so, and the
    threshold as written, which tells an average from a value that someone has set since.
    """
    is_open = thresholds <= 1
    return torch.stack([is_open.float(), thresholds * is_open, thresholds])


def correct_average(thresholds: Tensor, history: Tensor) -> None:
    """Open each exit that was open most of the time, at its mean threshold while it was."""
    open_share, total, written = history.data
    is_averaged = (open_share > 0) & (open_share < 1) & ((thresholds - written).abs() < 1e-4)
    if is_averaged.any():
        corrected = (total / open_share).where(open_share > 0.5, NEVER)
        for each in (thresholds.data, written):
            each.copy_(corrected.where(is_averaged, each))


def _without_dropout(output: OccamOutput, logits: Tensor) -> Tensor:
    """Recompute the last exit's logits, since its dropout would make the others look better."""
    weight, bias = output.class_weights[-1][0], output.class_biases[-1][0]
    if weight.shape[0] == 0:  # it has no class maps to take the logits from
        return logits
    pooled = output.features[-1].mean(dim=(2, 3))
    last = F.linear(*(each.detach().to(logits) for each in (pooled, weight, bias)))
    return torch.cat([logits[:, :-1], last[:, None].to(logits)], dim=1)


def _typical(sizes: Tensor) -> Tensor:
    """The size of a typical image's class."""
    return sizes.dot(sizes) / sizes.sum()


def _add_counters(module: nn.Module, **shapes: tuple[int, ...]) -> None:
    for name, shape in shapes.items():
        module.register_buffer(name, torch.zeros(shape, dtype=torch.float32))


def _histogram(amounts: Tensor, bins: Tensor, size: int) -> Tensor:
    """Sum `(K, E, B)` amounts by their `(E, B)` bins, into `(K, E, size)`."""
    sums = amounts.new_zeros(*amounts.shape[:2], size)
    return sums.scatter_add(2, bins.expand_as(amounts), amounts)


def _first_rank_within(allowed: Tensor, lost: Tensor) -> Tensor:
    """The lowest rank, out of `_BINS`, from which up the lost answers never exceed `allowed`."""
    step = _BINS // lost.shape[-1]
    ends = torch.arange(step, _BINS + 1, step, device=lost.device)
    return ((_from_each_rank_up(lost) > allowed) * ends).amax(dim=-1)


def _from_each_rank_up(lost: Tensor) -> Tensor:
    return lost.flip(-1).cumsum(dim=-1).flip(-1)
