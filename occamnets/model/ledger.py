"""The rule that opens exits: what leaving at each would have cost during training."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from occamnets._common.labels import Labels
from occamnets.model.class_counts import RANKS, ClassCounts, named_classes
from occamnets.model.head import margin_logit
from occamnets.model.routing import NEVER, exits_taken, gate_probability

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


class Ledger(nn.Module):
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
