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
from occamnets.evaluation.report.gallery import Card
from occamnets.evaluation.result import Evaluation


def write_page(
    file: Path,
    *,
    title: str,
    facts: Mapping[str, str],
    evaluation: Evaluation,
    majority_from: str | None,
    figures: Mapping[str, Figure],
    galleries: Mapping[str, Sequence[Card]],
    committee: Mapping[str, Any] | None,
    root: Path,
) -> None:
    """Files are named from `root`, so that a shared page does not show where they are kept."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        svg=_svg, jpeg=_jpeg, short=lambda path: path.absolute().relative_to(root).as_posix()
    )
    page = environment.get_template("page.html").render(
        title=title,
        facts=facts,
        evaluation=evaluation,
        tables=evaluation.tables(),
        majority_from=majority_from,
        figures=figures,
        galleries=galleries,
        committee=committee,
    )
    with replacing(file) as partial:
        partial.write_text(printable(page), encoding="utf-8")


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
