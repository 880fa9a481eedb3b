"""Data as people download it, through the commands."""

import base64
import csv
import importlib
import io
import json
import os
import re
import shutil
import signal
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import timm
import torch
import typer
from PIL import Image

import occamnets
from occamnets.commands import main
from occamnets.commands.app import app
from occamnets.data.preprocessing import Preprocessing
from occamnets.sources.names import build_backbone
from occamnets.sources.opening import read_class_names
from occamnets.training.job import read_checkpoint, write_checkpoint
from tests.cli import error, figures, invoke, options_for
from tests.helpers import COLORS, write_class_folders, write_photo
from tests.released import RELEASES, TRAINING

FROZEN = RELEASES[0]
RUN = FROZEN / "plain-run"
TINY = ["--model", "frozen_resnet", *TRAINING]
BRIEF = [*TINY, "--plain", "--epochs", 1]


def write_list(folder, header, cells):
    """Four images of each colour. `cells` gives the rest of a row from the image's number."""
    write_class_folders(folder)
    rows = [[f"{name}/{i}.png", name, *cells(i)] for name in COLORS for i in range(4)]
    with (folder / "list.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["path", "label", *header], *rows])
    return folder / "list.csv"


def test_every_command_that_takes_data_has_its_options():
    commands = typer.main.get_command(app).commands
    shared = {"--path-column", "--label-column", "--group-column", "--image-folder"}
    for name in ("train", "pretrain", "evaluate", "report", "calibrate", "speed-up"):
        flags = {flag for option in commands[name].params for flag in option.opts}
        assert flags >= {*shared, "--skip-bad-files"}


def test_a_kaggle_download(tmp_path):
    data, names = tmp_path / "data", list(COLORS) * 3
    for i, name in enumerate(names):
        write_photo(data / f"train_images/x{i}.png", COLORS[name], seed=i)
    write_photo(data / "test_images/y.png", COLORS["red"])
    (data / "train.csv").write_text("id,y\n" + "".join(f"x{i},{n}\n" for i, n in enumerate(names)))
    message = error("train", data, "--out", tmp_path / "run", *BRIEF)
    given = message.partition(" give ")[2].split()
    assert figures("train", *given, "--out", tmp_path / "run", *BRIEF)["classes"] == list(COLORS)
    scores = figures("evaluate", tmp_path / "run", *given)
    assert (scores["split"], scores["images"]) == ("val", 3)


def test_a_list_of_test_images_with_groups(tmp_path):
    table = write_list(tmp_path, ["split", "group"], lambda i: ["test", "ab"[i % 2]])
    assert set(figures("evaluate", RUN, table)["group_accuracy"]) == {"a", "b"}
    assert "has no train split" in error("train", table, "--out", tmp_path / "run", *BRIEF)
    assert "from: test" in error("evaluate", RUN, table, "--split", "val")


def test_the_folder_that_a_run_trained_on_is_scored_on_what_it_held_out(tmp_path):
    photos = shutil.copytree(FROZEN / "photos", tmp_path / "moved")
    for command in (["evaluate"], ["report", "--out", tmp_path / "page.html"]):
        scores = figures(*command, RUN, photos, "--workers", 0)
        assert (scores["split"], scores["images"]) == ("val", 3)
    assert figures("evaluate", RUN, photos, "--split", "all", "--workers", 0)["images"] == 15
    (photos / "red/0.png").unlink()
    result = invoke("evaluate", RUN, photos, "--workers", 0)
    assert "Split: all" in result.stdout
    assert "will be too optimistic" in result.stderr


@pytest.mark.filterwarnings("default:Skipped 2 unreadable")
def test_bad_files_are_listed_before_training_or_skipped(tmp_path):
    data, run = write_class_folders(tmp_path / "data"), tmp_path / "run"
    Image.open(data / "red/0.png").save(cut := data / "red/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-100])
    (data / "blue/page.png").write_text("<html>")
    for command in (
        ["train", data, "--out", run, *BRIEF],
        ["predict", RUN, data, "--out", tmp_path / "answers.csv"],
    ):
        assert re.search(r"page\.png.*\n.*cut\.jpg.*\n.*--skip-bad-files", error(*command))
        result = figures(*command, "--skip-bad-files")
        assert (result.get("images") or result["train_images"] + result["validation_images"]) == 12
    assert figures("evaluate", run, data, "--skip-bad-files")["split"] == "val"


@pytest.mark.filterwarnings("default:.*both train and test")
def test_a_renamed_copy_in_the_test_split(tmp_path):
    write_class_folders(tmp_path / "train")
    shutil.copy(tmp_path / "train/red/1.png", write_class_folders(tmp_path / "test") / "red/x.png")
    assert (
        "1 image(s) are listed under both train and test"
        in invoke("evaluate", RUN, tmp_path).stderr
    )


def test_a_run_inside_its_data_can_start_again_after_a_kill(tmp_path):
    (write_class_folders(tmp_path) / "runs/a").mkdir(parents=True)
    (tmp_path / "runs/a/.lock").touch()
    for _ in range(2):
        result = figures("train", tmp_path, "--out", tmp_path / "runs/a", *BRIEF, "--resume")
        assert result["classes"] == list(COLORS)


@pytest.mark.filterwarnings("default:These images are oblong", "ignore:LWBC freezes")
@pytest.mark.parametrize("kind", ["train", "lwbc", "pretrain"])
def test_a_new_run_records_how_it_reads_pixels(kind, tmp_path):
    for i in range(8):
        (folder := tmp_path / "data" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((8, 40), 2100 + i, np.uint16)).save(folder / f"{i}.png")
    command, *options = {
        "train": ["train", *BRIEF],
        "lwbc": ["train", *TINY, "--method", "lwbc", "--epochs", 5],
        "pretrain": ["pretrain", *TINY, "--epochs", 1],
    }[kind]
    arguments = [command, tmp_path / "data", "--out", tmp_path / "out", *options]
    if kind == "train":
        assert "leaves out 80%" in invoke(*arguments).stderr
    figures(*arguments, "--fit", "pad", "--overwrite")
    description = tmp_path / "out" / ("backbone.json" if kind == "pretrain" else "run.json")
    saved = Preprocessing(**json.loads(description.read_text())["preprocessing"])
    assert (saved.fit, saved.crop_share, saved.flatten, saved.white_level) == ("pad", 1, True, 4095)


def test_an_earlier_run_keeps_its_pixels_and_size_when_it_resumes(tmp_path, monkeypatch):
    run = shutil.copytree(RUN, tmp_path / "run")
    before, config = occamnets.load_run(run).preprocessing, timm.data.resolve_model_data_config
    monkeypatch.setattr(
        timm.data, "resolve_model_data_config", lambda m: config(m) | {"crop_mode": "squash"}
    )
    assert build_backbone("frozen_resnet")[1].fit == "squash"
    options = ["--model", "frozen_resnet", "--plain", "--batch-size", 6, "--workers", 0, "--resume"]
    for epochs in (3, 4):
        figures("train", FROZEN / "photos", "--out", run, *options, "--epochs", epochs)
        resumed = Preprocessing(**read_checkpoint(run)["preprocessing"])
        assert (resumed.fit, resumed.flatten, resumed.size) == ("crop", False, before.size)


@pytest.mark.filterwarnings("ignore:LWBC freezes")
def test_cached_features_of_unflattened_images_are_not_reused(tmp_path, monkeypatch):
    data = write_class_folders(tmp_path / "data")
    Image.new("RGBA", (8, 8)).save(data / "red/clear.png")
    arguments = ["train", data, *TINY, "--method", "lwbc", "--epochs", 5, "--out", tmp_path / "run"]
    with monkeypatch.context() as as_released:
        as_released.setattr(Preprocessing, "suited_to", lambda self, *_: self)
        assert figures(*arguments)["features_computed"] == 13
    assert figures(*arguments, "--overwrite")["features_computed"] == 1


@pytest.mark.parametrize(
    ("model", "size"), [("vit_b_32", None), ("mixer_b16_224.goog_in21k", None), ("resnet18", 320)]
)
def test_pretrained_leaves_a_fixed_size_model_its_size(model, size):
    for recipe in ("linear", "pretrained"):
        assert options_for(model=model, pretrained=True, recipe=recipe).size == size


def test_a_fixed_size_model_at_another_size():
    with torch.device("meta"), pytest.raises(ValueError, match="Pass --size 224"):
        build_backbone("vit_b_32", size=320)


def test_conflicting_alone_gives_the_groups(tmp_path):
    table = write_list(
        tmp_path, ["split", "conflicting"], lambda i: ["train" if i else "val", i == 1]
    )
    arguments = ["train", table, "--out", tmp_path / "run", *BRIEF, "--method", "gdro"]
    assert figures(*arguments)["groups"] == {"source": "data", "count": 6, "minority_images": 3}

    earlier = read_checkpoint(tmp_path / "run")  # as version 0.1.0 left it, having used JTT
    figures(*arguments, "--jtt", "--overwrite")
    checkpoint = read_checkpoint(tmp_path / "run") | {"options": earlier["options"]}
    write_checkpoint(tmp_path / "run", checkpoint)
    assert figures(*arguments, "--resume", "--epochs", 2)["groups"]["source"] == "jtt"


@pytest.mark.filterwarnings("default:No member drew", "ignore:LWBC freezes")
def test_the_committees_messages(tmp_path):
    arguments = ["train", FROZEN / "photos", "--out", tmp_path, *TINY, "--method", "lwbc"]
    result = invoke(*arguments, "--epochs", 5, "--members", 1, "--draws", 1)
    assert re.search(r"the classes \['(blue|green)', '(green|red)'\]", result.stderr)
    for command in ([*arguments, "--overwrite", "--model"], ["bench"]):
        assert "Did you mean 'resnet18'?" in error(*command, "timm/resnet18")


def test_control_characters_are_shown_and_not_obeyed(tmp_path):
    odd = "a\x1b[2J\x07b"
    table = write_list(tmp_path, ["group", f"factor:{odd}"], lambda i: [odd * (i % 2) + "x", i % 2])
    assert r"a\x1b[2J\x07bx" in invoke("evaluate", RUN, table, "--workers", 0).stdout
    assert r"a\x1b[2J\x07b does not exist" in error("evaluate", RUN, tmp_path / odd)
    figures(
        "report", RUN, table, "--train-data", table, "--out", tmp_path / "page.html", "--workers", 0
    )
    page = (tmp_path / "page.html").read_text("utf-8")
    charts = map(base64.b64decode, re.findall(r"svg\+xml;base64,([\w+/=]+)", page))
    assert r"a\x1b[2j\x07b" in "".join(
        t for c in charts for t in ElementTree.fromstring(c).itertext()
    )
    assert "\x1b" not in page


def test_a_name_that_the_outputs_encoding_lacks(tmp_path, monkeypatch):
    table = write_list(tmp_path, ["group"], lambda i: ["猫"])
    monkeypatch.setattr(sys, "argv", ["occamnets", "evaluate", str(RUN), str(table), "--workers=0"])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        main()
    assert rb"\u732b" in written.getvalue()


@pytest.mark.parametrize("count", [2, 100])
def test_class_names_in_place_of_their_file(count, tmp_path):
    with pytest.raises(ValueError, match="--classes names a text file"):
        read_class_names(tmp_path / ",".join(["cat"] * count), count)


def test_class_names_as_people_type_them(tmp_path):
    (tmp_path / "names.txt").write_text("sea\xa0lion \r\n\r\ncafe\u0301\r\n", "utf-8-sig")
    assert read_class_names(tmp_path / "names.txt", 2) == ["sea lion", "café"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat\n\ndog\ncat ", "'cat' on lines 1 and 4"),
        ("cat\n" + "x" * 5_000_000, "line 2 has 5,000,000 characters, starting 'x{30}', and the"),
    ],
    ids=["repeated", "long"],
)
def test_a_bad_class_name_is_pointed_out(text, message, tmp_path):
    (tmp_path / "names.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_class_names(tmp_path / "names.txt", 3)


def killed(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def out_of_shared_memory(*_):
    raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space (28)")


def unreadable(*_):
    raise ValueError("Cannot read the image 1.png: gone. Replace or remove it.")


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker sees the patch")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (killed, r"A process that reads images has failed \(DataLoader worker .*--workers 0"),
        (out_of_shared_memory, r"A process that reads images has failed \(unable .*--shm-size"),
        (unreadable, r"Cannot read the image 1\.png: gone\. Replace or remove it\.\n$"),
    ],
)
def test_a_worker_that_fails(fault, message, monkeypatch):
    monkeypatch.setattr("occamnets.data.dataset.open_image", fault)
    assert re.match(message, error("evaluate", RUN, FROZEN / "photos", "--workers", 1))


def test_a_broken_package_is_not_called_missing(monkeypatch):
    def broken(name):
        raise ModuleNotFoundError("No module named 'rich'", name="rich")

    monkeypatch.setattr(importlib, "import_module", broken)
    with pytest.raises(SystemExit, match=r"typer is installed, but .* named 'rich'"):
        main()
