"""The commands take what a user's own loop wrote of a wrapped model."""

import json
from argparse import Namespace

import pytest
import safetensors.torch
import timm
import torch
from torch.testing import assert_close

import occamnets
from occamnets.sources.opening import Source, open_model
from tests.cli import error, figures
from tests.cli.test_trained import prefixed, recorded
from tests.helpers import COLORS, as_if_trained, images

BATCH = images(4, 32)
PUBLISHED = occamnets.Preprocessing(32, [0.5] * 3, [0.5] * 3, 0.95)
pytestmark = pytest.mark.filterwarnings("ignore:.* too few", "ignore:At these thresholds")


def wrapped(is_trained=True, **options):
    backbone = timm.create_model("test_resnet", num_classes=3)
    model = occamnets.wrap(as_if_trained(backbone, BATCH) if is_trained else backbone, **options)
    occamnets.OccamLoss()(model.train()(BATCH), torch.arange(4) % 3)
    model.set_gates(0.5, read_margin=True)
    return model.eval()


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names.txt").write_text("\n".join(COLORS))


@pytest.mark.parametrize(
    "options",
    [
        {"is_trained": False},
        {"keep_head": True, "max_head_width": 8},
        {"keep_head": False, "exits": ["act1", "layer2", "layer4"]},
    ],
)
def test_a_state_dict_says_how_it_was_wrapped(options, tmp_path):
    model = wrapped(**options)
    torch.save({"state_dict": torch.nn.ModuleDict({"net": model}).state_dict()}, "last.ckpt")
    run = open_model(
        Source("test_resnet", weights=tmp_path / "last.ckpt", as_published=True), "cpu"
    )
    assert (run.model.exit_names, run.preprocessing) == (model.exit_names, PUBLISHED)
    assert_close(run.model.forward_exits(BATCH)[:3], model.forward_exits(BATCH)[:3])


def test_what_a_file_does_not_say_is_asked_for():
    model = wrapped()
    safetensors.torch.save_file(prefixed("module.", model.state_dict()), "best.safetensors")
    assert "resnet50 --weights" in error("save", "best.safetensors", "--out", "mine")
    command = ["save", "test_resnet", "--weights", "best.safetensors", "--out", "mine"]
    exits = ",".join(model.exit_names)
    assert f"--exits {exits}." in error(*command)
    assert "State --crop" in error(*command, "--exits", exits)
    command += ["--exits", exits, "--as-published"]
    assert "--classes FILE" in error(*command)
    figures(*command, "--classes", "names.txt")
    run = occamnets.load_run("mine")
    assert (run.classes, run.preprocessing) == (list(COLORS), PUBLISHED)
    assert_close(run.model(BATCH), model(BATCH))


@pytest.mark.usefixtures("times")
def test_timms_checkpoint_needs_only_the_class_names(data, tmp_path):
    model, quick = wrapped(), ["--split", "test", "--classes", "names.txt", "--workers", 0]
    arguments = Namespace(**recorded(img_size=32))
    torch.save({"state_dict": model.state_dict(), "args": arguments}, best := "model_best.pth.tar")
    paths = sorted(data.glob("test/*/*"))
    batch = occamnets.Run(model, [], PUBLISHED, {}, {}, 0).read(*paths)
    expected = [list(COLORS)[number] for number in model(batch).argmax(dim=1)]

    predict = ["predict", best, data / "test", "--out", "p.jsonl"]
    assert "--classes FILE" in error(*predict)
    figures(*predict, *quick[2:])
    rows = map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines())
    assert [row["label"] for row in rows] == expected
    right = sum(name == path.parent.name for name, path in zip(expected, paths, strict=True))
    assert figures("evaluate", best, data, "--workers", 0)["accuracy"] == right / 4

    assert "--exit-rates" in error("bench", best)
    assert "with --out" in error("calibrate", best, data, *quick)
    point = figures("calibrate", best, data, *quick, "--speedup", 1e-3, "--out", "mine")
    assert occamnets.load("mine").thresholds.tolist() == point["thresholds"]
    figures("speed-up", best, data, *quick, "--sizes", 32, "--runtimes", "torch", "--out", "fast")
    for run in map(occamnets.load_run, ("mine", "fast")):
        assert (run.classes, run.preprocessing) == (list(COLORS), PUBLISHED)
    occamnets.save(model, "mine")  # calibrating gave the folder no history to protect


def test_a_saved_folder_is_asked_only_for_what_it_lacks(data):
    occamnets.save(wrapped(), "mine")
    once = ["--exit-rates", "0,0,1", "--repeats", 1, "--batch-size", 2]
    assert figures("bench", "mine", *once)["batch_shape"] == [2, 3, 32, 32]
    assert "--as-published" in error("evaluate", "mine", data)
    stated = figures("evaluate", "mine", data, "--as-published", "--workers", 0)

    occamnets.save(occamnets.load("mine"), "mine", preprocessing=PUBLISHED)
    assert figures("evaluate", "mine", data, "--workers", 0) == stated
