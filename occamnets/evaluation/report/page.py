"""Fill in the page. Jinja escapes every name, and pictures are embedded."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from occamnets._common.files import replacing
from occamnets._common.table import printable
from occamnets.evaluation.report import charts, comparison
from occamnets.evaluation.report.comparison import Side
from occamnets.evaluation.report.gallery import Card, TieGallery
from occamnets.evaluation.result import TRUSTED_IMAGES
from occamnets.evaluation.verdict import counted

_DEEPEST = 3  # parts of a path, as in train/cat/1.jpg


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
        comparison=comparison,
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
