"""The examples in the README and the docs run as they are written."""

import re
import subprocess
import sys
import warnings

import pytest

from tests.cli import figures
from tests.helpers import COLORS, ROOT, write_class_folders, write_photo

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a page's examples in an empty folder, and returns what they printed."""

    def run(page):
        monkeypatch.chdir(tmp_path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that the examples' data is too little
            exec("\n".join(examples(ROOT / page)), {})
        return capsys.readouterr().out

    return run


def run_in_a_new_process(script, folder):
    (folder / "example.py").write_text(script, "utf-8")
    result = subprocess.run(
        [sys.executable, "example.py"], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_readme(run):
    printed = run("README.md")
    assert "plain int8" in printed
    assert "Speed-up over the equally optimised model" in printed


def test_speed_up(run, tmp_path):
    printed = run("docs/speed-up.md")
    assert "held-out images agreement was" in printed
    assert "in service" in printed
    assert (tmp_path / "fast.onnx").is_file()


@pytest.mark.filterwarnings("default::UserWarning")
def test_train_an_occamnet(run, tmp_path):
    page = ROOT / "docs/train-an-occamnet.md"
    assert "Speed-up over the equally optimised model" in run(page)

    write_class_folders(tmp_path / "photos")
    for color, pixel in COLORS.items():
        write_photo(tmp_path / "test-photos" / color / "new.png", pixel, seed=9)
    for line in examples(page, "sh")[0].splitlines():
        figures(*line.split()[1:])
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 4


def test_serving(run, tmp_path):
    printed = run("docs/serving.md")
    assert "Agreement with the last exit" in printed
    assert (tmp_path / "curve.png").is_file()


def test_debias():
    arrays, example, _ = examples(ROOT / "docs/debias.md")
    exec(arrays, names := {})
    assert names["result"].refitted.against > names["result"].ordinary.against
    exec(example, names := {})
    assert names["criterion"].log_weights.any()


def test_remove_a_shortcut(tmp_path, monkeypatch, capsys):
    write_class_folders(tmp_path / "photos", 10, ["blue", "red"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda model, **_: None)
    (example,) = examples(ROOT / "docs/remove-a-shortcut.md")
    exec(example, {})
    printed = capsys.readouterr().out
    assert "A shortcut is likely, in 2 of the 2 classes" in printed
    assert printed.count("All training images") == 2


def test_committee():
    *_, example = examples(ROOT / "docs/debias.md")
    exec(example, names := {})
    assert names["logits"].shape == (40, 2)
    assert names["model"].exits[1].classifier.weight.grad.any()


def test_data_and_evaluation(capsys):
    for page in ("data", "evaluation"):
        (example,) = examples(ROOT / f"docs/{page}.md")
        exec(example, {})
    printed = capsys.readouterr().out
    assert "torch.Size([200, 3, 64, 64]) torch.Size([200, 64, 64])" in printed
    assert "worst-group accuracy" in printed


def test_each_loop_updates_the_exit_policy(tmp_path):
    setup, *loops = examples(ROOT / "docs/loops.md")
    report = "print('\\ntrained:', bool(model.exit_policy.steps > 0))\n"
    script = setup + "".join(loop + report for loop in loops)
    printed = run_in_a_new_process(script, tmp_path)
    assert re.findall(r"^trained: (\w+)", printed, re.MULTILINE) == ["True"] * 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
