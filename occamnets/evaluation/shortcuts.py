"""Judge whether a model takes a shortcut.

It takes two things. In training, a cue is tied to a class. And on images where the two part, the
model fails. A tie alone is no fault: a model may have learned the object all the same.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from occamnets._common.intervals import Interval, share_interval

Level = Literal["likely", "possible", "none", "unknown"]
LEVELS: tuple[Level, ...] = ("likely", "possible", "unknown", "none")

# A value is tied to a class if its share of the class exceeds its share of the rest by this much.
_LEAST_LEAD = 0.2


class _Proof(NamedTuple):
    images: int  # against the cue, at least
    loss: float  # on those, at the kinder end of its 95% interval
    suspicious_loss: float  # that makes a shortcut possible, however few the images


# One class among many may look bad by chance, so it must show more.
_OF_ALL_CLASSES, _OF_ONE_CLASS = _Proof(5, 0.08, 0.2), _Proof(10, 0.2, 0.4)


class Cue(NamedTuple):
    """Something beside the label that is known of each image."""

    name: str | None  # of its column; None if found, and then each value is a class's name
    values: Sequence[str | None]  # of the scored images
    counts: Mapping[str, Mapping[str, int]]  # in training: by class, the images with each value
    tied: Collection[str] = ()  # if found: the classes that `find_groups` ties to it


@dataclass(frozen=True)
class Share:
    count: int
    images: int

    @property
    def value(self) -> float | None:
        return self.count / self.images if self.images else None

    @property
    def interval(self) -> Interval:
        return share_interval(self.count, self.images)


@dataclass(frozen=True)
class Reliance:
    """How a model does on images that keep to some ties, and on those that break them."""

    keeping: Share  # that are right
    against: Share  # that are right
    misled: Share  # of those against, taken for the class that their cue is tied to


@dataclass(frozen=True)
class Tie:
    """A class, and its usual value of a cue."""

    label: str
    value: str
    share: float  # of the class's training images that have the value
    share_elsewhere: float  # of the other classes'
    strong: bool
    own_with: Share  # that are right
    own_without: Share  # that are right
    mistaken_for: tuple[tuple[str, int], ...]  # what those without are taken for, commonest first
    drawn_in: Share  # of the other classes' images with the value, those taken for this class
    level: Level


@dataclass(frozen=True)
class Finding:
    """What a model makes of one cue."""

    cue: str | None
    level: Level
    ties: tuple[Tie, ...]  # one for each class, the most telling first
    overall: Reliance  # on all the strong ties
    reliance: Reliance  # on those that decided the level

    @property
    def strong_ties(self) -> list[Tie]:
        return [tie for tie in self.ties if tie.strong]

    @property
    def suspects(self) -> list[Tie]:
        """The strong ties that the model is not seen to withstand."""
        if self.level == "none":
            return []
        return [tie for tie in self.strong_ties if tie.level != "none"] or self.strong_ties


class _Case(NamedTuple):
    label: str
    value: str
    answer: str


def judge(cue: Cue, labels: Sequence[str], answers: Sequence[str]) -> Finding:
    """From the scored images' labels and the model's answers, as class names."""
    found = cue.name is None
    usual = {
        label: label if found else max(counts, key=counts.__getitem__)
        for label, counts in sorted(cue.counts.items())
    }
    cases = Counter(
        _Case(label, value, answer)
        for label, value, answer in zip(labels, cue.values, answers, strict=True)
        if value is not None and label in usual
    )
    by_label: dict[str, Counter[_Case]] = defaultdict(Counter)
    by_value: dict[str, Counter[_Case]] = defaultdict(Counter)
    for case, count in cases.items():
        by_label[case.label][case] = by_value[case.value][case] = count
    totals = Counter[str]()
    for counts in cue.counts.values():
        totals.update(counts)

    ties = []
    for label, value in usual.items():
        touched = by_label[label] | by_value[value]
        level = _level(_reliance(touched, usual, {label}), found, _OF_ONE_CLASS)
        ties.append(_tie(cue, label, usual, totals, touched, level))
    ties.sort(key=lambda t: (not t.strong, LEVELS.index(t.level), t.share_elsewhere - t.share))

    strong = {tie.label for tie in ties if tie.strong}
    overall = reliance = _reliance(cases, usual, strong)
    # Among many classes, a few have a legitimate style of their own.
    exceptions = found and 2 * len(strong) < len(usual)
    proof = _OF_ONE_CLASS if exceptions else _OF_ALL_CLASSES
    level = _level(reliance, found, proof) if strong else "none"
    if level != "likely" and (few := {tie.label for tie in ties if tie.level == "likely"}):
        level, reliance = "likely", _reliance(cases, usual, few)
    if level == "unknown":
        level = "none" if exceptions else "possible"
    return Finding(cue.name, level, tuple(ties), overall, reliance)


def _tie(
    cue: Cue,
    label: str,
    usual: Mapping[str, str],
    totals: Counter[str],
    cases: Counter[_Case],
    level: Level,
) -> Tie:
    value, counts = usual[label], cue.counts[label]
    size = sum(counts.values())
    share = counts.get(value, 0) / size
    elsewhere = (totals[value] - counts.get(value, 0)) / max(totals.total() - size, 1)
    strong = label in cue.tied if cue.name is None else share - elsewhere >= _LEAST_LEAD
    having, lacking, others = Counter[str](), Counter[str](), Counter[str]()
    for case, count in cases.items():
        if case.label == label:
            (having if case.value == value else lacking)[case.answer] += count
        elif usual[case.label] != value:
            others[case.answer] += count
    own_with, own_without, drawn_in = (
        Share(c[label], c.total()) for c in (having, lacking, others)
    )
    mistakes = tuple(pair for pair in lacking.most_common() if pair[0] != label)
    level = level if strong else "none"
    return Tie(
        label, value, share, elsewhere, strong, own_with, own_without, mistakes, drawn_in, level
    )


def _reliance(cases: Counter[_Case], usual: Mapping[str, str], classes: set[str]) -> Reliance:
    """An image goes against these classes' ties if it lacks its own value, or has another's."""
    values = {usual[label] for label in classes}
    keeping, against, misled = Counter[bool](), Counter[bool](), 0
    for (label, value, answer), count in cases.items():
        if value == usual[label]:
            keeping[answer == label] += count * (label in classes)
        elif label in classes or value in values:
            against[answer == label] += count
            misled += count * (usual.get(answer) == value)
    return Reliance(
        Share(keeping[True], keeping.total()),
        Share(against[True], against.total()),
        Share(misled, against.total()),
    )


def _level(reliance: Reliance, found: bool, proof: _Proof) -> Level:
    keeping, against, misled = reliance.keeping, reliance.against, reliance.misled
    if keeping.value is None or against.value is None or misled.value is None:
        return "unknown"
    loss = keeping.value - against.value
    least = loss - math.hypot(
        keeping.value - keeping.interval[0], against.interval[1] - against.value
    )
    may_be_suspicious = min(loss, misled.interval[1]) >= proof.suspicious_loss
    if found:
        # Whatever a shallow layer gets wrong is hard for any model, so only mistakes that follow
        # the cue count.
        loss, least = min(loss, misled.value), min(least, misled.interval[0])
    if against.images >= proof.images and least >= proof.loss:
        return "likely"
    if against.images - against.count > 1:
        if loss >= proof.suspicious_loss:
            return "possible"
        if may_be_suspicious:
            return "unknown"
    return "unknown" if against.images < _OF_ALL_CLASSES.images else "none"
