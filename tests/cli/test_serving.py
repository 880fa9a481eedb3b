import json
import shutil
import warnings
from itertools import product

import onnxruntime
import pytest
import torch

import occamnets
from occamnets.sources.saved import save_model
from tests.cli import QUICK, error, figures, invoke
from tests.helpers import COLORS, ROOT, write_photo

# Real times decide whether so small a model is slower than the plain one.
pytestmark = pytest.mark.filterwarnings("ignore:At these thresholds", "ignore:.* are too few")


@pytest.fixture
def run(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_calibrate_sets_the_thresholds_that_later_commands_use(run, data):
    result = figures("calibrate", run, data, "--speedup", 0.01, "--batch-size", 4)
    assert (result["split"], result["images"], result["labelled"]) == ("val", 3, True)
    assert occamnets.load(run).thresholds.tolist() == result["thresholds"] != [0.5] * 4
    assert figures("evaluate", run, data, "--split", "val")["exit_rates"] == result["exit_rates"]
    bench = figures("bench", run, "--batch-size", 3, "--repeats", 1, "--stream-batches", 2)
    assert bench["exit_rates"] == result["exit_rates"]
    assert "stream" in bench["seconds"]
    assert (run / "calibration.png").is_file()

    calibrated = contents(run)
    figures("train", data, "--out", run, "--epochs", 12, "--resume", *QUICK)
    assert contents(run) == calibrated


def new_photos(folder):
    for (name, color), seed in product(COLORS.items(), (100, 101)):
        write_photo(folder / name / f"{seed}.png", color, seed=seed)
    return folder


@pytest.mark.parametrize("recorded", [True, False])
def test_images_that_the_run_was_trained_on_are_left_out(run, data, tmp_path, recorded):
    if not recorded:  # as in an older run, which knows only where they were
        (run / "trained-on.safetensors").unlink()
    assert "trained on all of these" in error("calibrate", run, data, "--split", "train")
    photos = new_photos(shutil.copytree(data / "train", tmp_path / "photos"))
    if recorded:
        result = invoke("calibrate", run, photos, "--json")
        assert "Leaving out 33 image(s)" in result.stderr
        assert json.loads(result.stdout)["images"] == 3 + 6


def test_a_dry_run_on_other_images_with_or_without_labels(run, tmp_path):
    before, photos = contents(run), new_photos(tmp_path / "photos")
    result = figures("calibrate", run, photos, "--dry-run", "--batch-size", 4)
    assert (result["split"], result["images"]) == ("all", 6)
    arguments = [photos / "red", "--no-labels", "--dry-run", "--plot", tmp_path / "curve.svg"]
    assert "last exit: 100.0% of 2 images" in invoke("calibrate", run, *arguments).stdout
    assert (tmp_path / "curve.svg").is_file()
    assert contents(run) == before


def test_without_labels_the_split_is_still_validation(run, data, tmp_path):
    options = ["--no-labels", "--dry-run", "--batch-size", 4]
    assert figures("calibrate", run, data, *options)["images"] == 3
    for split, count in (("train", 3), ("val", 2), ("test", 1)):
        for i in range(count):
            write_photo(tmp_path / f"photos/{split}/{i}.png", COLORS["red"], seed=100 + i)
    assert figures("calibrate", run, tmp_path / "photos", *options)["images"] == 2


def test_what_a_new_model_outdates_is_named(run, data):
    (run / "model.onnx").touch()
    with pytest.warns(UserWarning, match="model.onnx is now out of date"):
        save_calibrated(run)
    (run / "model.onnx").unlink()
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        result = invoke("train", data, "--out", run, "--epochs", 1, "--overwrite", *QUICK)
    assert "Calibrate again" in result.stderr
    assert occamnets.load_run(run).calibration is None
    assert not (run / "calibration.png").exists()


def save_calibrated(folder):
    model = occamnets.load(folder)
    point = occamnets.calibrate(model, [torch.randn(2, 3, 32, 32)], speedup=1e-3)
    save_model(model, folder, None, None, point)


def test_a_refused_target_changes_nothing(run, data):
    before = contents(run)
    assert "out of reach" in error("calibrate", run, data, "--speedup", 1000, "--batch-size", 4)
    assert "--plot names the picture" in error("calibrate", run, data, "--plot", "curve")
    assert "--out names the file" in error("export", run, "--out", run / "run.json")
    assert contents(run) == before


def test_export_holds_the_classes_and_the_preprocessing(run, data):
    opened = occamnets.load_run(run)
    opened.model.thresholds.fill_(2)
    occamnets.save(opened.model, run)
    session = onnxruntime.InferenceSession(figures("export", run)["out"])
    stored = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (stored["classes"], stored["preprocessing"]["size"]) == (["blue", "green", "red"], 32)
    batch = opened.read(*data.glob("test/*/*"))
    logits = session.run(["logits"], {"images": batch.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(logits), opened.model(batch))


def test_export_writes_a_cascades_steps_into_a_folder(tmp_path):
    cascade = ROOT / "tests/serve/saved/cascade-v1"
    assert "--out steps" in error("export", cascade, "--separate-steps")
    figures("export", cascade, "--separate-steps", "--out", tmp_path)
    steps = json.loads((tmp_path / "manifest.json").read_bytes())["steps"]
    assert [(tmp_path / step["file"]).is_file() for step in steps] == [True, True]


def test_a_cascade_refuses_a_named_device_that_it_cannot_use():
    cascade = ROOT / "tests/serve/saved/cascade-v1"
    assert "on the CPU and not on meta" in error("bench", cascade, "--device", "meta")
