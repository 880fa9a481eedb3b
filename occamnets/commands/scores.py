"""`occamnets evaluate` and `report`: score a run, and say which command to run next."""

import shlex
import textwrap
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from occamnets._common.devices import default_workers
from occamnets._common.display import note
from occamnets._common.files import check_writable
from occamnets.commands import common
from occamnets.data.samples import DataSource
from occamnets.data.spelling import abridged
from occamnets.evaluation.photos import every_photo
from occamnets.evaluation.report import Side, judge_runs, score_table, write_page
from occamnets.evaluation.scoring import EvaluationSet
from occamnets.serve.routers import Cascade
from occamnets.sources.opening import open_model
from occamnets.store.formats import REPORT_FILE, holds_cascade

Words = list[str | Path]  # the arguments of a command

Split = Annotated[
    common.SplitName | None,
    typer.Option(
        metavar="NAME",
        help="The images to score: train, val, test, all, or one of COCO-on-Places' others.",
        show_default="test, else val or those that training held out, else all",
    ),
]
TrainData = Annotated[
    Path | None,
    typer.Option(
        metavar="DATA",
        help="The data that the model was trained on, which shows each class's usual groups and "
        "style.",
        show_default="what the run recorded, else DATA's train split",
    ),
]
Anomalies = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH",
        help="Images of no known class. Scores how well low confidence detects them.",
    ),
]


def evaluate(
    source: common.Model,
    data: common.Data,
    split: Split = None,
    anomalies: Anomalies = None,
    train_data: TrainData = None,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
) -> common.Result:
    """Score a model on labelled images: overall, and by exit, class, group and factor.

    A cascade is scored by step, and is compared with its original model in speed and accuracy.
    """
    training = common.read_like(data, train_data)
    run = open_model(source, device, partial(every_photo, data, split or "test"))
    images = EvaluationSet({Path(source.model): run}, data, split, training, batch_size, workers)
    answers, evaluation = images.score(run, anomalies)
    if images.split in ("all", "train") and (split or not run.data_fingerprint):
        note("If the model was trained on any of these images, the scores will be too optimistic.")
    if isinstance(run.model, Cascade) and not evaluation.original:
        note(
            f"{source} was saved without its original model. To compare with that, run speed-up "
            "again."
        )
    text = "\n\n".join(filter(None, [f"Split: {images.split}\n{evaluation}", images.majority_note]))
    return images.to_dict(answers, evaluation), text


def report(
    source: common.Model,
    data: common.Data,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html", help="The file to write.", show_default="MODEL/report.html"
        ),
    ] = None,
    split: Split = None,
    anomalies: Anomalies = None,
    train_data: TrainData = None,
    compare: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Another run, to compare on the same images."),
    ] = None,
    speed: Annotated[bool, typer.Option(help="Time the model, for the speed curve.")] = True,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
) -> common.Result:
    """Write an HTML page that says whether a model relies on a shortcut, and shows its mistakes."""
    out, run_folder = common.out_or_inside(out, source, REPORT_FILE), Path(source.model)
    common.check_file(out, "--out", "page", REPORT_FILE, "report.htm")
    trained_on = common.read_like(data, train_data)
    check_writable(out.parent)
    if holds_cascade(run_folder):
        raise ValueError(
            f"{run_folder} holds a cascade. Evaluate it, or report on its model's run."
        )
    folders = [run_folder, compare] if compare else [run_folder]
    runs = {run_folder: open_model(source, device, partial(every_photo, data, split or "test"))}
    runs |= {compare: open_model(compare, device)} if compare else {}
    run, second = runs[run_folder], compare and runs[compare]
    if second and set(second.classes) != set(run.classes):
        raise ValueError(
            f"{compare} has the classes {abridged(second.classes)}, and {run_folder} has "
            f"{abridged(run.classes)}. Compare runs with the same classes."
        )
    images = EvaluationSet(runs, data, split, trained_on, batch_size, workers)
    found_in, training = images.find_training()
    sides = judge_runs(images, folders, training, anomalies)
    first, other, verdict = sides[0], compare and sides[1], sides[0].verdict
    scored = [*_arguments(data), *(["--split", split] if split else [])]
    steps = _next_steps(first, run_folder, scored, found_in if training else None)
    steps = steps if source.folder else {}  # they name a folder
    shared = {purpose: _command(words, to_share=True) for purpose, words in steps.items()}
    write_page(out, images, sides, shared, speed)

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
        return {"If the report's pictures agree, go on to make the model faster:": words}
    model: Words = ["--model", folder]
    if run.committee:  # its head has no last layer to refit
        model = ["--model", run.options["model"], "--pretrained"]
        model = model if run.options["pretrained"] else ["--pretrained"]
    purpose, out, balanced = (
        "If the pictures show a shortcut, refit the last layers:",
        beside("refit"),
        [],
    )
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
