import csv
import sys
import weakref

import pytest
import torch
from PIL import Image

import occamnets
from occamnets._common import devices
from occamnets.commands import main
from occamnets.data.dataset import ImageFiles
from tests.cli import QUICK, error, figures, invoke
from tests.helpers import COLORS, LAYERS, write_photo

ONCE = ["--batch-size", 4, "--repeats", 1]


def test_evaluate_scores_the_test_split_by_class_name(run, data):
    result = figures("evaluate", run, data)
    assert (result["split"], result["images"], result["accuracy"]) == ("test", 4, 1)
    assert result["class_accuracy"] == {"green": 1, "red": 1}
    assert "Accuracy: 100.0% of 4 images" in invoke("evaluate", run, data).stdout


def test_evaluate_a_csv_with_groups(run, data, tmp_path):
    table, photo = tmp_path / "list.csv", data / "test/red/0.png"
    table.write_text(f"path,label,group\n{photo},red,true\n{photo.with_stem('1')},blue,false\n")
    assert figures("evaluate", run, table)["group_accuracy"] == {"false": 0, "true": 1}
    table.write_text(f"path,label\n{photo},pink\n")
    assert "'pink', which is not one of the model's classes" in error("evaluate", run, table)


def test_predict_writes_what_the_model_answers(run, data, tmp_path):
    paths = [write_photo(tmp_path / "one é.png", COLORS["blue"]), *sorted(data.glob("test/*/*"))]
    out = tmp_path / "new/out.csv"
    assert figures("predict", run, paths[0], data / "test", "--out", out, "--batch-size", 2) == {
        "images": 5,
        "out": str(out),
    }
    rows = list(csv.DictReader(out.read_text("utf-8").splitlines()))
    assert list(rows[0]) == ["path", "label", "confidence", "exit"]
    assert [row["path"] for row in rows] == list(map(str, paths))
    assert [row["label"] for row in rows] == ["blue", "green", "green", "red", "red"]
    opened = occamnets.load_run(run)
    expected = occamnets.EarlyExit(opened.model)(opened.read(*paths))
    assert [int(row["exit"]) for row in rows] == expected.exit.tolist()
    confidences = expected.logits.softmax(1).amax(1).tolist()
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidences, abs=1e-4)


def test_a_failed_predict_keeps_the_earlier_file(run, tmp_path):
    photo, out = write_photo(tmp_path / "cut.png", COLORS["red"]), tmp_path / "out.csv"
    assert "CSV file" in error("predict", run, photo, "--out", photo)
    figures("predict", run, photo, "--out", out)
    earlier = out.read_bytes()
    photo.write_bytes(photo.read_bytes()[:500])
    assert "cut.png" in error("predict", run, photo, "--out", out)
    assert out.read_bytes() == earlier


@pytest.mark.parametrize("command", ["train", "evaluate", "predict"])
def test_images_are_held_one_batch_at_a_time(command, run, data, tmp_path, monkeypatch):
    made, counts, read = [], [], ImageFiles.__getitem__

    def counting_read(dataset, index):
        made.append(weakref.ref(image := read(dataset, index)))
        counts.append(sum(reference() is not None for reference in made))
        return image

    monkeypatch.setattr(ImageFiles, "__getitem__", counting_read)
    arguments = {
        "train": [data, "--out", tmp_path, "--epochs", 1, *QUICK],
        "evaluate": [run, data, "--split", "all"],
        "predict": [run, data, "--out", tmp_path / "out.csv"],
    }
    figures(command, *arguments[command], "--batch-size", 4, "--workers", 0)
    assert len(counts) >= 35
    assert max(counts) <= 4


def test_bench_a_run(run, data):
    assert figures("bench", run, *ONCE)["imposed"]
    routed = figures("bench", run, "--images", data / "test", *ONCE)
    assert not routed["imposed"]
    assert routed["exit_rates"] == figures("evaluate", run, data)["exit_rates"]


def test_bench_a_name():
    result = figures(
        "bench", "occam_resnet18_64px", "--size", 16, "--exit-rates", "0.5,0,0.5", *ONCE
    )
    assert (result["exit_rates"], result["batch_shape"]) == ([0, 0.5, 0, 0.5], [4, 3, 16, 16])
    assert "imposed" in invoke("bench", "test_resnet", *ONCE).stdout
    assert "--exit-rates takes" in error("bench", "test_resnet", "--exit-rates", "most")
    assert "no folder runs/typo" in error("bench", "runs/typo")
    assert "no device 'abacus'" in error("bench", "test_resnet", "--device", "abacus")


@pytest.mark.parametrize("command", ["train", "pretrain", "demo"])
def test_training_takes_a_device(command, data, tmp_path):
    given = [data, "--model", "test_resnet"] * (command != "demo")
    line = [command, *given, "--out", tmp_path / "out.png", "--device"]
    assert "no device 'abacus'" in error(*line, "abacus")
    assert "cannot run on 'meta'" in error(*line, "meta")


def test_the_cpu_can_be_chosen_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "best_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(devices, "Accelerator", dict)
    assert devices.make_accelerator(device_name="cpu") == {"mixed_precision": None, "cpu": True}


def test_endpoints():
    rows = figures("endpoints", "torchvision/resnet18")
    assert [row["name"] for row in rows if row["default"]] == LAYERS
    assert "default exit" in invoke("endpoints", "test_resnet").stdout


def test_a_folder_that_is_no_run(data):
    assert "has no config.json" in error("evaluate", data, data)


def test_demo(tmp_path):
    result = figures("demo", "--images", 200, "--epochs", 1, "--out", tmp_path / "maps.png")
    assert 0 < result["erm"]["accuracy"] < 1
    assert 0 < result["occam"]["accuracy"] < 1
    assert sum(result["occam"]["exit_rates"]) == pytest.approx(1)
    with Image.open(tmp_path / "maps.png") as picture:
        assert picture.width > 1000


def test_without_the_extra_one_line_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code == (
        'The occamnets command needs the cli extra: pip install "occamnets[cli]"'
    )
