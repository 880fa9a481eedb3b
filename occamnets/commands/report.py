"""`occamnets report`: gather what the page shows of a run."""

import textwrap
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

import typer
from matplotlib.figure import Figure

from occamnets._common.files import check_writable
from occamnets.commands import common
from occamnets.commands.evaluate import Scored, score, score_split
from occamnets.commands.opening import open_run
from occamnets.commands.provenance import with_hashes
from occamnets.commands.shortcuts import Suspects, find_training, next_steps
from occamnets.data.samples import DataSource, abridged
from occamnets.evaluation.report import charts, gallery
from occamnets.evaluation.report.comparison import Side, score_table
from occamnets.evaluation.report.page import write_page
from occamnets.model.net import OccamNet
from occamnets.serve.cascade import Cascade
from occamnets.store.formats import REPORT_FILE, holds_cascade
from occamnets.store.run import Run
from occamnets.training.devices import default_workers
from occamnets.training.options import GROUP_SOURCES


@common.reads_data
def report(
    run_folder: common.RunFolder,
    data: common.Data,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html", help="The file to write.", show_default="RUN/report.html"
        ),
    ] = None,
    split: common.Split = None,
    anomalies: common.Anomalies = None,
    train_data: common.TrainData = None,
    compare: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Another run, to set beside this one on the same images."),
    ] = None,
    speed: Annotated[bool, typer.Option(help="Time the model, for the speed curve.")] = True,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Write one HTML page that says whether a run takes a shortcut, and shows where it fails."""
    out = out or run_folder / REPORT_FILE
    common.check_file(out, "--out", "page", REPORT_FILE, "report.htm")
    trained_on = common.read_like(data, train_data)
    check_writable(out.parent)
    if holds_cascade(run_folder):
        raise ValueError(
            f"{run_folder} holds a cascade. Evaluate it, or report on its model's run."
        )
    runs = {
        folder: with_hashes(open_run(folder, device), folder, trained_on, data)
        for folder in filter(None, (run_folder, compare))
    }
    run, second = runs[run_folder], compare and runs[compare]
    if second and set(second.classes) != set(run.classes):
        raise ValueError(
            f"{compare} has the classes {abridged(second.classes)}, and {run_folder} has "
            f"{abridged(run.classes)}. Compare runs with the same classes."
        )
    scored = score_split(runs, data, split, anomalies, batch_size, workers, trained_on)
    training = find_training(run, run_folder, data, trained_on)
    suspects = Suspects.of(run, scored, training, batch_size, workers)

    name, other_name = _names(run_folder, compare or run_folder)
    verdict = suspects.verdict(run, scored.outcomes)
    images = f"{data.path.resolve().name}, {scored.split} split, {len(scored.samples):,} images"
    side = Side(name, _facts(run), scored.outcomes, scored.evaluation, verdict)
    other = None
    if second:
        outcomes, evaluation = score(second, scored.samples, scored.cues, None, batch_size, workers)
        other = Side(
            other_name, _facts(second), outcomes, evaluation, suspects.verdict(second, outcomes)
        )

    steps = next_steps(verdict, run, run_folder, data, split, training)
    paths = [sample.path for sample in scored.samples]
    committee = run.committee.summary() if run.committee else None
    write_page(
        out,
        run=side,
        other=other,
        images=images,
        next_steps=[(step.purpose, step.command(to_share=True)) for step in steps],
        ties=suspects.galleries(run, verdict, scored.outcomes),
        majority_note=scored.majority_note,
        figures=_figures(run, scored, batch_size if speed else None),
        galleries=gallery.galleries(
            run.model, run.preprocessing, run.classes, paths, scored.outcomes
        ),
        committee=committee and committee | {"cards": _hard_cards(run, data)},
    )
    result = {
        "out": str(out),
        "verdict": verdict.to_dict(),
        "next": [step.command() for step in steps],
        "compared": other and {"verdict": other.verdict.to_dict(), **other.evaluation.to_dict()},
        "committee": committee,
        **scored.to_dict(),
    }
    lines = [f"{verdict.headline}.", *(textwrap.fill(each, 100) for each in verdict.paragraphs())]
    lines += [f"{textwrap.fill(step.purpose, 100)}\n  {step.command()}" for step in steps]
    if other:
        lines.append(str(score_table(side, other)))
    common.show(result, "\n\n".join([*lines, f"Wrote {out}"]), as_json)


def _names(first: Path, second: Path) -> tuple[str, str]:
    one, other = first.resolve(), second.resolve()
    if one.name != other.name or one == other:
        return one.name, other.name
    return f"{one.parent.name}/{one.name}", f"{other.parent.name}/{other.name}"


def _figures(run: Run, scored: Scored, timed_batch: int | None) -> dict[str, Figure]:
    figures = {}
    if scored.evaluation.factors:
        figures["factors"] = charts.factor_gaps(scored.evaluation)
    if isinstance(run.model, OccamNet):
        figures["exits"] = charts.exit_shares(scored.evaluation)
        if timed_batch:
            batch = run.read(*islice(cycle(sample.path for sample in scored.samples), timed_batch))
            figures["speed"] = charts.speed(charts.speed_curve(run.model, scored.outcomes, batch))
    if run.committee:
        figures["committee"] = charts.committee(run.committee, run.committee.conflicting)
    return figures


def _hard_cards(run: Run, data: DataSource) -> list[gallery.HardCard]:
    found = run.committee
    assert found is not None
    file_of = partial(found.file_in, data.path)
    return gallery.hard_cards(found, found.labels, file_of, run.preprocessing)


def _facts(run: Run) -> dict[str, str]:
    kind = "with exits" if isinstance(run.model, OccamNet) else "plain"
    kind = "a cascade" if isinstance(run.model, Cascade) else kind
    name = Path(run.options["model"]).name  # which may be another run's folder
    method = run.options.get("method", "erm")
    if run.groups:
        method += f", with groups {GROUP_SOURCES[run.groups['source']]}"
    elif run.options.get("committee"):
        method += ", with a committee's sample weights"
    if (select := run.options.get("select")) not in (None, "accuracy", "class-balanced"):
        method += f"; {select} accuracy chose the epoch, which uses group labels"
    return {
        "Model": f"{name}, {kind}, {run.preprocessing.size} px",
        "Method": method,
    }
