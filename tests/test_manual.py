"""The examples in the how-to guides and the reference run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.test_docs import examples, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # that the images are too few


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_loop_updates_the_exit_policy():
    """In a process of its own, since Accelerate and Lightning change global state."""
    setup, *blocks = examples(ROOT / "docs/training.md")
    report = "print('\\nsteps:', int(model.exit_policy.steps))\n"
    Path("example.py").write_text(setup + "".join(block + report for block in blocks), "utf-8")
    result = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    steps = re.findall(r"^steps: (\d+)", result.stdout, re.MULTILINE)
    assert steps == ["2"] * 4 + ["0"] * 2 + ["2"]  # two of the examples only wrap


@pytest.mark.usefixtures("times")
def test_serving(capsys):
    run("docs/serving.md", {"resnet18": "test_resnet"})
    assert "Agreement with the last exit" in capsys.readouterr().out
    assert Path("curve.png").is_file()


def test_method():
    names = run("docs/method.md", {"resnet18": "test_resnet"})
    assert names["result"].refitted.against > names["result"].ordinary.against
    assert names["criterion"].log_weights.any()
    assert names["logits"].shape == (40, 2)
    assert names["model"].exits[1].classifier.weight.grad.any()


def test_data_and_evaluation(capsys):
    run("docs/cli.md", {"resnet18": "test_resnet"})
    printed = capsys.readouterr().out
    assert "torch.Size([200, 3, 64, 64]) torch.Size([200, 64, 64])" in printed
    assert "worst-group accuracy" in printed
