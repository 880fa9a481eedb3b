"""Look for a run's shortcuts, and write the self-contained HTML page that shows them."""

import base64
import io
import random
import warnings
from dataclasses import replace
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
from matplotlib.figure import Figure
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from occamnets._common.display import Table, printable
from occamnets._common.files import replacing
from occamnets._common.probe import model_name
from occamnets.data.samples import GROUP_SOURCES, Sample, count_cues
from occamnets.debias import find_groups
from occamnets.evaluation import charts, gallery, result
from occamnets.evaluation.answers import ExitAnswers
from occamnets.evaluation.scoring import EvaluationSet
from occamnets.evaluation.shortcuts import Cue, Verdict, judge
from occamnets.serve.routers import Cascade
from occamnets.store.run import Run

# The most training images in which to find groups, unless that leaves a class fewer than 20.
_SEARCHED, _SEARCHED_OF_A_CLASS = 4000, 20
_DEEPEST = 3  # parts of a path that the page shows, as in train/cat/1.jpg


class Side(NamedTuple):
    """One of the runs on the page, and how it did."""

    name: str
    run: Run
    answers: ExitAnswers
    evaluation: result.Evaluation
    verdict: Verdict

    @property
    def facts(self) -> dict[str, str]:
        """What the page says of the model, and of how it was trained."""
        run, kind = self.run, "with exits" if self.evaluation.exit_rates else "plain"
        kind = "a cascade" if isinstance(run.model, Cascade) else kind
        name = Path(run.options["model"]).name or model_name(run.model)  # it may be a run's folder
        method = run.options.get("method", "erm" if run.data_fingerprint else "not recorded")
        if run.groups:
            method += f", with groups {GROUP_SOURCES[run.groups['source']]}"
        elif run.options.get("committee"):
            method += ", with a committee's sample weights"
        if (select := run.options.get("select")) not in (None, "accuracy", "class-balanced"):
            method += f"; {select} accuracy chose the epoch, which uses group labels"
        return {"Model": f"{name}, {kind}, {run.preprocessing.size} px", "Method": method}


def judge_runs(
    images: EvaluationSet, folders: list[Path], training: list[Sample], anomalies: Path | None
) -> list[Side]:
    """Score the runs in `folders`, and judge them all by the cues that are found for the first."""
    sides: list[Side] = []
    for folder in folders:
        run = images.runs[folder]
        answers, evaluation = images.score(run, None if sides else anomalies)
        named = [run.classes[answer] for answer in answers.routed(answers.answers).tolist()]
        if sides:
            verdict = replace(sides[0].verdict, answers=named)
        else:
            verdict = _look_for_shortcuts(images, training, named)
        sides.append(Side(_name(folder, folders), run, answers, evaluation, verdict))
    return sides


def _name(folder: Path, folders: list[Path]) -> str:
    """Name a run after its folder, and after the parent too if another folder has that name."""
    own = folder.resolve()
    clashes = any(each != own and each.name == own.name for each in map(Path.resolve, folders))
    return f"{own.parent.name}/{own.name}" if clashes else own.name


def _look_for_shortcuts(
    images: EvaluationSet, training: list[Sample], answers: list[str]
) -> Verdict:
    """Try the data's groups and factors and then, unless one is a likely shortcut, a style."""
    samples, searched = images.samples, _some_of_each_class(training, images.run.classes)
    labels, cues, caveats = [sample.label for sample in samples], [], []
    columns = {name: [sample.cues.get(name) for sample in samples] for name in count_cues(samples)}
    for name, counts in (images.training_cues or count_cues(samples)).items():
        cue = Cue(name, columns[name], counts, examples=[(s, s.cues.get(name)) for s in searched])
        if not images.training_cues:
            if not judge(cue, labels, answers).strong_ties:
                continue  # a test set is often balanced on purpose, which says nothing of training
            caveats.append(
                f"“{name}” is not known for the training images, and is taken to be spread "
                "there as it is here."
            )
        cues.append(cue)
    if {sample.path for sample in samples} & {sample.path for sample in training}:
        caveats.append(
            "The model was trained on some of these images, and memorised images hide a shortcut. "
            "Run the report on other images."
        )
    if (verdict := Verdict(cues, labels, answers, caveats, columns)).level == "likely":
        return verdict
    caveat = "Finding groups needs the images that the run was trained on, which were not found."
    if searched:
        try:
            return replace(verdict, cues=[*cues, _find_style(images, searched)])
        except ValueError as error:
            warnings.warn(f"No groups could be found: {error}", stacklevel=2)
            caveat = (
                "No groups could be found in the training images. To test a cue that you suspect, "
                "list the images in a CSV file with a “group” column."
            )
    return replace(verdict, caveats=[*caveats, caveat])


def _some_of_each_class(samples: list[Sample], classes: list[str]) -> list[Sample]:
    by_class: dict[str, list[Sample]] = {name: [] for name in classes}
    for sample in sorted(samples, key=lambda sample: sample.path):
        by_class.get(sample.label, []).append(sample)
    most, rng = max(_SEARCHED // len(classes), _SEARCHED_OF_A_CLASS), random.Random(0)
    return [s for each in by_class.values() for s in rng.sample(each, min(len(each), most))]


def _find_style(images: EvaluationSet, training: list[Sample]) -> Cue:
    """Make a cue of the class that each image looks like to the model's shallow layers."""
    run, names = images.run, images.run.classes
    found = find_groups(run.model, images.batches(run, training, "Finding groups"))
    styles = found.assign(images.batches(run, images.samples, "Sorting into groups")).tolist()
    examples = list(zip(training, (names[group] for group in found.groups.tolist()), strict=True))
    counts = count_cues([Sample(s.path, s.label, group=style) for s, style in examples])["group"]
    tied = {name for name, is_tied in zip(names, found.tied, strict=True) if is_tied}
    return Cue(None, [names[style] for style in styles], counts, tied, examples)


def write_page(
    file: Path, images: EvaluationSet, sides: list[Side], next_steps: dict[str, str], speed: bool
) -> None:
    """Write the page about the first side. Jinja escapes every name, and pictures are embedded.

    Args:
        next_steps: commands, by their purpose.
        speed: whether to time the model, for the speed curve.
    """
    _, run, answers, evaluation, verdict = sides[0]
    paths = [sample.path for sample in images.samples]
    figures = {"factors": charts.factor_gaps(evaluation)} if evaluation.factors else {}
    if evaluation.exit_rates:
        figures["exits"] = charts.exit_shares(evaluation)
    if evaluation.exit_rates and speed:
        batch = run.read(*islice(cycle(paths), images.batch_size))
        figures["speed"] = charts.speed(*charts.speed_curve(run.model, answers, batch))
    if run.committee:
        figures["committee"] = charts.committee(run.committee, run.committee.conflicting)
    ties = gallery.tie_examples(verdict, images.samples)
    cards = gallery.galleries(run, paths, answers)
    rows: Any = chain(*ties.values(), cards.values())

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(svg=_svg, jpeg=_jpeg, picture=partial(gallery.picture, run))
    environment.filters["short"] = _short_names({shown.path for shown in chain(*rows)}).get
    page = environment.get_template("report.html").render(
        run=sides[0],
        other=sides[1] if len(sides) > 1 else None,
        images=images,
        next_steps=next_steps,
        paired_change=result.paired_change,
        score_table=score_table,
        group_table=_group_table,
        trusted_images=result.TRUSTED_IMAGES,
        figures=figures,
        reliability=charts.reliability(answers),
        ties=ties,
        galleries=cards,
        committee=run.committee and run.committee.summary(),
        hard_images=run.committee and gallery.hard_images(run.committee, images.data.path),
    )
    with replacing(file) as draft:
        draft.write_text(printable(page), encoding="utf-8")


def score_table(first: Side, second: Side) -> Table:
    """Set two runs' overall scores side by side, and those on the first's most telling cue."""

    def scores(side: Side) -> dict[str, Any]:
        rows: dict[str, Any] = {"accuracy": side.evaluation.accuracy}
        rows |= side.evaluation.overall_scores()
        for each in side.verdict.results:
            if each.cue == first.verdict.results[0].cue and each.strong_ties:
                rows["agreeing with the cue"] = each.overall.keeping.value
                rows["going against it"] = each.overall.against.value
        return rows

    ones, others = scores(first), scores(second)
    rows = [(name, *result.side_by_side(ones[name], others.get(name))) for name in ones]
    return Table(("score", first.name, second.name, "points"), rows)


def _group_table(first: Side, second: Side) -> Table:
    """Compare two runs by class and group, or else by class. The lowest scores come first."""

    def scores(of: result.Evaluation) -> dict[tuple[str, ...], float]:
        return {
            (f"{each.label}, {each.group}", result.image_count(each.images)): each.accuracy
            for each in of.class_groups
        } or {(label,): score for label, score in of.class_accuracy.items()}

    ones, others = scores(first.evaluation), scores(second.evaluation)
    worst = sorted(ones, key=lambda key: min(ones[key], others[key]))[: result.LISTED_GROUPS]
    cut, by_group = result.worst_of(len(ones)), first.evaluation.class_groups
    names = (f"class and group{cut}", "images") if by_group else (f"class{cut}",)
    rows = [(*key, *result.side_by_side(ones[key], others[key])) for key in worst]
    return Table((*names, first.name, second.name, "points"), rows)


def _short_names(paths: set[Path]) -> dict[Path, str]:
    """Cut paths to what tells them apart, so that a shared page does not show where they are."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths) and depth < _DEEPEST:
        depth += 1
    return {path: "/".join(path.parts[-depth:]) for path in paths}


def _svg(figure: Figure) -> str:
    """Embed a chart. Its text stays text, so that the browser's fonts can draw any script."""
    content = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(printable(content.getvalue()).encode())
    return f"data:image/svg+xml;base64,{encoded.decode()}"


def _jpeg(picture: Tensor) -> str:
    to_pil_image(picture).save(content := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
