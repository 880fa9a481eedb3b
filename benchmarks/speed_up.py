"""Speed up a trained model, and set the cascades against plain int8 on unseen photos.

    python benchmarks/speed_up.py JOB PHOTOS    # such as resnet18_trashnet dataset-resized
    python benchmarks/speed_up.py tables

cascades/jobs.py lists the jobs. Run it on an idle machine. The weights and cascades go to
runs/speed_up, and the figures to the results and the docs. It fails if a target is missed.
"""

import json
import sys
from pathlib import Path
from typing import Any

from cascades import picture
from cascades.jobs import JOBS, Case
from common import DOCS, RESULTS, cpu_name, fill_marked, markdown_table, write_results

PAGES = DOCS / "speed.md", DOCS.parent / "README.md"
ONE_POINT = 0.01 + 1e-4  # the results are rounded
Figures = dict[str, Any]


def recorded() -> dict[tuple[str, str], Figures]:
    """By the job's title and the case's name."""
    files = {job.title: RESULTS / f"speed_up_{name}.json" for name, job in JOBS.items()}
    return {
        (title, name): figures
        for title, file in files.items()
        if file.exists()
        for name, figures in json.loads(file.read_text())["results"]["cases"].items()
    }


def headline() -> dict[tuple[str, str], Figures]:
    """The cases that the README shows, which leave the image sizes to `speed_up`."""
    return {key: figures for key, figures in recorded().items() if key[1] != "exits alone"}


def speedup(figures: Figures, baseline: str) -> float:
    return figures["test"][baseline]["ms"] / figures["test"]["cascade"]["ms"]


def loss(figures: Figures, variant: str = "cascade") -> float:
    return figures["test"]["original"]["accuracy"] - figures["test"][variant]["accuracy"]


def misses(case: Case, figures: Figures) -> list[str]:
    slow = [f"{case.least:g}x {case.baseline}"] * (speedup(figures, case.baseline) < case.least)
    return slow + ["the test loss"] * (loss(figures) > ONE_POINT)


def table(kind: str) -> str:
    row = {"headline": _headline_row, "speeds": _speed_row, "steps": _step_row}[kind]
    cases = (headline() if kind == "headline" else recorded()).items()
    return markdown_table([{"Model": title, "Case": name, **row(x)} for (title, name), x in cases])


def _headline_row(figures: Figures) -> dict[str, str]:
    row = _speed_row(figures)
    return {key: row[key] for key in ("Over float", "Over int8", "Points lost", "int8 loses")}


def _speed_row(figures: Figures) -> dict[str, str]:
    baselines = {"Over float": "original", "Over int8": "int8", "Over OpenVINO": "OpenVINO int8"}
    return {title: f"{speedup(figures, name):.2f}x" for title, name in baselines.items()} | {
        "Accuracy": f"{figures['test']['cascade']['accuracy']:.1%}",
        "Points lost": f"{round(100 * loss(figures), 1) + 0:.1f}",
        "int8 loses": f"{round(100 * loss(figures, 'int8'), 1) + 0:.1f}",
    }


def _step_row(figures: Figures) -> dict[str, str]:
    steps = (f"{step}: {share:.0%}" for step, share in figures["steps"].items())
    return {
        "Steps, and the photos that each answers": "<br>".join(steps),
        "Minutes to make": f"{figures['minutes']:.1f}",
    }


def main(name: str, folder: str | None = None) -> None:
    cases = {}
    if name != "tables":
        from cascades.contest import contest

        cases = contest(JOBS[name], Path(folder), Path("runs/speed_up", name))
        write_results(f"speed_up_{name}", {"cpu": cpu_name(), "cases": cases})
    for page in PAGES:
        page.write_text(fill_marked(page.read_text("utf-8"), table, "cascade "), "utf-8")
    picture.draw(headline(), DOCS / "cascades.png")
    print(table("speeds"), table("steps"), sep="\n")
    missed = {case: misses(JOBS[name].cases[case], figures) for case, figures in cases.items()}
    if missed := {case: what for case, what in missed.items() if what}:
        sys.exit(f"Missed: {missed}")


if __name__ == "__main__":
    main(*sys.argv[1:])
