"""`train --method lwbc`, `train --committee` and `pretrain`."""

import csv
import shutil

import pytest
import torch
from torch.testing import assert_close

import occamnets
from occamnets.sources.names import open_backbone
from occamnets.training.job import read_checkpoint
from occamnets.training.loop import Trainer
from tests.cli import QUICK, error, figures, invoke
from tests.cli.test_report import Page
from tests.helpers import COLORS, write_photo

LWBC = ["--method", "lwbc", "--epochs", 12, "--members", 5, "--batch-size", 8, "--workers", 0]
LWBC += ["--draws", 12, "--lr", 0.003]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Colour gives the class away, but for one training image of 20 and one validation image."""
    root, rows = tmp_path_factory.mktemp("biased"), []
    for label, other in (("red", "blue"), ("blue", "red")):
        for i in range(24):
            color = other if i in (0, 20) else label
            write_photo(root / f"{label}/{i}.png", COLORS[color], seed=i + 100 * len(label))
            rows.append(f"{label}/{i}.png,{label},{color},{'train' if i < 20 else 'val'}")
    (root / "list.csv").write_text("\n".join(["path,label,group,split", *rows]))
    return root / "list.csv"


@pytest.fixture(scope="module")
def backbone(table):
    out = table.parent.with_name("backbone")
    assert figures("pretrain", table, "--out", out, "--epochs", 2, *QUICK)["images"] == 40
    return out


@pytest.fixture(scope="module")
def lwbc(table, backbone):
    out = table.parent.with_name("lwbc")
    return out, figures("train", table, "--model", backbone, "--out", out, *LWBC)


def test_the_committee_finds_the_two_conflicting_images(lwbc):
    out, result = lwbc
    found = occamnets.load_run(out).committee
    assert [found.paths[i] for i in found.groups.nonzero()] == ["blue/0.png", "red/0.png"]
    assert result["committee"]["enrichment"] == pytest.approx(
        found.weights[found.groups == 1].mean()
    )
    assert result["committee"]["enrichment"] > 3
    assert sum(result["committee"]["conflicting_histogram"]) == 2


def test_the_run_opens_like_any_other(lwbc, table, tmp_path):
    out, result = lwbc
    scores = figures("report", out, table, "--out", tmp_path / "report.html")
    assert scores["accuracy"] == result["validation"]["accuracy"]
    assert figures("evaluate", out, table)["conflicting_accuracy"] is not None
    text = Page(tmp_path / "report.html").text
    assert (
        text.partition("What the committee got wrong")[2].partition("Classes")[0].count("0.png")
        == 2
    )

    files, run = (
        [table.parent / f"{name}/22.png" for name in ("red", "blue")],
        occamnets.load_run(out),
    )
    figures("predict", out, *files, "--out", tmp_path / "out.csv")
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [row["label"] for row in rows] == [
        run.classes[i] for i in run.model(run.read(*files)).argmax(dim=1)
    ]
    assert "has no exits" in error("bench", out)


def test_selection_by_a_named_metric_says_that_it_uses_groups(table, backbone, tmp_path):
    arguments = ["train", table, "--model", backbone, "--out", tmp_path, *LWBC, "--overwrite"]
    for select, key in (("group-balanced", "group_balanced"), ("conflicting", "conflicting")):
        assert "group labels" in invoke(*arguments, "--select", select).stderr
        kept = occamnets.load_run(tmp_path).validation["score"]
        assert figures("evaluate", tmp_path, table)[f"{key}_accuracy"] == kept


@pytest.mark.filterwarnings("ignore:LWBC freezes the backbone")
def test_a_cache_serves_only_its_own_backbone_and_images(table, backbone, tmp_path):
    data, cache = shutil.copytree(table.parent, tmp_path / "data"), tmp_path / "cache"
    arguments = ["train", data / "list.csv", "--out", tmp_path / "run", *LWBC, "--overwrite"]
    arguments += ["--epochs", 4, "--model", backbone]
    assert figures(*arguments, "--features", cache)["features_computed"] == 48
    assert figures(*arguments, "--features", cache)["features_computed"] == 0
    write_photo(data / "red/5.png", COLORS["green"])
    assert figures(*arguments, "--features", cache)["features_computed"] == 1

    other, before = ["--model", "test_resnet", "--size", 32], cache.read_bytes()
    assert "another backbone" in error(*arguments, *other, "--features", cache)
    assert "not a feature cache" in error(*arguments, "--features", data / "list.csv")
    assert cache.read_bytes() == before
    for model in ([], other):  # a run's own cache is made anew
        assert figures(*arguments, *model)["features_computed"] == 48


def test_the_committee_gives_sample_weights_or_groups(lwbc, table, data, tmp_path):
    arguments = ["--out", tmp_path, "--epochs", 1, *QUICK, "--overwrite"]
    alone = figures("train", table, *arguments)
    arguments += ["--committee", lwbc[0]]
    weighted = figures("train", table, *arguments)
    assert weighted["history"][0]["loss"] != alone["history"][0]["loss"]
    assert weighted["weights_from"] == str(lwbc[0])
    groups = figures("train", table, *arguments, "--method", "pgi")["groups"]
    assert groups == {"source": "committee", "count": 2, "minority_images": 2}
    assert "did not see 33 of the training images" in error("train", data, *arguments)


def test_other_images_by_the_same_names_are_not_taken_for_the_committees(lwbc, table, tmp_path):
    data = shutil.copytree(table.parent, tmp_path / "data")
    write_photo(data / "red/0.png", COLORS["green"])
    figures("report", lwbc[0], data / "list.csv", "--out", tmp_path / "report.html")
    gallery = Page(tmp_path / "report.html").text.partition("What the committee got wrong")[2]
    assert gallery.partition("Classes")[0].count("0.png") == 1
    arguments = ["--out", tmp_path / "run", *QUICK, "--committee", lwbc[0]]
    assert "such as red/0.png" in error("train", data / "list.csv", *arguments)


def test_a_committee_may_move_before_a_resume(lwbc, table, tmp_path):
    arguments = ["train", table, "--out", tmp_path / "run", *QUICK, "--resume", "--committee"]
    figures(*arguments, lwbc[0], "--epochs", 1)
    moved = shutil.copytree(lwbc[0], tmp_path / "moved")
    assert len(figures(*arguments, moved, "--epochs", 2)["history"]) == 2


def test_paths_that_would_lose_work_are_refused(lwbc, table, tmp_path):
    out, labels = lwbc[0], table.read_bytes()
    assert "other than predictions" in error("predict", out, table.parent, "--out", table)
    assert table.read_bytes() == labels
    arguments = ["train", table, *QUICK, "--overwrite", "--out"]
    assert "holds the committee" in error(*arguments, out, "--committee", out)
    new = tmp_path / "new"
    assert "not a folder" in error(*arguments, new, *LWBC, "--features", new)


def test_pretraining_moves_the_backbone_and_resumes(table, backbone, tmp_path, monkeypatch):
    def die_in_the_second_epoch(trainer, train_epoch=Trainer.train_epoch):
        if trainer.epochs_done:
            raise KeyboardInterrupt
        return train_epoch(trainer)

    arguments = ["pretrain", table, "--out", tmp_path, "--epochs", 2, *QUICK, "--resume"]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", die_in_the_second_epoch)
        invoke(*arguments)
    assert read_checkpoint(tmp_path)["trainer"]["epochs_done"] == 1
    halfway = open_backbone(str(tmp_path), False, None).model
    figures(*arguments)
    resumed, unbroken = (open_backbone(str(f), False, None).model for f in (tmp_path, backbone))
    assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert not torch.equal(next(halfway.parameters()), next(resumed.parameters()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "lwbc", "--tau", 0.5], "no use for --tau"),
        (["--method", "lwbc", "--epochs", 2], "Train for more"),
        (["--method", "lwbc", "--model", "runs/mistyped"], "no folder runs/mistyped"),
        (["--plain", "--tau", 0.5], "Drop --tau"),
        (["--members", 3], "no use for --members"),
        (["--recipe", "celeba"], "Add --method lwbc"),
        (["--method", "pgi", "--jtt", "--committee", "run"], "Choose one"),
    ],
)
def test_options_that_contradict(options, message, data, tmp_path):
    assert message in error("train", data, "--out", tmp_path, *QUICK, *options)
