"""The scripts behind the pages on speed, on the committee and on shift."""

import json
from functools import partial

import lwbc
import pytest
import risk_control
import shift
import speed_up
import two_lines
from common import DOCS, RESULTS, fill_marked
from recorded import Recorded


@pytest.mark.parametrize(("name", "script"), [("committee", lwbc), ("shift", shift)])
def test_the_docs_show_the_recorded_runs(name, script, tmp_path):
    page = (DOCS / "results.md").read_text("utf-8")
    assert f"<!-- {name} " in page
    table = partial(script.table, Recorded(RESULTS / f"{name}.json", tmp_path))
    assert fill_marked(page, table, name) == page


@pytest.mark.parametrize("file", speed_up.PAGES, ids=lambda file: file.name)
def test_the_docs_show_the_recorded_cascades(file):
    page = file.read_text("utf-8")
    assert "ResNet-18, TrashNet" in page
    assert fill_marked(page, speed_up.table, "cascade ") == page


def test_the_speed_page_shows_the_recorded_draws():
    draws = json.loads((RESULTS / "risk_control.json").read_bytes())["results"]
    assert risk_control.table(draws) in (DOCS / "speed.md").read_text("utf-8")


def test_the_accuracy_page_shows_the_recorded_loops():
    results = json.loads((RESULTS / "two_lines.json").read_bytes())["results"]
    assert two_lines.table(results) in (DOCS / "results.md").read_text("utf-8")


def test_validation_chooses_and_nothing_runs_twice(tmp_path):
    recorded, calls = Recorded(tmp_path / "runs.json", tmp_path), []

    def measure(rate, seed):
        calls.append((rate, seed))
        return {"val": rate / 10, "test": (4 - rate + seed) / 10}

    for _ in range(2):
        recorded.tune_and_repeat("a", (1, 2), measure)
    assert calls == [(1, 0), (2, 0), (2, 1), (2, 2)]
    assert (recorded.cell("a, 2", "test"), recorded.cell("a, 1", "test")) == (
        "30.0 ± 10.0",
        "30.0 (n=1)",
    )
