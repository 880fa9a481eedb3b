"""Fill in the page. Jinja escapes every name, and pictures are embedded."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from occamnets._common.display import Table, printable
from occamnets._common.files import replacing
from occamnets.evaluation.answers import ExitAnswers
from occamnets.evaluation.report import charts
from occamnets.evaluation.report.gallery import Card, TieGallery
from occamnets.evaluation.result import TRUSTED_IMAGES, Evaluation, image_count, pair, paired_change
from occamnets.evaluation.shortcuts import Verdict, counted

_DEEPEST = 3  # parts of a path, as in train/cat/1.jpg

_LISTED = 20


def write_page(
    file: Path,
    *,
    run: Side,
    other: Side | None,
    images: str,
    next_steps: Sequence[tuple[str, str]],
    ties: Sequence[TieGallery],
    majority_note: str | None,
    figures: Mapping[str, Figure],
    galleries: Mapping[str, Sequence[Card]],
    committee: Mapping[str, Any] | None,
) -> None:
    """`next_steps` are pairs of a purpose and a command."""
    rows = [row for each in ties for row in (each.own_with, each.own_without, each.others_with)]
    paths = [example.path for row in rows for example, _ in row]
    paths += [card.path for cards in galleries.values() for card in cards]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(svg=_svg, jpeg=_jpeg, counted=counted, short=_short_names(paths).get)
    page = environment.get_template("page.html").render(
        run=run,
        other=other,
        verdict=run.verdict,
        accuracy_change=accuracy_change,
        score_table=score_table,
        group_table=group_table,
        images=images,
        next_steps=next_steps,
        ties=ties,
        tables=run.evaluation.tables(),
        trusted_images=TRUSTED_IMAGES,
        majority_note=majority_note,
        figures=figures,
        reliability=charts.reliability(run.outcomes),
        galleries=galleries,
        committee=committee,
    )
    with replacing(file) as partial:
        partial.write_text(printable(page), encoding="utf-8")


def _short_names(paths: Sequence[Path]) -> dict[Path, str]:
    """No longer than tells them apart, so that a shared page does not show where they are kept."""
    depth, distinct = 1, set(paths)
    while len({path.parts[-depth:] for path in distinct}) < len(distinct) and depth < _DEEPEST:
        depth += 1
    return {path: "/".join(path.parts[-depth:]) for path in distinct}


def _svg(figure: Figure) -> str:
    """Its text stays text, for the browser's fonts to draw whatever the script."""
    content = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format="svg", metadata={"Date": None})
    return _data_uri("image/svg+xml", io.BytesIO(printable(content.getvalue()).encode()))


def _jpeg(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=90)
    return _data_uri("image/jpeg", content)


def _data_uri(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


class Side(NamedTuple):
    name: str
    facts: dict[str, str]  # of the run
    outcomes: ExitAnswers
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
