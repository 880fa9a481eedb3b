"""`occamnets report`: write a run's page, and say which command to run next."""

import shlex
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from occamnets._common.devices import default_workers
from occamnets._common.files import check_writable
from occamnets.commands import common
from occamnets.commands.train import GROUP_SOURCES
from occamnets.data.samples import DataSource
from occamnets.data.spelling import abridged
from occamnets.evaluation.photos import with_hashes
from occamnets.evaluation.report import Side, judge_runs, score_table, write_page
from occamnets.evaluation.scoring import EvaluationSet
from occamnets.serve.routers import Cascade
from occamnets.sources.opening import open_model
from occamnets.store.formats import REPORT_FILE, holds_cascade

Words = list[str | Path]  # the arguments of a command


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
) -> common.Result:
    """Write one HTML page that says whether a run takes a shortcut, and shows where it fails."""
    out = out or run_folder / REPORT_FILE
    common.check_file(out, "--out", "page", REPORT_FILE, "report.htm")
    trained_on = common.read_like(data, train_data)
    check_writable(out.parent)
    if holds_cascade(run_folder):
        raise ValueError(
            f"{run_folder} holds a cascade. Evaluate it, or report on its model's run."
        )
    folders = [run_folder, compare] if compare else [run_folder]
    runs = {f: with_hashes(open_model(f, device), f, trained_on, data) for f in folders}
    run, second = runs[run_folder], compare and runs[compare]
    if second and set(second.classes) != set(run.classes):
        raise ValueError(
            f"{compare} has the classes {abridged(second.classes)}, and {run_folder} has "
            f"{abridged(run.classes)}. Compare runs with the same classes."
        )
    images = EvaluationSet(runs, data, split, trained_on, batch_size, workers)
    source, training = images.find_training()
    named = [(_name(folder, folders), runs[folder]) for folder in folders]
    sides = judge_runs(images, named, training, anomalies)
    first, other, verdict = sides[0], compare and sides[1], sides[0].verdict
    scored = [*_arguments(data), *(["--split", split] if split else [])]
    steps = _next_steps(first, run_folder, scored, source if training else None)
    shared = {purpose: _command(words, to_share=True) for purpose, words in steps.items()}
    write_page(out, images, sides, _facts, shared, speed)

    result = {
        "out": str(out),
        "verdict": verdict.to_dict(),
        "next": list(map(_command, steps.values())),
        "compared": other and {"verdict": other.verdict.to_dict(), **other.evaluation.to_dict()},
        "committee": run.committee and run.committee.summary(),
        **images.to_dict(first.answers, first.evaluation),
    }
    lines = [f"{verdict.headline}.", *(textwrap.fill(each, 100) for each in verdict.paragraphs())]
    lines += [f"{textwrap.fill(why, 100)}\n  {_command(words)}" for why, words in steps.items()]
    if other:
        lines.append(str(score_table(first, other)))
    return result, "\n\n".join([*lines, f"Wrote {out}"])


def _name(folder: Path, folders: list[Path]) -> str:
    """Name a run after its folder, and after the parent too if another folder has that name."""
    own = folder.resolve()
    clashes = any(each != own and each.name == own.name for each in map(Path.resolve, folders))
    return f"{own.parent.name}/{own.name}" if clashes else own.name


def _facts(side: Side) -> dict[str, str]:
    run, kind = side.run, "with exits" if side.evaluation.exit_rates else "plain"
    kind = "a cascade" if isinstance(run.model, Cascade) else kind
    name = Path(run.options["model"]).name  # which may be another run's folder
    method = run.options.get("method", "erm")
    if run.groups:
        method += f", with groups {GROUP_SOURCES[run.groups['source']]}"
    elif run.options.get("committee"):
        method += ", with a committee's sample weights"
    if (select := run.options.get("select")) not in (None, "accuracy", "class-balanced"):
        method += f"; {select} accuracy chose the epoch, which uses group labels"
    return {"Model": f"{name}, {kind}, {run.preprocessing.size} px", "Method": method}


def _next_steps(
    side: Side, folder: Path, scored: Words, training: DataSource | None
) -> dict[str, Words]:
    """Suggest the commands to run next, by purpose. `scored` names the images of this report."""
    run, level = side.run, side.verdict.level
    if training is None and level != "likely":
        words = ["report", folder, *scored, "--train-data", "TRAINING_DATA"]
        return {"Say where the training images are:": words}
    trained_on = _arguments(training) if training else ["TRAINING_DATA"]

    def beside(suffix: str) -> Path:
        named = folder if folder.name not in ("", "..") else folder.resolve()
        return named.with_name(f"{named.name}-{suffix}")

    if level == "unknown":
        return {}
    if level == "none":
        words = ["speed-up", folder, *trained_on, "--out", beside("fast")]
        return {"If the pictures below agree, go on to make it faster:": words}
    model: Words = ["--model", folder]
    if run.committee:  # its head has no last layer to refit
        model = ["--model", run.options["model"], "--pretrained"]
        model = model if run.options["pretrained"] else ["--pretrained"]
    purpose, out, balanced = "If they show a shortcut, refit the last layers:", beside("refit"), []
    if run.options.get("method") == "refit":
        purpose = (
            "This run is a refit already. To go further, list ten or more images of each class in "
            "each group as BALANCED.csv, and refit with those:"
        )
        out, balanced = beside("balanced"), ["--balanced", "BALANCED.csv"]
    return {
        purpose: ["train", *trained_on, *model, "--method", "refit", *balanced, "--out", out],
        "Then compare the two:": ["report", folder, *scored, "--compare", out],
    }


def _arguments(data: DataSource) -> Words:
    words: Words = [data.path]
    for role, name in data.columns.items():
        words += [f"--{role}-column", name]
    if data.image_folder is not None:
        words += ["--image-folder", data.image_folder]
    return [*words, *["--skip-bad-files"] * data.skip_bad_files]


def _command(words: Words, to_share: bool = False) -> str:
    """Write a command to run from here. `to_share` cuts paths that lie elsewhere to their names."""

    def text(path: Path) -> str:
        if path.is_relative_to(Path.cwd()):
            return str(path.relative_to(Path.cwd()))
        return path.name if to_share and path.is_absolute() else str(path)

    return shlex.join(["occamnets", *(w if isinstance(w, str) else text(w) for w in words)])
