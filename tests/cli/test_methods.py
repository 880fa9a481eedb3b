"""`train` with plain models, debiasing methods, groups and recipes."""

import csv
import shutil

import pytest
import timm
import torch
from torch.testing import assert_close

import occamnets
from occamnets.sources.names import build_plain
from occamnets.training import backprop as training
from occamnets.training.job import read_checkpoint, write_checkpoint
from occamnets.training.supervised import SupervisedJob
from tests.cli import QUICK, error, figures, invoke
from tests.helpers import images, write_coco_on_places


@pytest.fixture
def table(data, tmp_path):
    """Of each class's 12 images, 6 + 2 are for training and 3 + 1 for validation."""
    rows = [
        f"{path},{path.parent.name},{'usual' if i % 4 else 'rare'},{'val' if i > 7 else 'train'}"
        for path in data.glob("train/*/*")
        for i in [int(path.stem)]
    ]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,group,split", *rows]))
    return tmp_path / "list.csv"


@pytest.mark.parametrize("plain", [[], ["--plain"]])
def test_each_method_trains_on_its_own_loss_and_says_whose_groups(plain, table, tmp_path):
    losses = set()
    for method in ("erm", "sd", "upweight", "gdro", "pgi"):
        out = tmp_path / method
        result = figures(
            "train", table, "--out", out, "--epochs", 1, *QUICK, *plain, "--method", method
        )
        groups = {"source": "data", "count": 6, "minority_images": 6}
        assert result["groups"] == (None if method in ("erm", "sd") else groups)
        losses.add(result["history"][0]["loss"])
    assert len(losses) == 5
    assert occamnets.load_run(out).groups == groups


@pytest.mark.parametrize("method", ["gdro", "pgi"])
def test_inferred_groups_and_a_methods_state_resume(method, data, tmp_path, monkeypatch):
    arguments = ["train", data, "--epochs", 2, *QUICK, "--method", method, "--recipe", "bar"]
    arguments += ["--gdro-step" if method == "gdro" else "--pgi-weight", 1, "--resume", "--out"]
    unbroken = invoke(*arguments, tmp_path / "unbroken")
    assert "2 group(s), inferred by JTT; 7 image(s) are in a minority" in unbroken.stderr

    def die_after(job, *args, write=SupervisedJob.write_epoch):
        write(job, *args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SupervisedJob, "write_epoch", die_after)
        invoke(*arguments, tmp_path / "killed")
    monkeypatch.delattr(training, "infer_groups")
    figures(*arguments, tmp_path / "killed")
    states = [read_checkpoint(tmp_path / name)["trainer"] for name in ("killed", "unbroken")]
    for part in ("model", "objective"):
        assert_close(states[0][part], states[1][part], rtol=0, atol=0)
    assert len(states[0]["objective"]["criterion.loss.record.leave"]) == 33


@pytest.mark.filterwarnings("default:There are too few", "default:Every class has a single")
@pytest.mark.parametrize("method", ["upweight", "gdro", "pgi"])
def test_an_empty_hard_set_and_a_single_group(method, data, tmp_path):
    rows = [f"{data}/train/{c}/{i}.png,{c},same" for c in ("red", "blue") for i in range(2)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,group", *rows]))
    arguments = ["train", tmp_path / "list.csv", "--out", tmp_path / "run", "--epochs", 1, *QUICK]
    arguments += ["--plain", "--size", 64, "--method", method, "--overwrite"]
    for extra, warning in (([], "Every class has a single group"), (["--jtt"], "too few images")):
        result = invoke(*arguments, *extra)
        assert result.exit_code == 0
        assert warning in result.stderr


def test_selection_by_the_worst_group(table, data, tmp_path):
    arguments = ["--out", tmp_path / "run", "--epochs", 3, *QUICK, "--select", "worst-group"]
    assert "needs validation images with groups" in error("train", data, *arguments)
    result = figures("train", table, *arguments)
    again = figures("evaluate", tmp_path / "run", table, "--split", "val")
    assert again["worst_group_accuracy"] == max(epoch["score"] for epoch in result["history"])
    assert again["factors"]["group"]["minority_images"] == 3


def test_a_resume_notices_other_groups_and_not_another_order(table, tmp_path):
    arguments = ["train", table, "--out", tmp_path / "run", "--epochs", 1, *QUICK, "--plain"]
    arguments += ["--method", "gdro", "--resume"]
    figures(*arguments)
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header, *reversed(rows)]))
    figures(*arguments)
    table.write_text(table.read_text().replace("usual,train", "rare,train", 1))
    assert "other images, labels or groups" in error(*arguments)


def test_a_checkpoint_from_before_there_were_methods_resumes(run, data, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    state = read_checkpoint(copy)
    del state["groups"], state["trainer"]["objective"]
    for name in ("recipe", "plain", "method", "strength", "jtt", "select"):
        del state["options"][name]
    write_checkpoint(copy, state)
    arguments = ["train", data, "--out", copy, "--epochs", 13, *QUICK, "--resume"]
    assert "started with --method = erm" in error(*arguments, "--method", "sd")
    assert len(figures(*arguments)["history"]) == 13


def test_a_plain_run_scores_and_predicts_and_refuses_what_needs_exits(data, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out.csv"
    figures("train", data, "--out", run, "--epochs", 8, *QUICK, "--plain")
    scores = figures("evaluate", run, data)
    assert (scores["accuracy"], scores["exit_rates"]) == (1, [])
    figures("predict", run, data / "test/red", "--out", out)
    rows = csv.DictReader(out.read_text().splitlines())
    assert [(row["label"], row["exit"]) for row in rows] == [("red", "")] * 2
    for command in (["calibrate", run, data], ["bench", run]):
        assert "has no exits" in error(*command)
    assert type(occamnets.load(run)) is type(occamnets.load_run(run).model)


@pytest.mark.filterwarnings("ignore:The default weight initialization")
@pytest.mark.parametrize("name", ["torchvision/squeezenet1_1", "googlenet", "occam_resnet18_64px"])
def test_a_plain_model_gives_logits_in_training_and_can_be_built_again(name, monkeypatch):
    monkeypatch.setattr(torch.nn.init, "trunc_normal_", lambda *_, **__: None)  # slow
    model, _, blueprint = build_plain(name, 3)
    assert model.train()(images(2, 64)).shape == (2, 3)
    assert repr(blueprint.build()) == repr(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--plain", "--exits", "layer1,layer2"], "has no exits"),
        (["--strength", 1], "--strength is for --method refit"),
        (["--method", "sd", "--strength", 1], "or give --sd-decay"),
        (["--method", "sd", "--jtt"], "uses no groups"),
        (["--recipe", "pretrained"], "Add --pretrained"),
        (["--pretrained", "--method", "pgi"], "Add --recipe finetune"),
    ],
)
def test_options_that_contradict(options, message, data, tmp_path):
    assert message in error("train", data, "--out", tmp_path, *QUICK, *options)


@pytest.mark.parametrize("plain", [[], ["--plain"]])
def test_pretrained_weights_are_kept_unless_finetuned(plain, data, tmp_path, monkeypatch):
    published = timm.create_model("test_resnet").state_dict()
    monkeypatch.setattr(
        "timm.models._builder.load_pretrained", lambda model, **_: model.load_state_dict(published)
    )
    arguments = ["train", data, "--out", tmp_path, "--epochs", 1, *QUICK, "--pretrained", *plain]
    for extra, frozen in ((["--recipe", "pretrained"], True), (["--recipe", "finetune"], False)):
        result = invoke(*arguments, *extra, "--overwrite")
        assert ("The backbone is frozen" in result.stderr) == frozen
        run = occamnets.load_run(tmp_path)
        state = (run.model if plain else run.model.backbone).state_dict()
        kept = {state[key].equal(published[key]) for key in ("conv1.0.weight", "bn1.running_mean")}
        assert (kept, run.options["tau"]) == ({frozen}, None)


def test_coco_on_places_by_its_recipe(tmp_path):
    coco, run = write_coco_on_places(tmp_path / "coco"), tmp_path / "run"
    arguments = ["--model", "test_resnet", "--recipe", "coco_on_places", "--method", "sd"]
    assert (
        figures("train", coco, "--out", run, "--epochs", 1, *arguments)["groups"]["source"]
        == "data"
    )
    opened = occamnets.load_run(run)
    assert (opened.options["lr"], opened.options["epochs"], opened.options["tau"]) == (0.1, 1, 0.5)
    assert (opened.preprocessing.size, opened.preprocessing.crop_share) == (64, 1)
    scores = figures(
        "evaluate", run, coco, "--split", "idtest", "--anomalies", coco / "anotest.h5py"
    )
    assert scores["anomaly_average_precision"] == pytest.approx(0.5)  # they are the same images
    assert list(scores["group_accuracy"]) == ["majority", "minority"]
