"""The rule that opens exits during training, from what leaving at each would have cost.

A shut exit has the threshold 2, so the plain average of an exit that is sometimes shut lets no
image leave. Each threshold therefore has a history of three numbers that do average well: whether
the exit is open, its threshold if so, and its threshold as it was written. The last tells an
average from a threshold that somebody has set since.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from occamnets._common.answers import NEVER, exits_taken, gate_probability, margin_logit
from occamnets._common.inputs import Labels

RANKS = 16  # coarser than the ledger's, since there may be thousands of classes
_RARE = 0.2  # of the share of a typical image's class
_ENOUGH_MISTAKES = 200  # on a rare class, which then has too many images to learn by heart
_PRIOR_IMAGES = 5  # of each class, so that chance in the first batches makes none small
_TRACE = 1e-6  # of an image, which is more than none and too little to move a share
_NAMED_CLASSES = 5
_OVERDUE = 12  # missed turns. In shuffled batches, that happens about once in e^12 steps.

_BINS = 256
_BUDGET = 0.008  # of accuracy, for all early exits together
_CLASS_ALLOWANCE = 5  # one class may lose this many times the budget
_CLASS_SLACK = 2  # answers, or among many small classes one would always fail by chance
_RECENT_ROWS = 512
_FADING = 4  # a visit weighs as the exit's mistakes up to then, to this power
_LEAST_ERROR = 0.025  # an exit that errs less may know its images by heart, so they count less
_LEAST_STEPS = 20  # before which a head's BatchNorm answers otherwise in eval mode
_LEAST_SHARE = 0.1  # below which a head costs more time than it saves
_OUTLIERS = 0.002
_COMMON_ERROR, _MOST_RARITY = 0.25, 30


class ClassCounts(nn.Module):
    """The part of a `ExitPolicy` that has an entry for each of C classes."""

    shown: Tensor  # (C,): images in all of training
    waited: Tensor  # (C,): images of other classes since the last batch that had one
    mistakes: Tensor  # (E, C), in all of training
    lost: Tensor  # (E, C, RANKS), fading as the ledger's do
    mixed_steps: Tensor  # since any class was overdue

    def __init__(self, num_exits: int, num_classes: int) -> None:
        super().__init__()
        shapes = dict.fromkeys(("shown", "waited"), (num_classes,)) | {
            "mistakes": (num_exits, num_classes),
            "lost": (num_exits, num_classes, RANKS),
            "mixed_steps": (),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))

    def record(self, tally: Tensor, kept: Tensor) -> None:
        """Add a batch's `(3, E, C, RANKS)` lost answers, images and mistakes.

        Each exit's earlier lost answers are first multiplied by its entry in `kept`.
        """
        shown, mistakes = tally[1:].sum(dim=3)
        self.shown.add_(shown[0])
        self.waited.add_(shown[0].sum()).mul_(shown[0] == 0)
        self.mistakes.add_(mistakes)
        self.lost.mul_(kept[:, None, None]).add_(tally[0])
        self.mixed_steps.add_(1).mul_(~self.overdue().any())

    def note_every_class(self) -> None:
        """Say that the model has learnt them all, in training that was not counted here."""
        self.shown.data.clamp_(min=_TRACE)

    def shares(self) -> Tensor:
        return self.shown / self.shown.sum().clamp(min=1)

    def weights(self) -> Tensor:
        """`(C,)`: how many answers a lost one counts for, which tests small classes together.

        The ratio of sizes is squared, since a small class is also learnt by heart sooner.
        """
        shown = self.shown + _PRIOR_IMAGES
        return (shown.square().sum() / shown.sum() / shown).clamp(1, 1 / _RARE).square()

    def rare(self, even_if_never_shown: bool) -> Tensor:
        """`(E, C)`: the classes that an exit may know only by heart, or not at all."""
        shares = self.shares()
        is_rare = (shares < _RARE * shares.square().sum()) & ((shares > 0) | even_if_never_shown)
        return is_rare & (self.mistakes < _ENOUGH_MISTAKES)

    def overdue(self) -> Tensor:
        """`(C,)`: the classes that have been missing for longer than chance explains.

        The batches are then sorted by class, or training has moved on to some classes only.
        """
        return self.waited * self.shares() > _OVERDUE + math.log(len(self.shown))


def named_classes(is_listed: Tensor) -> str:
    numbers = is_listed.nonzero()[:, 0].tolist()
    listed = ", ".join(map(str, numbers[:_NAMED_CLASSES]))
    if len(numbers) > _NAMED_CLASSES:
        return f"{len(numbers):,} classes ({listed}, ...)"
    return f"class{'es' * (len(numbers) > 1)} {listed}"


class ExitPolicy(nn.Module):
    """Counts the answers that each exit loses against the last exit, and sets thresholds by them.

    Training batches cannot tell a memorised image from an understood one, so two things keep the
    counts honest. They decay with each of the exit's errors, and not with each step: once the
    errors stop, nothing fades and no budget accrues. And they are kept by the rank of an image's
    margin among recent ones: memorising raises the margin at each rank, so fewer unseen images
    meet the threshold.

    `pretrained` says, wherever it is asked, that the last exit is the model's own classifier. That
    may know classes that this training never shows.
    """

    recent: Tensor  # (3, E, bins): visits, mistakes and rows that left, by gate probability
    lost: Tensor  # (E, bins), by rank
    visits: Tensor  # (E,) that count as evidence
    mistakes: Tensor  # (E,) in all of training
    steps: Tensor

    def __init__(self, num_exits: int, num_classes: int) -> None:
        super().__init__()
        shapes = {"recent": (3, num_exits, _BINS), "lost": (num_exits, _BINS), "steps": ()}
        for name, shape in (shapes | dict.fromkeys(("visits", "mistakes"), (num_exits,))).items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))
        self.classes = ClassCounts(num_exits, num_classes)

    @torch.no_grad()
    def record(
        self,
        logits: Tensor,
        labels: Labels,
        thresholds: Tensor,
        pretrained: bool,
        process_groups: Iterable[Any] = (),
    ) -> None:
        """Count a batch's `(B, E, C)` logits, and those of the other ranks.

        With mixed labels, an answer is worth its share of the label. Nothing is read from the
        device.
        """
        _, num_exits, num_classes = logits.shape
        answers, probability = logits.argmax(dim=2), gate_probability(margin_logit(logits))
        if labels.soft:
            mistaken = labels.target.amax(dim=1, keepdim=True) - labels.target.gather(1, answers)
        else:
            mistaken = (answers != labels.target[:, None]).float()
        lost = weighted = mistaken - mistaken[:, -1:]
        if pretrained:
            # A new head can memorise faster than that classifier, so its corrections prove nothing.
            lost = lost.clamp(min=0)
            # A budget for all images would give away the few that go against a shortcut.
            weighted = lost * (1 + mistaken[:, :1] * (self._rarity() - 1))
        weights = self.classes.weights()[labels.classes, None]
        weighted = weighted.where(weighted < 0, weighted * weights)
        exits = torch.arange(num_exits, device=logits.device)
        left = exits_taken(probability, thresholds)[:, None] == exits
        counted = (labels.counted & logits.sum(dim=(1, 2)).isfinite())[:, None]
        amounts = torch.stack([lost, torch.ones_like(lost), mistaken, left, weighted])
        amounts = amounts.where(counted, 0).float().transpose(1, 2)

        bins = (probability.T * _BINS).nan_to_num().long().clamp(0, _BINS - 1)
        cells = labels.classes * RANKS + self._ranks().gather(1, bins) // (_BINS // RANKS)
        tallies = (
            _summed(amounts[1:], bins, _BINS),
            _summed(amounts[:3], cells, num_classes * RANKS),
        )
        tally, by_class = _with_other_ranks(tallies, process_groups)

        rows, mistakes = tally[:2].sum(dim=2)
        self.recent.mul_((-rows[:, None] / _RECENT_ROWS).exp()).add_(tally[:3])
        recent_rows, recent_mistakes = self.recent[:2].sum(dim=2)
        error = recent_mistakes / recent_rows.clamp(min=1)
        kept = ((self.mistakes + 1) / (self.mistakes + 1 + mistakes)) ** _FADING
        self.lost.copy_((self.lost * kept[:, None]).scatter_add(1, self._ranks(), tally[3]))
        self.visits.mul_(kept).add_(rows * (error / _LEAST_ERROR).clamp(max=1))
        self.mistakes.add_(mistakes)
        self.steps.add_(1)
        self.classes.record(by_class.unflatten(2, (num_classes, RANKS)), kept)

    def thresholds(self, pretrained: bool) -> Tensor:
        """The lowest that keep each exit within its budget, in all and for every class."""
        in_all, by_class = self._first_safe_ranks(pretrained)
        first_rank = in_all.maximum(by_class.amax(dim=1))
        stays = (self._ranks() < first_rank[:, None]) | (self._shares().cumsum(dim=1) < _OUTLIERS)
        is_open = (first_rank <= (1 - _LEAST_SHARE) * _BINS) & ~self.classes.rare(pretrained).any(1)
        is_open &= self.classes.mixed_steps >= _LEAST_STEPS
        return (stays.sum(dim=1) / _BINS).where(is_open, NEVER).float()

    def why_shut(self, exit: int, pretrained: bool) -> str | None:
        """The reason, as the end of a sentence. None if the counts would open the exit."""
        if self.thresholds(pretrained)[exit] <= 1:
            return None
        classes, too_high = self.classes, (1 - _LEAST_SHARE) * _BINS
        if self.steps == 0 or classes.shown.sum() < 1:
            return "neither training with OccamLoss() nor calibrate has shown that it loses little"
        if (rare := classes.rare(pretrained)[exit]).any():
            return f"training seldom or never showed {named_classes(rare)}, which it may not know"
        if classes.mixed_steps < self.steps.clamp(max=_LEAST_STEPS):
            missing = (
                named_classes(classes.overdue()) if classes.overdue().any() else "some classes"
            )
            return f"recent batches lacked {missing}. Shuffle them, and train on every class"
        if self.steps < _LEAST_STEPS:
            return f"it has trained for fewer than {_LEAST_STEPS} steps"
        if self._budget(pretrained)[exit] < 1:
            return "it has seen too few images, or knew them all by heart"
        in_all, by_class = self._first_safe_ranks(pretrained)
        if in_all[exit] > too_high:
            return "it loses too many answers, even where it is surest"
        return f"it loses too many answers in {named_classes(by_class[exit] > too_high)}"

    def exit_rates(self) -> Tensor:
        """Of recent training images."""
        left = self.recent[2].sum(dim=1)
        return left / left.sum().clamp(min=1)

    def costs(self, thresholds: Tensor) -> Tensor:
        """The accuracy that each exit is estimated to lose at its threshold."""
        first_bin = (thresholds * _BINS).long()[:, None]
        first_rank = self._ranks().gather(1, first_bin.clamp(max=_BINS - 1))
        lost = _from_each_rank_up(self.lost).gather(1, first_rank).where(first_bin < _BINS, 0)
        return lost[:, 0] / self.visits.clamp(min=1)

    def _budget(self, pretrained: bool) -> Tensor:
        """`(E,)`: the answers that each exit may lose.

        The early exits have equal parts. But where a model learns a shortcut from scratch, the
        shallowest is the least biased, and so takes over the others' parts.
        """
        early = max(len(self.lost) - 2, 1)
        parts = torch.full_like(self.visits, 1 / early)
        if not pretrained:
            parts = parts / self._rarity()
            parts[1] += 1 - early * parts[0]
        return _BUDGET * parts * self.visits

    def _first_safe_ranks(self, pretrained: bool) -> tuple[Tensor, Tensor]:
        """`(E,)` for all images together, and `(E, C)` for each class."""
        budget = self._budget(pretrained)[:, None]
        # Room for chance: one more lost answer, or a standard error where corrections offset them.
        in_all = budget - (1 if pretrained else budget.sqrt().clamp(min=1))
        by_class = _CLASS_ALLOWANCE * budget * self.classes.shares() + _CLASS_SLACK
        return (
            _first_rank_within(in_all, self.lost),
            _first_rank_within(by_class[..., None], self.classes.lost),
        )

    def _rarity(self) -> Tensor:
        """From 1 up: how seldom exit 0 errs. So shallow an exit is right by a shortcut."""
        visits, mistakes = self.recent[:2, 0].sum(dim=1)
        return (_COMMON_ERROR * (visits + 1) / (mistakes + 1)).square().clamp(1, _MOST_RARITY)

    def _shares(self) -> Tensor:
        return self.recent[0] / self.recent[0].sum(dim=1, keepdim=True).clamp(min=1e-6)

    def _ranks(self) -> Tensor:
        """Of each bin of gate probability, among recent visits."""
        shares = self._shares()
        return ((shares.cumsum(dim=1) - shares / 2) * _BINS).long().clamp(0, _BINS - 1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Counts stay in float32, whatever the model is cast to."""
        for module in self.modules():
            for name, old in module.named_buffers(recurse=False):
                setattr(module, name, in_float32(fn, old))
        return self


def in_float32(fn: Callable[[Tensor], Tensor], old: Tensor) -> Tensor:
    """`fn(old)`, without any change of dtype."""
    return new if (new := fn(old)).dtype == old.dtype else old.to(new.device)


def _summed(amounts: Tensor, cells: Tensor, size: int) -> Tensor:
    """`(K, E, size)`, from `(K, E, B)` amounts and the `(E, B)` cells that they go to."""
    sums = amounts.new_zeros(*amounts.shape[:2], size)
    return sums.scatter_add(2, cells.expand_as(amounts), amounts)


def _with_other_ranks(tallies: Sequence[Tensor], process_groups: Iterable[Any]) -> Sequence[Tensor]:
    for group in process_groups:
        dist.all_reduce(joined := torch.cat([each.flatten() for each in tallies]), group=group)
        parts = joined.split([tally.numel() for tally in tallies])
        tallies = [part.view_as(tally) for part, tally in zip(parts, tallies, strict=True)]
    return tallies


def _first_rank_within(allowed: Tensor, lost: Tensor) -> Tensor:
    """From 0 to `_BINS`: images may leave from here up. `lost` has the ranks on its last axis."""
    step = _BINS // lost.shape[-1]
    ends = torch.arange(step, _BINS + 1, step, device=lost.device)
    return ((_from_each_rank_up(lost) > allowed) * ends).amax(dim=-1)


def _from_each_rank_up(lost: Tensor) -> Tensor:
    return lost.flip(-1).cumsum(dim=-1).flip(-1)


def history_of(thresholds: Tensor) -> Tensor:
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


def summary(
    names: Sequence[str], thresholds: Tensor, floors: Tensor, ledger: ExitPolicy, pretrained: bool
) -> str:
    if thresholds.is_meta:
        return "The thresholds are on the meta device."
    # Its figures hold for its own thresholds, and not for those that anyone else has set.
    own = ledger.thresholds(pretrained)
    is_current = bool(ledger.steps > 0) and thresholds[1:-1].equal(own[1:-1])
    rates, costs, width = ledger.exit_rates(), ledger.costs(own), max(map(len, [*names, "Exit"]))
    lines = [f"{'Exit':{width}}  Threshold" + is_current * "  Share  Points lost"]
    shut: dict[str, list[str]] = {}  # by the reason
    for j, name in list(enumerate(names))[1:]:
        is_last = j == len(names) - 1
        state = (
            "last" if is_last else "shut" if thresholds[j] > 1 else f"{float(thresholds[j]):.3f}"
        )
        cost = "" if is_last else f"{round(100 * float(costs[j]), 1) + 0:13.1f}"
        lines.append(f"{name:{width}}  {state:>9}" + is_current * f"{float(rates[j]):7.0%}{cost}")
        if state == "shut":
            reason = "refit found a shortcut that it may take" if floors[j] else None
            reason = reason or ledger.why_shut(j, pretrained) or "calibrate or your code shut it"
            shut.setdefault(reason, []).append(name)
    if is_current:
        lines.append("Estimated on recent training images. A loss below 0 is a gain.")
    lines += [f"Shut at {', '.join(exits)}: {reason}." for reason, exits in shut.items()]
    return "\n".join(lines)
