"""What a release saved still opens, and answers as it did."""

import json
import shutil
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import occamnets
from occamnets import debias
from tests.cli import figures
from tests.helpers import LAYERS, images, labels
from tests.released import COMMANDS, RELEASES, TRAINING
from tests.serve.patterns import patterns

BATCH = images(6, 32)
OTHER_CPU = {"rtol": 1e-4, "atol": 1e-4}  # a3e7392 itself is off by 3e-5 on a CPU without AVX-512


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def frozen(request):
    return request.param


@pytest.fixture
def pickles(frozen):
    return torch.load(frozen / "pickles.pt", weights_only=False)


@pytest.fixture(params=RELEASES[1:], ids=lambda folder: folder.name)
def tuned(request):
    return request.param, torch.load(request.param / "tuned.pt", weights_only=False)


@pytest.mark.parametrize("name", ["occamnet-run", "plain-run", "committee-run"])
def test_a_run_gives_the_logits_that_it_gave(frozen, name):
    run = occamnets.load_run(frozen / name)
    assert_close(run.model(BATCH), load_file(frozen / "runs.safetensors")[name])
    assert_close(occamnets.load(frozen / name)(BATCH), run.model(BATCH))
    assert run.classes == ["blue", "green", "red"]
    assert (run.calibration is not None) == (name == "occamnet-run")
    scores = figures("evaluate", frozen / name, frozen / "photos", "--split", "val", "--workers", 0)
    assert scores["accuracy"] == (run.calibration or run.validation)["accuracy"]


@pytest.mark.filterwarnings("default:The new weights are not calibrated")
@pytest.mark.parametrize("name", COMMANDS)
def test_a_checkpoint_resumes_to_the_same_result(frozen, name, tmp_path):
    shutil.copytree(frozen / name, tmp_path, dirs_exist_ok=True)
    command, *options = COMMANDS[name]
    again = [*options, *TRAINING, "--epochs", 3, "--out", tmp_path, "--resume"]
    result = figures(command, frozen / "photos", *again)
    expected = json.loads((frozen / "resumed.json").read_bytes())[name]
    assert result.keys() >= expected.keys()

    def losses(result):
        return result.get("losses") or [epoch["loss"] for epoch in result["history"]]

    assert losses(result) == pytest.approx(losses(expected), rel=1e-3)


def test_a_backbone_and_a_committee_still_train_other_runs(frozen, tmp_path):
    cache = shutil.copy(frozen / "committee-run" / "features.safetensors", tmp_path)
    lwbc = ["--method", "lwbc", "--model", frozen / "backbone", "--epochs", 5, "--features", cache]
    result = figures("train", frozen / "photos", *lwbc, "--workers", 0, "--out", tmp_path / "lwbc")
    assert result["features_computed"] == 0
    assert occamnets.load(frozen / "backbone")(BATCH).shape == (6, 8)

    weighted = ["--model", "frozen_resnet", "--committee", frozen / "committee-run", *TRAINING]
    result = figures(
        "train", frozen / "photos", *weighted, "--plain", "--epochs", 1, "--out", tmp_path / "w"
    )
    assert result["weights_from"] == str(frozen / "committee-run")


def test_pickled_models_give_what_they_gave(pickles):
    models, outputs = pickles["models"], pickles["outputs"]
    for name, model in models.items():
        assert_close(model(BATCH), outputs[name])
    assert outputs["EarlyExit"].exit.bincount().tolist() == [0, 2, 2, 2]
    assert_close(models["OccamNet"].forward_exits(BATCH).cam(1), outputs["exits"].cam(1))
    assert not models["kept head"].train().backbone.training


def test_a_process_that_has_not_imported_the_package_opens_a_pickle(tmp_path):
    (tmp_path / "class.pkl").write_bytes(b"coccamnets.inference.early_exit\nEarlyExit\n.")
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).__module__)"
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "class.pkl"])
    assert printed.decode().strip() == occamnets.EarlyExit.__module__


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


def test_an_earlier_model_counts_as_knowing_the_classes_that_further_training_lacks(
    frozen, pickles
):
    for model in (pickles["models"]["OccamNet"], occamnets.load(frozen / "occamnet-run")):
        occamnets.OccamLoss()(model.train()(BATCH), labels(6) % 2)
        assert "seldom or never showed class" in model.summary()


def test_a_pickled_preset_knows_its_backbone(pickles, tmp_path):
    model = pickles["preset"].to_empty(device="cpu")
    model.load_state_dict(occamnets.occam_resnet18(5, width=8).state_dict())
    occamnets.save(model, tmp_path)
    assert_close(occamnets.load(tmp_path)(BATCH), model.eval()(BATCH))


def test_pickled_results_can_be_read(frozen, pickles):
    results = pickles["results"]
    assert "Speed-up over" in str(results["Benchmark"])
    assert "the last exit alone has" in str(results["OperatingPoint"])
    assert "accuracy" in str(results["Evaluation"]).lower()
    assert results["LWBC"].consensus.weights.shape == (6,)
    run = results["Run"]
    assert run.model(run.read(frozen / "photos" / "red" / "0.png")).shape == (1, 3)
    assert len(run.committee.weights) == 12


def test_state_dicts_load_strictly(frozen, pickles):
    def wrapped(**options):
        backbone = timm.create_model("frozen_resnet", num_classes=5)
        return occamnets.wrap(backbone, LAYERS, max_head_width=8, **options).eval()

    states = torch.load(frozen / "state-dicts.pt")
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


def test_cascades_and_linear_heads_give_what_they_gave(tuned):
    (folder, saved), batch = tuned, patterns(400)[0][:8]
    for name, pickled in saved["models"].items():
        opened = occamnets.load(folder / name)
        for model in (pickled, opened):
            assert_close(model(batch), saved["outputs"][name], **OTHER_CPU)
    report = occamnets.Cascade.load(folder / "cascade").report
    assert report == saved["models"]["cascade"].report
    how = "on average" if folder.name == "c1da7d2" else "with 90% confidence"
    assert f"lose at most 5 point(s) of accuracy, {how}" in " ".join(str(report).split())


def test_a_refit_loads_strictly_and_its_results_can_be_read(tuned):
    (_, saved), batch = tuned, patterns(400)[0][:8]
    model = occamnets.wrap(timm.create_model("frozen_resnet", num_classes=3), LAYERS).eval()
    is_linear = saved["models"]["linear-heads"].head_options.linear  # 0.3.0 kept trained heads
    if is_linear:
        debias.refit(model, [(batch, torch.arange(8) % 3)], strength=0)
    model.load_state_dict(saved["state"])
    expected, results = saved["outputs"]["linear-heads"], saved["results"]
    assert_close(model(batch), expected, **OTHER_CPU)
    assert all(model.state_dict()[key].equal(value) for key, value in saved["state"].items())
    answers = results["Refitted"].answer(results["FrozenFeatures"])
    assert answers.classes[:8].equal(expected.argmax(dim=1))
    assert "points lost" in str(results["OperatingPoint"])
    shut = (model.thresholds[1:3] == 2) & is_linear
    for each in (model, saved["models"]["linear-heads"]):
        assert each.threshold_floors.tolist() == [0, *(2.0 * shut).tolist(), 0]
