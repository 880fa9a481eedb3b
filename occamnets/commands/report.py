"""`occamnets report`: gather what the page shows of a run."""

from __future__ import annotations

import random
import shlex
import textwrap
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from matplotlib.figure import Figure

from occamnets._common.devices import default_workers
from occamnets._common.display import with_progress
from occamnets._common.files import check_writable
from occamnets.commands import common
from occamnets.commands.evaluate import (
    Scored,
    learned_samples,
    score,
    score_split,
    training_samples,
)
from occamnets.commands.train import GROUP_SOURCES
from occamnets.data.samples import DataSource, Sample, abridged, count_cues
from occamnets.debias import find_groups
from occamnets.evaluation.answers import ExitAnswers
from occamnets.evaluation.photos import labelled_batches, with_hashes
from occamnets.evaluation.report import charts, gallery
from occamnets.evaluation.report.gallery import Example, TieGallery, tie_galleries
from occamnets.evaluation.report.page import Side, score_table, write_page
from occamnets.evaluation.shortcuts import Cue, Verdict, judge
from occamnets.model.net import OccamNet
from occamnets.serve.routers import Cascade
from occamnets.sources.opening import open_model
from occamnets.store.formats import REPORT_FILE, holds_cascade
from occamnets.store.run import Run, recorded_data

# Training images in which to find groups: in all, and for a class at least.
_SEARCHED, _SEARCHED_OF_A_CLASS = 4000, 20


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
        folder: with_hashes(open_model(folder, device), folder, trained_on, data)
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


class Training(NamedTuple):
    data: DataSource
    samples: list[Sample]


def find_training(
    run: Run, folder: Path, data: DataSource, train_data: DataSource | None
) -> Training | None:
    """`train_data`; else the run's own images, in DATA or where they were; else DATA's."""
    if train_data is not None:
        return Training(train_data, training_samples(run, train_data, unsplit_too=True))
    own, recorded = Training(data, learned_samples(run, data)), recorded_data(run, folder)
    if recorded and len(own.samples) < len(run.hashes.train):  # DATA may have only a few copies
        with suppress(OSError, ValueError):
            if len(samples := learned_samples(run, recorded)) > len(own.samples):
                own = Training(recorded, samples)
    samples = own.samples or training_samples(run, data)
    return Training(own.data, samples) if samples else None


class Suspects(NamedTuple):
    """The data's groups and factors, and the groups that a shallow layer finds."""

    samples: list[Sample]  # the scored ones
    cues: list[Cue]
    from_training: dict[str | None, list[Example]]  # by the cue's name
    caveats: list[str]

    @classmethod
    def of(
        cls, run: Run, scored: Scored, training: Training | None, batch_size: int, workers: int
    ) -> Suspects:
        samples, trained_on = scored.samples, training.samples if training else []
        searched = _some_of_each_class(trained_on, run.classes)
        suspects = cls(samples, [], {}, [])
        suspects._add_given(run, scored, searched)
        if {sample.path for sample in samples} & {sample.path for sample in trained_on}:
            suspects.caveats.append(
                "The model was trained on some of these images, and knowing them by heart hides a "
                "shortcut. Report on others."
            )
        if suspects.verdict(run, scored.outcomes).level == "likely":
            return suspects
        if not searched:
            suspects.caveats.append(
                "Groups are found in the images that the run was trained on, and those are not at "
                "hand."
            )
            return suspects
        try:
            suspects._add_found(run, searched, batch_size, workers)
        except ValueError as error:
            warnings.warn(f"No groups could be found: {error}", stacklevel=2)
            suspects.caveats.append(
                "No groups could be found in the training images. To test a cue that you suspect, "
                "list the images in a CSV file with a “group” column."
            )
        return suspects

    def verdict(self, run: Run, outcomes: ExitAnswers) -> Verdict:
        labels = [sample.label for sample in self.samples]
        names = dict.fromkeys(name for sample in self.samples for name in sample.cues)
        columns = {name: [sample.cues.get(name) for sample in self.samples] for name in names}
        return Verdict.of(self.cues, labels, _answers(run, outcomes), self.caveats, columns)

    def galleries(self, run: Run, verdict: Verdict, outcomes: ExitAnswers) -> list[TieGallery]:
        """Of the most telling cue."""
        if not verdict.cues:
            return []
        cue, answers = verdict.cues[0], _answers(run, outcomes)
        examples = [
            Example(sample.path, sample.label, value, answer)
            for sample, value, answer in zip(self.samples, cue.values, answers, strict=True)
        ]
        paths = {example.path for example in examples}
        examples += [each for each in self.from_training[cue.name] if each.path not in paths]
        return tie_galleries(verdict.findings[0], examples, run.preprocessing)

    def _add_given(self, run: Run, scored: Scored, training: list[Sample]) -> None:
        labels, answers = [each.label for each in self.samples], _answers(run, scored.outcomes)
        for name, counts in (scored.cues or count_cues(self.samples)).items():
            cue = Cue(name, [sample.cues.get(name) for sample in self.samples], counts)
            if not scored.cues:
                # A test set is often balanced on purpose, which says nothing of training.
                if not judge(cue, labels, answers).strong_ties:
                    continue
                self.caveats.append(
                    f"“{name}” is not known for the training images, and is taken to be spread "
                    "there as it is here."
                )
            self.cues.append(cue)
            self.from_training[name] = [
                Example(each.path, each.label, each.cues.get(name), None) for each in training
            ]

    def _add_found(self, run: Run, training: list[Sample], batch_size: int, workers: int) -> None:
        batches = labelled_batches(run, training, batch_size, workers)
        found = find_groups(run.model, with_progress(batches, "Finding groups"))
        batches = labelled_batches(run, self.samples, batch_size, workers)
        styles = found.assign(with_progress(batches, "Sorting into groups")).tolist()
        self.from_training[None] = [
            Example(sample.path, sample.label, run.classes[group], None)
            for sample, group in zip(training, found.groups.tolist(), strict=True)
        ]
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for sample, group in zip(training, found.groups.tolist(), strict=True):
            counts[sample.label][run.classes[group]] += 1
        tied = {name for name, is_tied in zip(run.classes, found.tied, strict=True) if is_tied}
        self.cues.append(Cue(None, [run.classes[style] for style in styles], counts, tied))


def _answers(run: Run, outcomes: ExitAnswers) -> list[str]:
    return [run.classes[answer] for answer in outcomes.routed(outcomes.answers).tolist()]


def _some_of_each_class(samples: list[Sample], classes: list[str]) -> list[Sample]:
    by_class: dict[str, list[Sample]] = {name: [] for name in classes}
    for sample in sorted(samples, key=lambda sample: sample.path):
        by_class.get(sample.label, []).append(sample)
    most, rng = max(_SEARCHED // len(classes), _SEARCHED_OF_A_CLASS), random.Random(0)
    return [s for each in by_class.values() for s in rng.sample(each, min(len(each), most))]


class NextStep(NamedTuple):
    purpose: str
    words: list[str | Path]

    def command(self, to_share: bool = False) -> str:
        """To be run where this was. `to_share` gives only the name of what lies outside."""

        def text(path: Path) -> str:
            if path.is_relative_to(Path.cwd()):
                return str(path.relative_to(Path.cwd()))
            return path.name if to_share and path.is_absolute() else str(path)

        return shlex.join(
            ["occamnets", *(w if isinstance(w, str) else text(w) for w in self.words)]
        )


def next_steps(
    verdict: Verdict,
    run: Run,
    folder: Path,
    data: DataSource,
    split: str | None,
    training: Training | None,
) -> list[NextStep]:
    scored = [*_arguments(data), *(["--split", split] if split else [])]
    if training is None and verdict.level != "likely":
        words = ["report", folder, *scored, "--train-data", "TRAINING_DATA"]
        return [NextStep("Say where the training images are:", words)]
    trained_on = _arguments(training.data) if training else ["TRAINING_DATA"]

    def beside(suffix: str) -> Path:
        named = folder if folder.name not in ("", "..") else folder.resolve()
        return named.with_name(f"{named.name}-{suffix}")

    if verdict.level == "unknown":
        return []
    if verdict.level == "none":
        words = ["speed-up", folder, *trained_on, "--out", beside("fast")]
        return [NextStep("If the pictures below agree, go on to make it faster:", words)]
    model: list[str | Path] = ["--model", folder]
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
    return [
        NextStep(
            purpose, ["train", *trained_on, *model, "--method", "refit", *balanced, "--out", out]
        ),
        NextStep("Then compare the two:", ["report", folder, *scored, "--compare", out]),
    ]


def _arguments(data: DataSource) -> list[str | Path]:
    words: list[str | Path] = [data.path]
    for role, name in data.columns.items():
        words += [f"--{role}-column", name]
    if data.image_folder is not None:
        words += ["--image-folder", data.image_folder]
    return [*words, *["--skip-bad-files"] * data.skip_bad_files]
