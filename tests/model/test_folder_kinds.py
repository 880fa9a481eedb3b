"""Whatever a folder holds, a save loads as what was saved, or is refused and changes nothing."""

import shutil
from functools import cache

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import occamnets
from tests.cli import error
from tests.helpers import images
from tests.released import COMMANDS, RELEASES, TRAINING

FROZEN = RELEASES[1]
OURS = {
    "model": "linear-heads",
    "run": "occamnet-run",
    "committee": "committee-run",
    "backbone": "backbone",
    "cascade": "cascade-of-exits",
}
WEIGHTS = safetensors.torch.save({"weight": torch.ones(1)})
OTHERS = {
    "hub": {"config.json": b'{"architecture": "resnet18"}', "model.safetensors": WEIGHTS},
    "config": {"config.json": b'{"format_version": 1, "port": 80}'},
    "weights": {"model.safetensors": WEIGHTS},
    "index": {"cascade.json": b'{"stages": []}'},
    "log": {"run.json": b'{"status": "done"}', "checkpoint.pt": b"mine"},
    "lookalikes": {"notes.txt": b"mine", "step-1-20250101.onnx": b"mine"},
}


@cache
def saved(kind):
    if kind == "model":
        model = occamnets.load(RELEASES[0] / "occamnet-run")
        model.exits[1].classifier.bias.data += 1  # or the run would take it back as its own
        return model
    return occamnets.load(FROZEN / "cascade")


def fill(folder, content):
    if content in OURS:
        shutil.copytree(FROZEN / OURS[content], folder, dirs_exist_ok=True)
    for name, held in OTHERS.get(content, {}).items():
        (folder / name).write_bytes(held)
    return contents(folder)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def check_saves(kind, folder):
    occamnets.save(saved(kind), folder)
    batch = images(2, saved("cascade").image_shape[1])
    assert_close(occamnets.load(folder)(batch), saved(kind)(batch))


@pytest.mark.parametrize("content", [*OURS, *OTHERS])
@pytest.mark.parametrize(
    ("kind", "accepted"),
    [
        ("model", {"model", "index", "lookalikes"}),
        ("cascade", {"cascade", "hub", "config", "weights", "log", "lookalikes"}),
    ],
)
def test_saving_into_each_kind_of_folder(kind, accepted, content, tmp_path):
    before = fill(tmp_path, content)
    if content in accepted:
        check_saves(kind, tmp_path)
        assert content == kind or before.items() <= contents(tmp_path).items()
        assert not any(tmp_path.glob("model-*"))
    else:
        with pytest.raises(FileExistsError, match="Choose another folder"):
            occamnets.save(saved(kind), tmp_path)
        assert contents(tmp_path) == before


def test_a_model_with_nothing_to_describe_leaves_a_strangers_run_json(tmp_path):
    before = fill(tmp_path, "log")
    occamnets.save(occamnets.load(FROZEN / OURS["model"]), tmp_path)
    assert before.items() <= contents(tmp_path).items()
    assert occamnets.load(tmp_path).num_classes == 3


def test_a_strangers_weights_are_not_taken_for_ours_beside_our_config(tmp_path):
    fill(tmp_path, "model")
    before = fill(tmp_path, "weights")
    with pytest.raises(FileExistsError, match=r"another model\.safetensors"):
        occamnets.save(saved("model"), tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
@pytest.mark.parametrize("content", ["hub", "config", "weights", "log", "cascade"])
@pytest.mark.parametrize("name", ["plain-run", "backbone"])
def test_no_flag_lets_a_command_replace_another_kind(name, content, flag, tmp_path):
    before, (command, *options) = fill(tmp_path, content), COMMANDS[name]
    arguments = [command, FROZEN / "photos", *options, *TRAINING, "--out", tmp_path, flag]
    assert "Choose another folder" in error(*arguments)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("kind", "file"),
    [("model", "config.json"), ("model", "model.safetensors"), ("cascade", "cascade.json")],
)
def test_saving_again_mends_a_damaged_folder(kind, file, tmp_path):
    fill(tmp_path, kind)
    (tmp_path / file).write_bytes(b"")
    check_saves(kind, tmp_path)


def test_a_folder_that_a_release_left_with_both_kinds_still_opens(tmp_path):
    fill(tmp_path, "model"), fill(tmp_path, "cascade")
    assert isinstance(occamnets.load(tmp_path), occamnets.OccamNet)
    assert occamnets.Cascade.load(tmp_path).steps
    with pytest.raises(FileExistsError, match=r"cascade\.json"):
        occamnets.save(saved("model"), tmp_path)


def test_a_run_takes_new_thresholds_but_no_other_weights(tmp_path):
    fill(tmp_path, "run")
    occamnets.save(model := occamnets.load(tmp_path), tmp_path)
    assert occamnets.load_run(tmp_path).calibration is not None
    model.thresholds[1] = 0.125
    occamnets.save(model, tmp_path)
    run = occamnets.load_run(tmp_path)
    assert (run.model.thresholds[1], run.calibration) == (0.125, None)
    model.reset_classifier(model.num_classes)
    with pytest.raises(FileExistsError, match="holds a trained model"):
        occamnets.save(model, tmp_path)


def test_separate_steps_replace_no_one_elses(tmp_path):
    (tmp_path / "step-7.onnx").write_bytes(b"mine")
    with pytest.raises(FileExistsError, match=r"step-7\.onnx"):
        occamnets.export_onnx(saved("cascade"), tmp_path, separate_steps=True)


def test_a_cascade_of_edited_exits_is_refused(tmp_path):
    cascade = occamnets.load(FROZEN / "cascade-of-exits")
    cascade._model.exits[1].register_forward_pre_hook(lambda _, args: args[0] + 1)
    with pytest.raises(ValueError, match=r"load could not open.*exits\.1"):
        cascade.save(tmp_path)
    assert not any(tmp_path.iterdir())
