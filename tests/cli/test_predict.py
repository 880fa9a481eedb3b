import json
import os
import subprocess
import sys

import pytest

import occamnets
from occamnets.data.table import PREDICTION_COLUMNS, write_table
from tests.cli import error, figures
from tests.helpers import COLORS, free_port, write_photo


def test_json_lines_keep_text_exactly_where_csv_guards_it(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=one.png", "line\u2028é.png"]
    for name in names:
        write_photo(tmp_path / name, COLORS["blue"])
    for out in ("out.jsonl", "out.jsonl", "out.csv"):
        figures("predict", run, *names, "--out", out)
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(row["path"], row["label"]) for row in rows] == [(name, "blue") for name in names]
    write_table(tmp_path / "same.csv", PREDICTION_COLUMNS, [row.values() for row in rows])
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "same.csv").read_bytes()
    assert b"'=one.png" in (tmp_path / "out.csv").read_bytes()

    for other in ('{"file_name": "a.png", "label": "cat"}\n', "5\n", "not JSON"):
        (tmp_path / "metadata.jsonl").write_text(other)
        assert "other than predictions" in error("predict", run, *names, "--out", "metadata.jsonl")


def test_the_top_k_are_the_likeliest_labels_in_order(run, data, tmp_path):
    opened, path = occamnets.load_run(run), next(data.glob("test/red/*"))
    scores = opened.model(opened.read(path)).softmax(dim=1)[0].tolist()
    expected = sorted(zip(scores, opened.classes, strict=True), reverse=True)
    for name, k in (("p.csv", 3), ("p.csv", 2), ("p.jsonl", 2), ("p.jsonl", 9)):
        figures("predict", run, path, "--out", tmp_path / name, "--top-k", k, "--workers", 0)
    row = json.loads((tmp_path / "p.jsonl").read_text())
    assert [(row[f"confidence{k}"], row[f"label{k}"]) for k in ("", "_2", "_3")] == [
        (pytest.approx(score, abs=2e-4), label) for score, label in expected
    ]
    header, cells = (line.split(",") for line in (tmp_path / "p.csv").read_text().splitlines())
    assert header == [*PREDICTION_COLUMNS, "label_2", "confidence_2"]
    assert cells == [str(row[name]) for name in header]

    (tmp_path / "p.csv").write_bytes(b"path,label,confidence,exit,my,notes\r\n")
    assert "other than predictions" in error("predict", run, path, "--out", tmp_path / "p.csv")


def test_two_processes_write_the_file_that_one_does(run, data, tmp_path):
    command = [
        "predict",
        run,
        data / "train/red/3.png",
        data,
        "--batch-size",
        "1",
        "--workers",
        "0",
    ]
    expected = figures(*command, "--out", tmp_path / "one.csv")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "occamnets"]
    printed = subprocess.check_output(
        [*launch, *command, "--out", tmp_path / "two.csv", "--device", "cpu", "--json"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert json.loads(printed)["images"] == expected["images"] >= 40
    assert (tmp_path / "two.csv").read_bytes() == (tmp_path / "one.csv").read_bytes()
