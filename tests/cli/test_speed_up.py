import csv
import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision import transforms as T

import occamnets
from occamnets.data.samples import DataSource
from occamnets.evaluation.photos import photos_for_name
from tests.cli import QUICK, error, figures, invoke
from tests.clocks import PricedSteps, using
from tests.helpers import COLORS, ROOT, write_class_folders, write_photo
from tests.test_docs import examples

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
    with using(PricedSteps()):
        result = figures("speed-up", plain_run, photos, "--out", folder, *LOOSE)
    assert (result["split"], result["search_images"], result["held_out_images"]) == ("all", 23, 7)
    assert result["speedup"] > 1
    return folder


@pytest.mark.usefixtures("times")
def test_teaching_on_another_folder(plain_run, photos, tmp_path):
    for seed, color in enumerate([*COLORS.values()] * 11):
        write_photo(tmp_path / "more" / f"{seed}.png", color, seed=200 + seed)
    teaching = ["--teach-minutes", 0.02, "--teach-on", tmp_path / "more", "--precisions", "float32"]
    result = figures("speed-up", plain_run, photos, "--out", tmp_path / "fast", *LOOSE, *teaching)
    assert 16 <= result["teaching_images"] <= 33
    assert result["search_images"] + result["held_out_images"] == 30


@pytest.mark.filterwarnings("ignore:.* are too few", "ignore:At these", "ignore:.*are not used")
@pytest.mark.usefixtures("times")
def test_a_column_of_sources(run, plain_run, photos, tmp_path):
    rows = [f"{p},{p.parent.name},{i // 2}" for i, p in enumerate(sorted(photos.glob("*/*")))]
    (table := tmp_path / "photos.csv").write_text("\n".join(["path,label,source", *rows]))
    named = [table, "--source-column", "source", "--workers", 0]
    assert figures("calibrate", run, table, "--dry-run", "--workers", 0)["images"] == 30
    result = figures("calibrate", run, *named, "--dry-run", "--no-labels")
    assert (result["images"], result["copies"]) == (15, 15)
    command = ["speed-up", plain_run, *named, "--out", tmp_path / "fast", "--precisions", "float32"]
    teaching = ["--teach-minutes", 1, "--teach-on", photos / "red"]
    assert "shares its source" in error(*command, *teaching)
    assert figures(*command, "--sizes", 32)["effective_images"] == 15
    assert "no use for --source-column" in error("calibrate", run, photos, *named[1:])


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


@pytest.mark.usefixtures("times")
def test_an_occamnet_run_on_photos_with_no_labels(run, tmp_path):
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
    file = plain_run / "model.safetensors"
    assert f"resnet50 --weights {file}" in refusal(file, tmp_path)
    assert "has its own weights" in refusal(plain_run, tmp_path, "--pretrained")
    assert "such as 96,160" in refusal(plain_run, tmp_path, "--sizes", "small")
    assert "holds a cascade" in error("train", data, "--out", fast, "--overwrite", *QUICK)
    assert "holds a cascade" in error("calibrate", fast, data)
    assert "holds a cascade" in error("report", fast, data)
    assert "holds none" in error(
        "predict", plain_run, photos, "--out", tmp_path / "p.csv", "--audit", 1
    )

    bare = occamnets.Cascade.load(shutil.copytree(fast, tmp_path / "bare"))
    for bare.metadata in ({"classes": list(COLORS), "preprocessing": {"size": 32}}, {}):
        bare.save(tmp_path / "bare")
        assert "State --crop" in error("evaluate", tmp_path / "bare", data)
    assert figures("export", tmp_path / "bare")["image_shape"] == [3, 32, 32]


@pytest.mark.parametrize(
    ("more", "steps"),
    [({}, [T.Resize((32, 32))]), ({"crop_share": 0.5}, [T.Resize(64), T.CenterCrop(32)])],
)
def test_metadata_that_is_set_by_hand_crops_only_if_it_says_so(more, steps, fast, tmp_path):
    cascade, stated = occamnets.load(fast), {"size": 32, "mean": [0.5] * 3, "std": [0.2] * 3}
    cascade.metadata = {"classes": list(COLORS), "preprocessing": stated | more}
    cascade.save(tmp_path)
    photo = Image.radial_gradient("L").resize((192, 128)).convert("RGB")
    expected = T.Compose([*steps, T.ToTensor(), T.Normalize(0.5, 0.2)])(photo)
    assert_close(occamnets.load_run(tmp_path).preprocessing(photo), expected, atol=0.03, rtol=0)


@pytest.mark.usefixtures("times")
def test_a_checkpoint_with_its_own_pixels_and_class_order(plain_run, photos, tmp_path):
    run = occamnets.load_run(plain_run)
    state = {k: v.flip(0) if k.startswith("fc.") else v for k, v in run.model.state_dict().items()}
    torch.save(state, weights := tmp_path / "best.pt")
    command = ["speed-up", "test_resnet", photos, "--weights", weights, "--out", tmp_path / "fast"]
    assert "State --size, --crop" in error(*command)
    command += ["--size", 32, "--crop", 0.8, "--mean", "0.4,0.5,0.6", *LOOSE]
    assert "Divide any" in error(*command, "--std", "58,57,57")
    assert "std cannot be 0" in error(*command, "--std", 0)
    command += ["--std", 0.45, "--precisions", "float32"]
    assert "not in the model's order" in error(*command)
    (names := tmp_path / "names.txt").write_text("red\ngreen\nblue")
    assert figures(*command, "--classes", names)["original"]["accuracy"] == 1
    saved = occamnets.load_run(tmp_path / "fast")
    assert saved.classes == ["red", "green", "blue"]
    assert str(saved.preprocessing) == (
        "32 px (crop to 80.0%, bilinear, mean 0.4,0.5,0.6, std 0.45,0.45,0.45)"
    )


@pytest.mark.usefixtures("times")
def test_the_tutorial_leads_from_a_checkpoint_to_a_file(plain_run, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = occamnets.load_run(plain_run)
    torch.save({"state_dict": run.model.state_dict()}, "best.pt")
    (tmp_path / "classes.txt").write_text("\n".join(COLORS))
    for name in ("photos", "new-photos"):
        shutil.copytree(photos, name)
    script = "".join(examples(ROOT / "docs/speed-up.md", "sh")).replace("\\\n", "")
    script = script.replace("resnet18", "test_resnet")
    first, *others = (line.split()[1:] for line in script.splitlines())
    mean, std = (",".join(map(str, getattr(run.preprocessing, n))) for n in ("mean", "std"))
    figures(*first, "--size", 32, "--mean", mean, "--std", std, *LOOSE, "--precisions", "float32")
    scores, _, exported = (figures(*command) for command in others)

    session = onnxruntime.InferenceSession(exported["out"])
    with Path("predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    pixels = np.stack([Image.open(row["path"]) for row in rows])
    assert list(session.run(["label"], {"images": pixels})[0]) == [row["label"] for row in rows]
    right = sum(row["label"] == Path(row["path"]).parent.name for row in rows)
    assert scores["accuracy"] == pytest.approx(right / 30)
    assert scores["original"]["accuracy"] == 1


@pytest.mark.parametrize("labels", [True, False])
def test_the_test_split_and_learned_photos_are_used_only_if_asked_for(labels, tmp_path):
    for split, count in (("train", 3), ("val", 2), ("test", 1)):
        write_class_folders(tmp_path / split, count)

    def count(split, pretrained):
        return len(photos_for_name(DataSource(tmp_path), split, labels, pretrained).paths)

    assert [count(None, True), count(None, False), count("test", True)] == [15, 6, 3]
    assert count("all", False) == 18
