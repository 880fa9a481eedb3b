"""The two promises: what a release saved still opens, and a program written for it still runs."""

import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import occamnets
from occamnets import debias
from tests.cli import figures
from tests.helpers import LAYERS, images, labels
from tests.released import COMMANDS, FROZEN, TRAINING
from tests.released.surface import command_surface, python_surface

BATCH = images(6, 32)
PHOTOS = FROZEN / "photos"
NEW_DEFAULTS = {("occamnets.wrap", "keep_head"): "None"}  # CHANGELOG.md has the upgrade step


def frozen(name):
    return json.loads((FROZEN / f"{name}.json").read_text("utf-8"))


@pytest.fixture
def pickles():
    return torch.load(FROZEN / "pickles.pt", weights_only=False)


@pytest.mark.parametrize("name", ["occamnet-run", "plain-run", "committee-run"])
def test_a_run_gives_the_logits_that_it_gave(name):
    run = occamnets.load_run(FROZEN / name)
    assert_close(run.model(BATCH), load_file(FROZEN / "runs.safetensors")[name])
    assert run.classes == ["blue", "green", "red"]
    assert (run.calibration is not None) == (name == "occamnet-run")
    scores = figures("evaluate", FROZEN / name, PHOTOS, "--split", "val", "--workers", 0)
    assert scores["accuracy"] == (run.calibration or run.validation)["accuracy"]


@pytest.mark.filterwarnings("default:The new weights are not calibrated")
@pytest.mark.parametrize("name", COMMANDS)
def test_a_checkpoint_resumes_to_the_same_result(name, tmp_path):
    shutil.copytree(FROZEN / name, tmp_path, dirs_exist_ok=True)
    command, *options = COMMANDS[name]
    again = [*options, *TRAINING, "--epochs", 3, "--out", tmp_path, "--resume"]
    result, expected = figures(command, PHOTOS, *again), frozen("resumed")[name]
    assert result.keys() >= expected.keys()

    def losses(result):
        return result.get("losses") or [epoch["loss"] for epoch in result["history"]]

    assert losses(result) == pytest.approx(losses(expected), rel=1e-3)


def test_a_backbone_and_a_committee_still_train_other_runs(tmp_path):
    cache = shutil.copy(FROZEN / "committee-run" / "features.safetensors", tmp_path)
    lwbc = ["--method", "lwbc", "--model", FROZEN / "backbone", "--epochs", 5, "--features", cache]
    result = figures("train", PHOTOS, *lwbc, "--workers", 0, "--out", tmp_path / "lwbc")
    assert result["features_computed"] == 0

    weighted = ["--model", "frozen_resnet", "--committee", FROZEN / "committee-run", *TRAINING]
    result = figures("train", PHOTOS, *weighted, "--plain", "--epochs", 1, "--out", tmp_path / "w")
    assert result["weights_from"] == str(FROZEN / "committee-run")


def test_pickled_models_give_what_they_gave(pickles):
    models, outputs = pickles["models"], pickles["outputs"]
    for name, model in models.items():
        assert_close(model(BATCH), outputs[name])
    assert outputs["EarlyExit"].exit.bincount().tolist() == [0, 2, 2, 2]
    assert_close(models["OccamNet"].forward_exits(BATCH).cam(1), outputs["exits"].cam(1))
    assert not models["kept head"].train().backbone.training


def test_a_pickled_model_trains_and_saves(pickles, tmp_path):
    model = pickles["models"]["OccamNet"]
    occamnets.save(model, tmp_path)
    assert_close(occamnets.load(tmp_path)(BATCH), pickles["outputs"]["OccamNet"])
    assert all(model.stop_gradient_hooks[name] for name in ("exits.0", "exits.1.gate"))
    for criterion in pickles["losses"].values():
        model.zero_grad()
        extra = {"index": torch.arange(6)}
        if isinstance(criterion, debias.Method):
            extra = {"groups": torch.arange(6) % 2}
        criterion(model.train()(BATCH), labels(6), **extra).backward()
        assert model.exits[1].classifier.bias.grad.any()
        assert model.exits[1].gate[-1].bias.grad.any() == ("index" in extra)


def test_a_pickled_preset_knows_its_backbone(pickles, tmp_path):
    model = pickles["preset"].to_empty(device="cpu")
    model.load_state_dict(occamnets.occam_resnet18(5, width=8).state_dict())
    occamnets.save(model, tmp_path)
    assert_close(occamnets.load(tmp_path)(BATCH), model.eval()(BATCH))


def test_pickled_results_can_be_read(pickles):
    results = pickles["results"]
    assert "Speed-up over" in str(results["Benchmark"])
    assert "the last exit alone has" in str(results["OperatingPoint"])
    assert "accuracy" in str(results["Evaluation"]).lower()
    assert results["LWBC"].consensus.weights.shape == (6,)
    run = results["Run"]
    assert run.model(run.read(PHOTOS / "red" / "0.png")).shape == (1, 3)
    assert len(run.committee.weights) == 12


def test_state_dicts_load_strictly(pickles):
    def wrapped(**options):
        backbone = timm.create_model("frozen_resnet", num_classes=5)
        return occamnets.wrap(backbone, LAYERS, max_head_width=8, **options).eval()

    states = torch.load(FROZEN / "state-dicts.pt")
    models = {"OccamNet": wrapped(), "kept head": wrapped(keep_head=True)}
    for name, model in (models | {"EarlyExit": occamnets.EarlyExit(wrapped())}).items():
        model.load_state_dict(states[name])
        assert_close(model(BATCH), pickles["outputs"][name])
    for name, loss in {
        "OccamLoss": occamnets.OccamLoss(),
        "GroupDRO": debias.GroupDRO([4, 2]),
    }.items():
        loss.load_state_dict(states[name])
        assert_close(loss.state_dict(), states[name])


def test_every_call_that_was_right_still_is():
    now = python_surface()
    for name, before in frozen("python").items():
        assert name in now
        positional = [each for each in before if each[1].startswith("POSITIONAL")]
        assert [each[:2] for each in now[name][: len(positional)]] == [e[:2] for e in positional], (
            name
        )
        defaults = {each[0]: each[2] for each in now[name]}
        for parameter, _, default in before:
            default = NEW_DEFAULTS.get((name, parameter), default)
            assert default in ("required", defaults.pop(parameter)), (name, parameter)
        added = [each for each in now[name] if each[0] in defaults]
        assert all(d != "required" or kind.startswith("VAR") for _, kind, d in added), name


def test_every_command_that_was_right_still_is():
    now, before = command_surface(), frozen("commands")
    for name, was in before.items():
        assert now[name]["is_switch"] == was["is_switch"], name
        assert now[name]["required"] <= was["required"], name
        assert not now[name]["choices"] or set(was["choices"]) <= set(now[name]["choices"]), name
        assert was["choices"] or not now[name]["choices"], name
    commands = {name.split()[0] for name in before}
    added = [name for name in now.keys() - before.keys() if name.split()[0] in commands]
    assert not [name for name in added if now[name]["required"]]
