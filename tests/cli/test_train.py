import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import occamnets
from occamnets.training.job import read_checkpoint, write_checkpoint
from occamnets.training.loop import Trainer
from tests.cli import QUICK, error, figures, invoke
from tests.helpers import free_port, write_class_folders, write_photo


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_opens_in_python_with_its_classes_and_preprocessing(run, data):
    opened = occamnets.load_run(run)
    assert (opened.classes, opened.preprocessing.size) == (["blue", "green", "red"], 32)
    batch = opened.read(*(data / "train" / name / "0.png" for name in opened.classes))
    assert occamnets.load(run)(batch).argmax(1).tolist() == [0, 1, 2]


def test_the_kept_epoch_is_the_best_on_validation_data(data, tmp_path, monkeypatch):
    def ruin_last_epoch(trainer, train_epoch=Trainer.train_epoch):
        loss = train_epoch(trainer)
        if trainer.epochs_done == 8:
            for head in trainer._model.exits:
                head.classifier.bias.data[0] = 1e6
        return loss

    monkeypatch.setattr(Trainer, "train_epoch", ruin_last_epoch)
    result = figures("train", data, "--out", tmp_path, "--epochs", 8, *QUICK)
    assert (result["train_images"], result["validation_images"]) == (33, 3)
    assert result["history"][-1]["accuracy"] == 1 / 3 < result["validation"]["accuracy"]
    again = figures("evaluate", tmp_path, data, "--split", "val")
    assert (again["images"], again["accuracy"]) == (3, result["validation"]["accuracy"])


def test_a_killed_run_resumes_to_the_unbroken_result(data, tmp_path, monkeypatch):
    arguments = ["train", data, "--epochs", 3, *QUICK, "--resume", "--out"]
    unbroken = figures(*arguments, tmp_path / "unbroken")

    def die_once_there_is_a_checkpoint(*args, original=Trainer.train_epoch):
        if (tmp_path / "killed/checkpoint.pt").exists():
            raise KeyboardInterrupt
        return original(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", die_once_there_is_a_checkpoint)
        assert invoke(*arguments, tmp_path / "killed").exit_code != 0
    assert len(read_checkpoint(tmp_path / "killed")["history"]) == 1
    assert figures(*arguments, tmp_path / "killed")["history"] == unbroken["history"]
    states = [occamnets.load(tmp_path / name).state_dict() for name in ("killed", "unbroken")]
    assert_close(*states, rtol=0, atol=0)


def test_the_test_split_is_not_read_and_a_new_photo_joins_those_held_out(tmp_path):
    write_class_folders(tmp_path / "train")
    write_photo(tmp_path / "test/unlabelled.png", (0, 0, 0))
    result = invoke("train", tmp_path, "--out", tmp_path / "run", "--epochs", 1, *QUICK)
    assert "3 classes: 'blue', 'green', 'red'" in result.stderr
    arguments = ["evaluate", tmp_path / "run", tmp_path, "--split", "val"]
    assert figures(*arguments)["images"] == 3
    write_photo(tmp_path / "train/red/new.png", (0, 0, 0))
    assert figures(*arguments)["images"] == 4


@pytest.mark.filterwarnings("default:.*both train and val")
def test_validating_on_training_images_is_reported(data, tmp_path):
    rows = [f"{data}/train/{c}/0.png,{c},{s}" for c in ("red", "blue") for s in ("train", "val")]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,split", *rows]))
    result = invoke(
        "train", tmp_path / "list.csv", "--out", tmp_path / "run", "--epochs", 1, *QUICK
    )
    assert result.exit_code == 0
    assert "Warning: 2 image(s) are listed under both train and val" in result.stderr


def test_a_finished_run_can_be_extended(run, data, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    result = figures("train", data, "--out", copy, "--epochs", 13, *QUICK, "--resume")
    assert result["history"][:-1] == read_checkpoint(run)["history"]


def test_an_earlier_run_is_replaced_only_when_asked(run, data, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    arguments = ["train", data, "--out", copy, "--epochs", 1, *QUICK]
    assert "--overwrite" in error(*arguments)
    assert "started with --seed" in error(*arguments, "--resume", "--seed", 1)
    assert "no module 'layr1'" in error(*arguments, "--overwrite", "--exits", "layr1,layer2")
    other = write_class_folders(tmp_path / "other")
    assert "other images" in error("train", other, *arguments[2:], "--resume")
    assert contents(copy) == contents(run)
    figures(*arguments, "--overwrite", "--exits", "layer1", "layer2,layer4")
    assert occamnets.load(copy).exit_names == ["layer1", "layer2", "layer4"]


def test_a_damaged_or_newer_checkpoint(run, data, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    arguments = ["train", data, "--out", copy, *QUICK, "--resume"]
    whole = (copy / "checkpoint.pt").read_bytes()
    middle = len(whole) // 2
    for damaged in (whole[:middle], whole[:middle] + b"\xff" * 512 + whole[middle + 512 :]):
        (copy / "checkpoint.pt").write_bytes(damaged)
        assert "checkpoint.pt is damaged" in error(*arguments)
    write_checkpoint(copy, {"format_version": 99})
    assert "newer occamnets" in error(*arguments)


def test_bad_input_is_named_and_writes_nothing(data, tmp_path):
    def train(folder, *options):
        return error("train", folder, "--out", tmp_path / "run", *QUICK, *options)

    assert "does not exist" in train(tmp_path / "gone")
    assert "holds no images" in train(tmp_path)
    assert "only one class" in train(write_class_folders(tmp_path / "one", classes=["red"]))
    assert "second training image" in train(write_class_folders(tmp_path / "few", per_class=1))
    broken = write_class_folders(tmp_path / "broken")
    (broken / "red/bad.jpg").write_text("no")
    assert "bad.jpg" in train(broken)
    assert "Did you mean 'resnet18'?" in train(data, "--model", "resnet18x")
    pretrained = ["--pretrained", "--recipe", "pretrained"]
    assert "no pretrained weights" in train(data, "--model", "occam_resnet18", *pretrained)
    assert not (tmp_path / "run").exists()


def test_two_processes_with_mixed_precision_under_accelerate_launch(data, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
    ]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    command = [
        "-m",
        "occamnets",
        "train",
        data,
        "--out",
        tmp_path,
        "--epochs",
        "2",
        *QUICK,
        "--json",
    ]
    printed = subprocess.check_output(
        [*launch, "--mixed_precision=bf16", *command], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert len(json.loads(printed)["history"]) == 2
    # 33 images make two steps an epoch on two processes, and four on one.
    assert read_checkpoint(tmp_path)["trainer"]["optimizer"]["state"][0]["step"] == 4
    assert occamnets.load(tmp_path)(torch.zeros(1, 3, 32, 32)).isfinite().all()
