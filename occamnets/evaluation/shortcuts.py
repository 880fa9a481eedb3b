"""Judge whether a model takes a shortcut.

A shortcut takes two things: a cue is tied to a class in training, and the model fails on images
that break the tie. A tie alone is no fault, since a model may have learned the object anyway.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from occamnets.data.samples import Sample
from occamnets.risk.observations import Interval, share_interval

Level = Literal["likely", "possible", "none", "unknown"]
_HEADLINES = {  # the most telling first
    "likely": "A shortcut is likely",
    "possible": "A shortcut is possible",
    "unknown": "Shortcuts could not be checked for",
    "none": "No shortcut was found",
}
_LEVELS = list(_HEADLINES)

# A value is tied to a class if its share of the class exceeds its share of the rest by this much.
_LEAST_LEAD = 0.2
_NAMED_TIES = 4
_FEWEST_TO_NAME, _SHARE_TO_NAME = 5, 0.6  # of a found style's images, that must share a group


class _Limits(NamedTuple):
    """How much accuracy a model must lose, on the images that go against a cue, to be suspect."""

    images: int  # the fewest that can make a shortcut likely
    likely_loss: float  # at the lower end of its 95% interval
    possible_loss: float  # however few the images


# One class among many may look bad by chance, so it must lose more.
_OF_ALL_CLASSES, _OF_ONE_CLASS = _Limits(5, 0.08, 0.2), _Limits(10, 0.2, 0.4)

_Cases = Counter[tuple[str, str, str]]  # scored images, by label, value of the cue, and answer


class Cue(NamedTuple):
    """Something known of each image beside its label: a group, a factor, or a found style."""

    name: str | None  # None for the style that `find_groups` found, whose values are class names
    values: Sequence[str | None]  # of the scored images
    counts: Mapping[str, Mapping[str, int]]  # of training images, by class and value
    tied: Collection[str] = ()  # for a found style, the classes that `find_groups` ties to it
    examples: Sequence[tuple[Sample, str | None]] = ()  # training images, with their values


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

    def __str__(self) -> str:
        return f"{self.value:.0%} ({self.count:,} of {self.images:,})"


@dataclass(frozen=True)
class Reliance:
    """How a model does on images that keep to some ties, and on those that break them."""

    keeping: Share  # right, of the images that keep to them
    against: Share  # right, of the images that break them
    misled: Share  # of the latter, taken for the class that their cue is tied to


@dataclass(frozen=True)
class Tie:
    """A class, and its usual value of a cue."""

    label: str
    value: str
    share: float  # of the class's training images that have the value
    share_elsewhere: float  # of the other classes'
    strong: bool  # whether the class counts as tied to the value
    own_with: Share  # right, of the class's scored images with the value
    own_without: Share  # right, of those without it
    mistaken_for: tuple[tuple[str, int], ...]  # what those without are taken for, commonest first
    drawn_in: Share  # of the other classes' images with the value, those taken for this class
    level: Level


@dataclass(frozen=True)
class CueResult:
    """Whether a model takes a shortcut by one cue."""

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
        """The strong ties that the model may rely on."""
        if self.level == "none":
            return []
        return [tie for tie in self.strong_ties if tie.level != "none"] or self.strong_ties


def judge(cue: Cue, labels: Sequence[str], answers: Sequence[str]) -> CueResult:
    """Judge one cue from the scored images' labels and the model's answers, as class names."""
    found, totals = cue.name is None, sum(map(Counter, cue.counts.values()), Counter[str]())
    usual = {
        label: label if found else max(counts, key=counts.__getitem__)
        for label, counts in sorted(cue.counts.items())
    }
    rows = zip(labels, cue.values, answers, strict=True)
    cases = Counter((y, value, a) for y, value, a in rows if value is not None and y in usual)
    # Indexed, so that each of a thousand classes need not go through all the cases.
    by_label: dict[str, _Cases] = defaultdict(Counter)
    by_value: dict[str, _Cases] = defaultdict(Counter)
    for case, count in cases.items():
        by_label[case[0]][case] = by_value[case[1]][case] = count
    ties = [_tie(cue, y, usual, totals, by_label[y] | by_value[usual[y]]) for y in usual]
    ties.sort(key=lambda t: (not t.strong, _LEVELS.index(t.level), t.share_elsewhere - t.share))

    strong = {tie.label for tie in ties if tie.strong}
    overall = reliance = _reliance(cases, usual, strong)
    # Among many classes, a few have a legitimate style of their own.
    exceptions = found and 2 * len(strong) < len(usual)
    limits = _OF_ONE_CLASS if exceptions else _OF_ALL_CLASSES
    level = _level(reliance, found, limits) if strong else "none"
    if level != "likely" and (few := {tie.label for tie in ties if tie.level == "likely"}):
        level, reliance = "likely", _reliance(cases, usual, few)
    if level == "unknown":
        level = "none" if exceptions else "possible"
    return CueResult(cue.name, level, tuple(ties), overall, reliance)


def _tie(cue: Cue, label: str, usual: dict[str, str], totals: Counter[str], cases: _Cases) -> Tie:
    """Judge one class from the cases that have its label or its usual value."""
    found, value, counts = cue.name is None, usual[label], Counter(cue.counts[label])
    share = counts[value] / counts.total()
    elsewhere = (totals[value] - counts[value]) / max(totals.total() - counts.total(), 1)
    strong = label in cue.tied if found else share - elsewhere >= _LEAST_LEAD
    having, lacking, others = Counter[str](), Counter[str](), Counter[str]()  # by answer
    for (its_label, its_value, answer), count in cases.items():
        if its_label == label:
            (having if its_value == value else lacking)[answer] += count
        elif usual[its_label] != value:
            others[answer] += count
    with_it, without, drawn_in = (Share(c[label], c.total()) for c in (having, lacking, others))
    mistakes = tuple(pair for pair in lacking.most_common() if pair[0] != label)
    level = _level(_reliance(cases, usual, {label}), found, _OF_ONE_CLASS) if strong else "none"
    return Tie(label, value, share, elsewhere, strong, with_it, without, mistakes, drawn_in, level)


def _reliance(cases: _Cases, usual: dict[str, str], classes: set[str]) -> Reliance:
    """Score these classes' ties. An image is against them if it lacks its value or has another."""
    values = {usual[label] for label in classes}
    keeping, against, misled = Counter[bool](), Counter[bool](), 0
    for (label, value, answer), count in cases.items():
        if value == usual[label]:
            keeping[answer == label] += count * (label in classes)
        elif label in classes or value in values:
            against[answer == label] += count
            misled += count * (usual.get(answer) == value)
    right = Share(keeping[True], keeping.total()), Share(against[True], against.total())
    return Reliance(*right, Share(misled, against.total()))


def _level(reliance: Reliance, found: bool, limits: _Limits) -> Level:
    keeping, against, misled = reliance.keeping, reliance.against, reliance.misled
    if keeping.value is None or against.value is None or misled.value is None:
        return "unknown"
    loss = keeping.value - against.value
    errors = keeping.value - keeping.interval[0], against.interval[1] - against.value
    least = loss - math.hypot(*errors)
    may_be_suspicious = min(loss, misled.interval[1]) >= limits.possible_loss
    if found:
        # Whatever a shallow layer gets wrong is hard for any model, so only mistakes that follow
        # the cue count.
        loss, least = min(loss, misled.value), min(least, misled.interval[0])
    if against.images >= limits.images and least >= limits.likely_loss:
        return "likely"
    if against.images - against.count > 1:
        if loss >= limits.possible_loss:
            return "possible"
        if may_be_suspicious:
            return "unknown"
    return "unknown" if against.images < _OF_ALL_CLASSES.images else "none"


@dataclass(frozen=True)
class Verdict:
    """Whether a model takes a shortcut by any of the cues, as a level and in words."""

    cues: Sequence[Cue]
    labels: Sequence[str]  # of the scored images, as class names
    answers: Sequence[str]
    caveats: Sequence[str] = ()  # what could not be checked
    columns: Mapping[str, Sequence[str | None]] = field(default_factory=dict)  # groups and factors

    @cached_property
    def results(self) -> list[CueResult]:
        """The result for each cue, the most telling first."""
        return sorted((judge(cue, self.labels, self.answers) for cue in self.cues), key=_rank)

    @property
    def level(self) -> Level:
        return self.results[0].level if self.results else "unknown"

    @property
    def headline(self) -> str:
        return _HEADLINES[self.level]

    def paragraphs(self) -> list[str]:
        if not self.results:
            return list(self.caveats)
        first, *others = self.results
        if first.strong_ties:
            texts = [self._ties(first), _scores(first)]
        elif first.cue is None:
            texts = ["Colour and texture alone predict no class nearly as well as the model does."]
        else:
            texts = [f"In training, no class is correlated with a value of “{first.cue}”."]
        if likely := [each.cue for each in others if each.level == "likely"]:
            also = ("what its shallow layers see" if c is None else f"“{c}”" for c in likely)
            texts.append(f"The model also relies on {', '.join(also)}.")
        return [*texts, _caution(first), *self.caveats]

    def describe(self, cue: str | None, value: str) -> str:
        """Name a cue's value. A found style is named after a group that most of its images have."""
        if cue is not None:
            return f"{cue} “{value}”"
        found = next(each for each in self.cues if each.name is None)
        for name, column in self.columns.items():
            pairs = zip(found.values, column, strict=True)
            inside = Counter(known for own, known in pairs if own == value and known is not None)
            for known, count in inside.most_common(1):
                everywhere = column.count(known) / len(column)
                share = count / inside.total()
                if count >= _FEWEST_TO_NAME and share >= max(_SHARE_TO_NAME, everywhere + 0.2):
                    return f"a style that goes with {name} “{known}”"
        return "a distinctive style"

    def to_dict(self) -> dict[str, Any]:
        results = list(map(asdict, self.results))
        return {"shortcut": self.level, "text": self.paragraphs(), "findings": results}

    def _ties(self, result: CueResult) -> str:
        ties, named = result.suspects or result.strong_ties, []
        for tie in ties[:_NAMED_TIES]:
            what = self.describe(result.cue, tie.value)
            named.append(f"{tie.share:.0%} of “{tie.label}” images have {what}")
        named += [f"and {len(ties) - _NAMED_TIES:,} more"] * (len(ties) > _NAMED_TIES)
        if result.cue is not None:
            return f"In training, {'; '.join(named)}."
        told = len(result.strong_ties)
        return (
            "The model's shallow layers see colour and texture, but hardly objects. Yet they "
            f"recognise {told:,} of the {len(result.ties):,} classes in training by their "
            f"style{'. For example,' if len(ties) < told else ':'} {'; '.join(named)}."
        )


def _rank(result: CueResult) -> tuple[int, bool, bool, float]:
    """Order results by level. At one level, the data's own cues come before a found style."""
    keeping, against = result.reliance.keeping.value, result.reliance.against.value
    loss = 0 if keeping is None or against is None else keeping - against
    return _LEVELS.index(result.level), not result.strong_ties, result.cue is None, -loss


def _scores(result: CueResult) -> str:
    keeping, against, misled = vars(result.reliance).values()
    if not against.images:
        return (
            "None of the scored images goes against that pattern. Add some that do, to test the "
            "model."
        )
    if not keeping.images:
        return f"No scored image follows that pattern. Of the others, {against} are right."
    text = (
        f"The model is right on {keeping} of the scored images that follow that pattern, and on "
        f"{against} of those that go against it. It assigns {misled.count:,} of those "
        f"{misled.images:,} to the class that the cue points to."
    )
    if result.level == "none" and result.cue is None:
        return (
            f"{text} Such images are hard for any model, so only the mistakes that follow the cue "
            "count as evidence."
        )
    return text + " They are too few to be sure." * (result.level == "possible")


def _caution(result: CueResult) -> str:
    if result.level not in ("likely", "possible"):
        return (
            "This is not proof: a shortcut does not show here if deeper layers learn it, or if no "
            "image goes against it."
        )
    if result.cue is not None:
        return "Those images may also just be harder, so judge by the pictures."
    return (
        "A shallow cue can be legitimate, as colour is for ripe fruit, so judge by the pictures. "
        "If a group shares a background, a style or a mark, it is a shortcut."
    )
