"""A command leaves its folder whole, and says so in one line when it cannot."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

import occamnets
from occamnets._common.files import claiming
from occamnets.store.run import load_backbone
from occamnets.training.job import read_checkpoint, write_checkpoint
from occamnets.training.loop import Trainer
from occamnets.training.options import RECIPES
from tests.cli import error, figures, invoke
from tests.helpers import images, left_by_each_kill, write_class_folders
from tests.released import COMMANDS, RELEASES, TRAINING

FROZEN = RELEASES[0]
PHOTOS = FROZEN / "photos"
PLAIN = [*COMMANDS["plain-run"][1:], *TRAINING]


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(FROZEN / name, tmp_path / "out")


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.delattr(Trainer, "train_epoch")


def two_sets(kills, read):
    """The distinct things that `read` finds, in order."""
    return [found for found, _ in groupby(map(read, kills))]


def test_overwriting_a_committee_run_leaves_it_or_the_new_run_whole(copy, tmp_path):
    def read(folder):
        run = occamnets.load_run(folder)
        names = sorted(path.name for path in folder.glob("[!.]*"))
        return run.classes, run.model(images(1, 32)).tolist(), names

    out, other = copy("committee-run"), write_class_folders(tmp_path / "d", 3, ["red", "green"])
    before = read(out)
    train = ["train", other, "--out", out, *PLAIN, "--epochs", 1, "--overwrite"]
    kills = left_by_each_kill(out, lambda: figures(*train))
    assert two_sets(kills, read) == [before, read(out)]
    assert read(out)[::2] == (
        ["green", "red"],
        ["checkpoint.pt", "config.json", "model.safetensors", "run.json", "trained-on.safetensors"],
    )


@pytest.mark.filterwarnings("ignore:3 different images are too few")
def test_thresholds_and_their_record_change_together(copy):
    def read(folder):
        run = occamnets.load_run(folder)
        assert run.model.thresholds.tolist() == pytest.approx(run.calibration["thresholds"])
        return run.calibration["batch_size"], (folder / "calibration.png").exists()

    out = copy("occamnet-run")
    calibrate = ["calibrate", out, PHOTOS, "--split", "all", "--workers", 0, "--batch-size", 5]
    before, _ = read(out)
    kills = left_by_each_kill(out, lambda: figures(*calibrate))
    assert two_sets(kills, read) == [(before, False), (5, True)]


def test_a_backbone_and_its_checkpoint_change_together(copy):
    def read(folder):
        weight = next(load_backbone(folder).model.parameters())
        state = read_checkpoint(folder)["trainer"]
        assert torch.equal(weight, state["model"]["online.0.conv1.0.weight"])
        return state["epochs_done"]

    out = copy("backbone")
    again = [*COMMANDS["backbone"][1:], *TRAINING, "--epochs", 3, "--resume"]
    kills = left_by_each_kill(out, lambda: figures("pretrain", PHOTOS, "--out", out, *again))
    assert two_sets(kills, read) == [2, 3]


def test_a_second_writer_is_refused(copy):
    out = copy("plain-run")
    with ThreadPoolExecutor(1) as first:
        claim = claiming(out)
        first.submit(claim.__enter__).result()
        for command in (
            ["train", PHOTOS, "--out", out, *PLAIN, "--overwrite"],
            ["train", PHOTOS, "--out", out, "--method", "lwbc", "--model", out, "--overwrite"],
            ["pretrain", PHOTOS, "--out", out, "--model", "frozen_resnet"],
            ["calibrate", out, PHOTOS],
        ):
            assert "Another process is writing" in error(*command)
        first.submit(claim.__exit__, None, None, None).result()


@pytest.mark.filterwarnings("default:.*again from the checkpoint")
@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    "damage", [lambda file: file.unlink(), lambda file: file.write_text("cut")]
)
def test_resuming_mends_lost_weights_or_says_that_it_cannot(damage, copy):
    out = copy("plain-run")
    resume = ["train", PHOTOS, "--out", out, *PLAIN, "--resume", "--epochs"]
    assert "2 epochs already, which is more than --epochs 1" in error(*resume, 1)

    damage(out / "model.safetensors")
    assert "Writing the model again" in invoke(*resume, 2).stderr
    expected = occamnets.load_run(FROZEN / "plain-run").model(images(2, 32))
    torch.testing.assert_close(occamnets.load_run(out).model(images(2, 32)), expected)

    state = read_checkpoint(out)
    state["history"][0]["accuracy"] = 1.0
    write_checkpoint(out, state)
    damage(out / "model.safetensors")
    assert "The best epoch was 1, and the checkpoint has only epoch 2" in error(*resume, 2)


@pytest.mark.usefixtures("no_training")
def test_no_room_is_found_before_training(tmp_path, monkeypatch):
    train = ["train", PHOTOS, *PLAIN, "--out"]
    assert invoke(*train, tmp_path / "run", "--size", 100_000).exit_code == 2
    monkeypatch.setattr(Trainer, "__init__", lambda *_, **__: torch.empty(2**58))
    assert "not enough memory. Lower --size" in error(*train, tmp_path / "run")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "its disk has 0.0 MB free" in error(*train, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_resumes_at_its_own_rate_whatever_the_default_now_is(copy, monkeypatch):
    recipe = RECIPES["default"]
    monkeypatch.setitem(RECIPES, "default", replace(recipe, plain_lr=0.1))
    resume = ["train", PHOTOS, "--out", copy("plain-run"), *PLAIN, "--resume", "--epochs", 3]
    assert "started with --lr = 0.001, not 0.1" in error(*resume, "--lr", 0.1)
    assert len(figures(*resume)["history"]) == 3


@pytest.mark.parametrize("command", ["train", "pretrain"])
def test_a_class_folder_is_not_taken_for_the_run(command, tmp_path):
    write_class_folders(tmp_path)
    arguments = [command, tmp_path, "--model", "frozen_resnet", "--out", tmp_path / "red"]
    assert "holds some of the images" in error(*arguments)


def fields(content, path=()):
    """The path to each value, in an object and those inside it."""
    for key, value in content.items():
        yield (*path, key)
        if isinstance(value, dict) and key not in (
            "options",
            "validation",
            "calibration",
            "groups",
        ):
            yield from fields(value, (*path, key))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("occamnet-run", "config.json"),
        ("plain-run", "run.json"),
        ("committee-run", "config.json"),
        ("committee-run", "committee.json"),
    ],
)
def test_a_wrong_type_in_any_field_gets_one_message(name, file, copy):
    out = copy(name)
    text = (out / file).read_text()
    for *parents, key in fields(json.loads(text)):
        inner = content = json.loads(text)
        for parent in parents:
            inner = inner[parent]
        inner[key] = [7] if isinstance(inner[key], str) else "seven"
        (out / file).write_text(json.dumps(content))
        with pytest.raises(ValueError, match=f"{file} is damaged|cannot be built"):
            occamnets.load_run(out)


@pytest.mark.parametrize("count", [0, 7, 10**13])
@pytest.mark.parametrize("name", ["occamnet-run", "plain-run", "committee-run"])
def test_an_edited_number_of_classes(name, count, copy):
    config = copy(name) / "config.json"
    config.write_text(re.sub(r'(?<="num_classes": )\d+', str(count), config.read_text()))
    with pytest.raises(ValueError, match=rf"config\.json .* edited: .*\(num_classes is {count},"):
        occamnets.load(config.parent)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_folder_whose_name_is_not_utf8(copy, tmp_path):
    expected = figures("evaluate", folder := copy("occamnet-run"), PHOTOS)
    assert figures("evaluate", folder.rename(tmp_path / "caf\udce9"), PHOTOS) == expected


def test_an_edited_size_is_refused_before_an_image_is_made(copy):
    description = copy("plain-run") / "run.json"
    description.write_text(re.sub(r'(?<="size": )\d+', "1000000", description.read_text()))
    assert "1 to 80,000,000 pixels" in error("evaluate", description.parent, PHOTOS)


def test_the_message_names_the_field(copy):
    out = copy("plain-run")
    (out / "run.json").write_text((out / "run.json").read_text().replace('"seed": 0', '"seed": ""'))
    assert "Expected `int`, got `str` - at `$.options.seed`" in error("evaluate", out, PHOTOS)
