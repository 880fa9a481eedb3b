"""The README and the tutorials run as they are written, but on a tiny model and made-up photos."""

import importlib
import re
import shlex
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
from torchvision import datasets

import occamnets
from tests.cli import figures
from tests.cli.test_trained import recorded
from tests.helpers import COLORS, ROOT, as_if_trained, images, write_class_folders, write_photo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # that the photos are too few


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def run(page, replacements=None):
    """Run a page's Python blocks in order, and return the names that they define."""
    script = "\n".join(examples(ROOT / page))
    for old, new in (replacements or {}).items():
        assert old in script
        script = script.replace(old, new)
    exec(script, names := {})
    return names


def commands(page, program="occamnets"):
    """The arguments of each call of `program` in a page's shell blocks."""
    lines = "".join(examples(ROOT / page, "sh")).replace("\\\n", "").splitlines()
    calls = [shlex.split(line, comments=True) for line in lines]
    return [words[1:] for words in calls if words[0] == program]


@pytest.fixture(autouse=True)
def _in_an_empty_folder_without_downloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda model, **_: None)


def test_the_readme(monkeypatch, capsys):
    def digits(root, train, transform, download=False):
        return datasets.FakeData(64 if train else 8, (1, 28, 28), transform=transform)

    monkeypatch.setattr(datasets, "MNIST", digits)
    names = run("README.md", {"resnet18": "test_resnet", "range(8000)": "range(64)"})
    model = names["model"]
    assert model.exit_policy.steps == 2
    assert not model.gradient_stops["exits.0"]
    torch.testing.assert_close(names["logits"], model.eval()(names["images"]))

    def labels(text):
        return re.findall(r"^(Accuracy|plain, \w+|routed|Speed-up[\w ]+)", text, re.M)

    (shown,) = examples(ROOT / "README.md", "text")
    assert labels(shown) == labels(capsys.readouterr().out) != []


@pytest.mark.usefixtures("times")
def test_train_and_serve():
    page = "docs/train-and-serve.md"
    for kind, color in zip(("glass", "metal", "paper"), COLORS.values(), strict=True):
        for i in range(1, 11):
            write_photo(Path("dataset-resized", kind, f"{kind}{i}.jpg"), color, seed=i)
    run(page)
    counts = [len([*Path("photos", split).glob("*/*")]) for split in ("train", "val", "test")]
    assert counts == [15, 12, 3]

    # timm's wheel lacks train.py, so the patch's lines run on that script's variables.
    (patch,) = examples(ROOT / page, "diff")
    backbone = as_if_trained(timm.create_model("test_resnet", num_classes=3), images(4, 32))
    arguments = Namespace(**recorded(img_size=32), smoothing=0.1)
    names = {"model": backbone.train(), "args": arguments, "mixup_active": False}
    exec("\n".join(re.findall(r"^\+ *(\w.*)", patch, re.M)), names)
    model = names["model"]
    names["train_loss_fn"](model(images(4, 32)), torch.arange(4) % 3).backward()
    assert model.exit_policy.steps == 1
    options = commands(page, "python")[-1]
    output = Path(*(options[options.index(name) + 1] for name in ("--output", "--experiment")))
    output.mkdir(parents=True)
    torch.save({"state_dict": model.state_dict(), "args": arguments}, output / "last.pth.tar")

    evaluate, speed_up, compare, (_, served) = commands(page)
    before = figures(*evaluate, "--workers", 0)
    assert (
        figures(*speed_up, "--sizes", 32, "--runtimes", "torch", "--workers", 0)["split"] == "val"
    )
    after = figures(*compare, "--workers", 0)
    assert (before["split"], before["accuracy"]) == ("test", after["original"]["accuracy"])
    assert occamnets.load_run(served).classes == ["glass", "metal", "paper"]
    assert Path(commands(page, "curl")[-1][1].removeprefix("@")).is_file()


@pytest.mark.usefixtures("times")
def test_speed_up_in_python(monkeypatch, capsys):
    """tests/cli/test_speed_up.py runs the page's commands."""
    for name in ("photos", "new-photos"):
        write_class_folders(Path(name))
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), "best.pt")
    monkeypatch.setattr(occamnets, "speed_up", partial(occamnets.speed_up, runtimes=["torch"]))
    run("docs/speed-up.md", {"resnet18": "test_resnet", "classes=6": "classes=3", "112": "32"})
    assert "in service" in capsys.readouterr().out
    saved = occamnets.load_run("fast")
    assert (saved.classes, saved.preprocessing.size) == (list(COLORS), 32)


def test_remove_a_shortcut_on_the_command_line():
    rows = ["img_filename,y,split,place"]
    for i, split in enumerate([0] * 24 + [1] * 4 + [2] * 8):
        bird = i % 2
        place = i // 2 % 2 if split == 2 else bird
        write_photo(Path("birds", f"{i}.png"), COLORS[("red", "blue")[place]], seed=i)
        rows.append(f"{i}.png,{bird},{split},{place}")
    Path("birds/metadata.csv").write_text("\n".join(rows))

    tiny = {"resnet18.a1_in1k": "test_resnet", "224": "32"}
    *_, first, refitted = (
        figures(*(tiny.get(word, word) for word in command), "--workers", 0)
        for command in commands("docs/remove-a-shortcut.md")
    )
    assert Path("runs/first/report.html").is_file()
    assert first["worst_group_accuracy"] == 0  # these birds are nothing but their background
    assert len(refitted["class_groups"]) == 4


def test_remove_a_shortcut_in_python(capsys):
    write_class_folders(Path("photos"), 10, ["blue", "red"])
    names = run("docs/remove-a-shortcut.md", {"160": "64"})
    assert names["found"].tied.all()
    assert capsys.readouterr().out.count("All training images") == 2


@pytest.mark.parametrize("name", ["", ".data", ".debias", ".evaluation"])
def test_the_reference_has_every_public_name(name):
    module = importlib.import_module(f"occamnets{name}")
    listed = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    public = {f"{module.__name__}.{each}" for each in module.__all__} - {"occamnets.debias"}
    assert public <= set(listed)


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    """`mkdocs build` checks the links within docs/."""
    text = (ROOT / page).read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = ROOT / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
