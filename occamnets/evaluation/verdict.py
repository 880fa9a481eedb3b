"""Say in words whether a model takes a shortcut."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from occamnets.evaluation.shortcuts import LEVELS, Cue, Finding, Level, Share, Tie, judge

HEADLINES: dict[Level, str] = {
    "likely": "A shortcut is likely",
    "possible": "A shortcut is possible",
    "none": "No shortcut was found",
    "unknown": "A shortcut could not be looked for",
}
_NAMED_TIES = 4
_UNNAMED = "a style of its own"
_FEWEST_TO_NAME, _SHARE_TO_NAME = 5, 0.6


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
