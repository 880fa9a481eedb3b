import csv
import json
import shutil
from argparse import Namespace
from itertools import product

import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
from torch.testing import assert_close

import occamnets
from occamnets.commands.opening import open_trained
from occamnets.commands.speed_up import Source, named_run
from occamnets.commands.splits import photos_for_name
from occamnets.data.samples import DataSource
from tests.cli import QUICK, error, figures, invoke
from tests.helpers import COLORS, write_class_folders, write_photo
from tests.serve.patterns import fix_times

LOOSE = ["--max-accuracy-drop", 0.3, "--sizes", 16, "--batch-size", 8, "--workers", 0]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for (name, color), seed in product(COLORS.items(), range(100, 110)):
        write_photo(folder / name / f"{seed}.png", color, seed=seed)
    return folder


@pytest.fixture(scope="module")
def plain_run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "plain"
    figures("train", data, "--out", folder, "--plain", "--epochs", 12, *QUICK)
    return folder


@pytest.fixture(scope="module")
def fast(plain_run, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cascades") / "fast"
    with pytest.MonkeyPatch.context() as monkeypatch:
        fix_times(monkeypatch)
        result = figures("speed-up", plain_run, photos, "--out", folder, *LOOSE)
    assert (result["split"], result["search_images"], result["held_out_images"]) == ("all", 23, 7)
    assert result["speedup"] > 1
    return folder


def test_the_other_commands_open_the_folder(fast, data, tmp_path):
    run = occamnets.load_run(fast)
    assert (run.classes, run.preprocessing.size) == (list(COLORS), 32)
    assert (fast / "speed-up.png").is_file()
    paths = sorted(data.glob("test/*/*"))
    expected = run.model(run.read(*paths))
    names = [run.classes[number] for number in expected.logits.argmax(dim=1)]

    result = figures("predict", fast, data / "test", "--out", tmp_path / "p.csv", "--audit", 1)
    with (tmp_path / "p.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(r["label"], int(r["exit"])) for r in rows] == list(
        zip(names, expected.exit, strict=True)
    )
    assert result["audit"]["images"] == 4

    right = sum(name == path.parent.name for name, path in zip(names, paths, strict=True))
    assert figures("evaluate", fast, data)["accuracy"] == right / 4

    times = figures("bench", fast, "--images", data / "test", "--repeats", 1)
    assert times["exit_rates"][0] == float((expected.exit == 0).double().mean())
    assert "over the original" in invoke("bench", fast, "--repeats", 1, "--batch-size", 4).stdout

    session = onnxruntime.InferenceSession(
        figures("export", fast, "--out", tmp_path / "m.onnx")["out"]
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == run.classes
    (logits,) = session.run(["logits"], {"images": run.read(*paths).numpy()})
    assert_close(torch.from_numpy(logits), expected.logits)


def test_a_plain_run_exports(plain_run, data, tmp_path):
    file = figures("export", plain_run, "--out", tmp_path / "plain.onnx")["out"]
    run = occamnets.load_run(plain_run)
    batch = run.read(*data.glob("test/*/*"))
    (logits,) = onnxruntime.InferenceSession(file).run(["logits"], {"images": batch.numpy()})
    assert_close(torch.from_numpy(logits), run.model(batch), rtol=1e-4, atol=1e-4)


def test_an_occamnet_run_on_photos_with_no_labels(run, tmp_path, monkeypatch):
    fix_times(monkeypatch)
    for i, color in enumerate([*COLORS.values()] * 10):
        write_photo(tmp_path / f"photos/IMG_{i}.png", color, seed=100 + i)
    options = ["--out", tmp_path / "fast", "--precisions", "float32", *LOOSE]
    result = figures("speed-up", run, tmp_path / "photos", *options)
    assert (result["cascade"]["accuracy"], result["left_out"]) == (None, {})
    assert result["steps"][0]["exit"] is not None
    assert result["steps"][0]["runtime"] == "onnxruntime"


def test_nothing_is_written_over_or_misread(fast, plain_run, photos, data, tmp_path):
    def refusal(model, out, *options):
        return error("speed-up", model, photos, "--out", out, *options)

    assert "--overwrite" in refusal(plain_run, fast)
    assert "holds a trained model" in refusal(plain_run, plain_run, "--overwrite")
    assert "holds a cascade" in refusal(fast, tmp_path)
    assert "either --pretrained or --weights" in refusal("test_resnet", tmp_path)
    assert "has its own weights" in refusal(plain_run, tmp_path, "--pretrained")
    assert "such as 96,160" in refusal(plain_run, tmp_path, "--sizes", "small")
    assert "holds a cascade" in error("train", data, "--out", fast, "--overwrite", *QUICK)
    assert "holds a cascade" in error("calibrate", fast, data)
    assert "holds a cascade" in error("report", fast, data)
    assert "holds none" in error(
        "predict", plain_run, photos, "--out", tmp_path / "p.csv", "--audit", 1
    )

    bare = occamnets.Cascade.load(shutil.copytree(fast, tmp_path / "bare"))
    bare.metadata = {}
    bare.save(tmp_path / "bare")
    assert "set its metadata" in error("evaluate", tmp_path / "bare", data)
    assert figures("export", tmp_path / "bare")["image_shape"] == [3, 32, 32]


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.safetensors", lambda state: state),
        ("model.pt", lambda state: state),
        ("parallel.pth", lambda state: {"model": prefixed("module._orig_mod.", state), "epoch": 3}),
        ("timm.pth.tar", lambda state: {"state_dict": state, "args": Namespace(lr=0.1)}),
        (
            "lightning.ckpt",
            lambda state: {"state_dict": prefixed("net.", state) | {"loss.weight": torch.ones(3)}},
        ),
    ],
)
def test_weights_as_training_scripts_save_them(name, content, tmp_path):
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    save = safetensors.torch.save_file if name.endswith("safetensors") else torch.save
    save(content(state), tmp_path / name)
    assert_close(open_trained("test_resnet", tmp_path / name, 32)[0].state_dict(), state)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda model: model, "not safe to open"),
        (lambda model: {"epoch": 3}, "holds no state dict"),
        (lambda model: timm.create_model("test_vit").state_dict(), "does not hold the weights"),
        (lambda model: model.state_dict() | {"extra": torch.ones(1)}, "do not fit"),
        (lambda m: prefixed("a.", m.state_dict()) | prefixed("ema.", m.state_dict()), "several"),
    ],
)
def test_other_files_are_refused(content, message, tmp_path):
    torch.save(content(timm.create_model("test_resnet")), tmp_path / "model.pt")
    with pytest.raises(ValueError, match=message):
        open_trained("test_resnet", tmp_path / "model.pt", None)


def test_class_names_come_from_a_file_imagenet_or_the_photos(photos, tmp_path):
    def named(count, photos, names=None, only=False):
        model = timm.create_model("test_resnet", num_classes=count)
        torch.save(model.state_dict(), weights := tmp_path / "model.pt")
        chosen = photos_for_name(DataSource(photos), None, labels=True, pretrained=False)
        return model, named_run(Source("test_resnet", False, weights, 32, names, only), chosen)

    assert named(3, photos)[1].classes == ["blue", "green", "red"]
    with pytest.raises(ValueError, match="--classes FILE"):
        named(4, photos)
    (names := tmp_path / "names.txt").write_text("\ufeffred\r\ngrey \r\n\r\nblue\r\ngreen", "utf-8")
    assert named(4, photos, names)[1].classes == ["red", "grey", "blue", "green"]
    with pytest.raises(ValueError, match="each of the model's 5 classes"):
        named(5, photos, names)

    for number in range(11):
        write_photo(tmp_path / f"numbers/{number}/0.png", COLORS["red"])
    assert named(12, tmp_path / "numbers")[1].classes[2] == "2"
    with pytest.raises(ValueError, match="0, 1, 10"):
        named(11, tmp_path / "numbers")

    for name in ("n01440764", "n02102040"):
        write_photo(tmp_path / f"imagenet/{name}/0.png", COLORS["red"])
    model, run = named(1000, tmp_path / "imagenet", only=True)
    assert run.classes == ["n01440764", "n02102040"]
    assert_close(run.model.fc.weight, model.fc.weight[[0, 217]])


@pytest.mark.parametrize("labels", [True, False])
def test_the_test_split_and_learned_photos_are_used_only_if_asked_for(labels, tmp_path):
    for split, count in (("train", 3), ("val", 2), ("test", 1)):
        write_class_folders(tmp_path / split, count)

    def count(split, pretrained):
        return len(photos_for_name(DataSource(tmp_path), split, labels, pretrained).paths)

    assert [count(None, True), count(None, False), count("test", True)] == [15, 6, 3]
    assert count("all", False) == 18
