"""`occamnets report`: gather what the page shows of a run."""

from __future__ import annotations

import os
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from occamnets.data.samples import DataSource
from occamnets.evaluation.report import charts, gallery
from occamnets.evaluation.report.page import write_page
from occamnets.evaluation.speed_curve import speed_curve
from occamnets.jobs.evaluate import Scored
from occamnets.model.net import OccamNet
from occamnets.runs.run import Run
from occamnets.training.options import GROUP_SELECTIONS, GROUP_SOURCES


def report_on(
    run: Run,
    folder: Path,
    data: DataSource,
    scored: Scored,
    out: Path,
    *,
    speed: bool,
    batch_size: int,
) -> None:
    paths = [sample.path for sample in scored.samples]
    figures = {"reliability": charts.reliability(scored.outcomes)}
    if scored.evaluation.factors:
        figures["factors"] = charts.factor_gaps(scored.evaluation)
    if isinstance(run.model, OccamNet):
        figures["exits"] = charts.exit_shares(scored.evaluation)
        if speed:
            batch = run.read(*islice(cycle(paths), batch_size))
            figures["speed"] = charts.speed(speed_curve(run.model, scored.outcomes, batch))
    committee = None
    if found := run.committee:
        figures["committee"] = charts.committee(found, found.conflicting)
        cards = gallery.hard_cards(
            found, found.labels, partial(found.file_in, data.path), run.preprocessing
        )
        committee = found.summary() | {"cards": cards}
    write_page(
        out,
        title=folder.resolve().name,
        facts=_facts(run, data, scored),
        evaluation=scored.evaluation,
        majority_from=scored.majority_from,
        figures=figures,
        galleries=gallery.galleries(
            run.model, run.preprocessing, run.classes, paths, scored.outcomes
        ),
        committee=committee,
        root=Path(os.path.commonpath([path.absolute().parent for path in paths])),
    )


def _facts(run: Run, data: DataSource, scored: Scored) -> dict[str, str]:
    kind = "with exits" if isinstance(run.model, OccamNet) else "plain"
    method = run.options.get("method", "erm")
    if run.groups:
        method += f", with groups {GROUP_SOURCES[run.groups['source']]}"
    elif run.options.get("committee"):
        method += ", with a committee's sample weights"
    if (select := run.options.get("select")) in GROUP_SELECTIONS:
        method += f"; {select} accuracy chose the epoch, which uses group labels"
    return {
        "Model": f"{run.options['model']}, {kind}, {run.preprocessing.size} px",
        "Method": method,
        "Data": f"{data.path.resolve().name}, {scored.split} split, {len(scored.samples):,} images",
    }
