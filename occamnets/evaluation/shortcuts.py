"""Judge whether a model takes a shortcut.

It takes two things. In training, a cue is tied to a class. And on images where the two part, the
model fails. A tie alone is no fault: a model may have learned the object all the same.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from occamnets.risk.bounds import Interval, share_interval

Level = Literal["likely", "possible", "none", "unknown"]
LEVELS: tuple[Level, ...] = ("likely", "possible", "unknown", "none")

# A value is tied to a class if its share of the class exceeds its share of the rest by this much.
_LEAST_LEAD = 0.2

HEADLINES: dict[Level, str] = {
    "likely": "A shortcut is likely",
    "possible": "A shortcut is possible",
    "none": "No shortcut was found",
    "unknown": "A shortcut could not be looked for",
}
_NAMED_TIES = 4
_UNNAMED = "a style of its own"
_FEWEST_TO_NAME, _SHARE_TO_NAME = 5, 0.6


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


@dataclass(frozen=True)
class Verdict:
    cues: tuple[Cue, ...]
    findings: tuple[Finding, ...]
    """One for each cue, the most telling first."""
    caveats: tuple[str, ...] = ()
    """What could not be checked."""
    columns: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    """The scored images' groups and factors, by name."""

    @classmethod
    def of(
        cls,
        cues: Sequence[Cue],
        labels: Sequence[str],
        answers: Sequence[str],
        caveats: Sequence[str] = (),
        columns: Mapping[str, Sequence[str | None]] | None = None,
    ) -> Verdict:
        judged = [(cue, judge(cue, labels, answers)) for cue in cues]
        judged.sort(key=lambda pair: _rank(pair[1]))
        ranked, findings = tuple(c for c, _ in judged), tuple(f for _, f in judged)
        return cls(ranked, findings, tuple(caveats), columns or {})

    @property
    def level(self) -> Level:
        return self.findings[0].level if self.findings else "unknown"

    @property
    def headline(self) -> str:
        return HEADLINES[self.level]

    @property
    def suspect(self) -> bool:
        return self.level in ("likely", "possible")

    def paragraphs(self) -> list[str]:
        if not self.findings:
            return list(self.caveats)
        first, *others = self.findings
        paragraphs = [self._ties(first), _scores(first)]
        if also := [_title(each) for each in others if each.level == "likely"]:
            paragraphs.append(f"The model also leans on {', '.join(also)}.")
        return [*filter(None, paragraphs), self._caution(first), *self.caveats]

    def describe(self, cue: str | None, value: str) -> str:
        """A found group is called after the data's own, if most of its images share one."""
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
                    return f"a style that is {share:.0%} {name} “{known}”"
        return _UNNAMED

    def to_dict(self) -> dict[str, Any]:
        return {
            "shortcut": self.level,
            "text": self.paragraphs(),
            "findings": list(map(asdict, self.findings)),
        }

    def _ties(self, finding: Finding) -> str:
        if not finding.strong_ties:
            if finding.cue is None:
                return "Colour and texture alone tell no class nearly as well as the model does."
            return f"In training, no class is tied to a value of {_title(finding)}."
        ties = finding.suspects or finding.strong_ties
        named = [self._tie(finding.cue, tie) for tie in ties[:_NAMED_TIES]]
        named += [f"and {len(ties) - _NAMED_TIES:,} more"] * (len(ties) > _NAMED_TIES)
        if finding.cue is not None:
            return f"In training, {'; '.join(named)}."
        told = len(finding.strong_ties)
        return (
            "The model's shallow layers see colour and texture, but hardly objects. Yet they tell "
            f"{told:,} of the {len(finding.ties):,} classes in training by their style"
            f"{', such as' if len(ties) < told else ':'} {'; '.join(named)}."
        )

    def _tie(self, cue: str | None, tie: Tie) -> str:
        if (what := self.describe(cue, tie.value)) == _UNNAMED:
            return f"{tie.share:.0%} of “{tie.label}”"
        return f"{tie.share:.0%} of “{tie.label}” has {what}"

    def _caution(self, finding: Finding) -> str:
        if not self.suspect:
            return (
                "That is no proof: a shortcut that deeper layers learn, or that no image breaks, "
                "does not show here."
            )
        if finding.cue is not None:
            return "Those images may also just be harder, so let the pictures decide."
        return (
            "A shallow cue can be legitimate, as colour is for ripe fruit, so let the pictures "
            "decide. If a group shares a background, a style or a mark, it is a shortcut."
        )


def _rank(finding: Finding) -> tuple[int, bool, bool, float]:
    """Of two that are as sure, the data's own cue says more than a found one."""
    keeping, against = finding.reliance.keeping.value, finding.reliance.against.value
    loss = 0 if keeping is None or against is None else keeping - against
    return LEVELS.index(finding.level), not finding.strong_ties, finding.cue is None, -loss


def _title(finding: Finding) -> str:
    return "what its shallow layers see" if finding.cue is None else f"“{finding.cue}”"


def _scores(finding: Finding) -> str | None:
    keeping, against, misled = vars(finding.reliance).values()
    if not finding.strong_ties:
        return None
    if not against.images:
        return "None of the scored images goes against that. Add some that do, to test the model."
    if not keeping.images:
        return f"No scored image keeps to that. Of the others, {counted(against)} are right."
    text = (
        f"The model is right on {counted(keeping)} of the scored images that keep to that, and on "
        f"{counted(against)} of those that go against it. It takes {misled.count:,} of the "
        f"{misled.images:,} for the class that the cue points to."
    )
    if finding.level == "none" and finding.cue is None:
        return f"{text} Such images are hard for any model, and only those mistakes count."
    return text + " They are too few to be sure." * (finding.level == "possible")


def counted(share: Share) -> str:
    return (
        "-" if share.value is None else f"{share.value:.0%} ({share.count:,} of {share.images:,})"
    )
