"""Two runs' scores on the same images, side by side."""

from __future__ import annotations

from typing import NamedTuple

from occamnets._common.table import Table
from occamnets.evaluation.outcomes import Outcomes
from occamnets.evaluation.result import Evaluation, image_count, pair, paired_change
from occamnets.evaluation.verdict import Verdict

_LISTED = 20


class Side(NamedTuple):
    name: str
    facts: dict[str, str]  # of the run
    outcomes: Outcomes
    evaluation: Evaluation
    verdict: Verdict


def accuracy_change(first: Side, second: Side) -> str:
    one, other = (side.outcomes.routed(side.outcomes.right) for side in (first, second))
    gained, lost = int((other & ~one).sum()), int((one & ~other).sum())
    return (
        f"{second.name} is right on {gained:,} image(s) that {first.name} gets wrong, and wrong on "
        f"{lost:,} that it gets right: {paired_change(gained, lost, len(one))}"
    )


def score_table(first: Side, second: Side) -> Table:
    def scores(side: Side) -> dict[str, float | None]:
        rows: dict[str, float | None] = {"accuracy": side.evaluation.accuracy}
        rows |= side.evaluation.overall_scores()
        for lead in first.verdict.findings[:1]:
            finding = next(each for each in side.verdict.findings if each.cue == lead.cue)
            if finding.strong_ties:
                rows["keeping to the cue"] = finding.overall.keeping.value
                rows["going against it"] = finding.overall.against.value
        return rows

    others = scores(second)
    rows = [(name, *pair(score, others.get(name))) for name, score in scores(first).items()]
    return Table(("score", first.name, second.name, "points"), list(rows))


def group_table(first: Side, second: Side) -> Table:
    """By class where there are no groups. Those on which either run is worst come first."""
    by_group = bool(first.evaluation.class_groups)

    def scores(side: Side) -> dict[tuple[str, ...], float]:
        if not by_group:
            return {(label,): score for label, score in side.evaluation.class_accuracy.items()}
        return {
            (f"{each.label}, {each.group}", image_count(each.images)): each.accuracy
            for each in side.evaluation.class_groups
        }

    ones, others = scores(first), scores(second)
    worst = sorted(ones, key=lambda key: min(ones[key], others[key]))[:_LISTED]
    cut = f" (worst {len(worst)} of {len(ones):,})" * (len(worst) < len(ones))
    names = (f"class and group{cut}", "images") if by_group else (f"class{cut}",)
    rows = [(*key, *pair(ones[key], others[key])) for key in worst]
    return Table((*names, first.name, second.name, "points"), rows)
