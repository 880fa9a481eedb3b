"""Models as timm and transformers save them, in a folder or on the hub."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

import occamnets
from occamnets._common.probe import logits_of
from occamnets.data.preprocessing import Preprocessing
from occamnets.model.blueprint import Blueprint
from occamnets.sources.names import build_occamnet
from occamnets.sources.opening import Source, open_model
from tests.cli import error, figures
from tests.helpers import images

NAMES = ["red", "blue", "green"]
OWN = Preprocessing(32, [0.1, 0.2, 0.3], [0.4, 0.5, 0.6], 0.8, "bicubic")
SIZES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "embedding_size": 8}


def save_timm(folder):
    own = {"input_size": (3, 32, 32), "mean": OWN.mean, "std": OWN.std, "crop_pct": 0.8}
    own["interpolation"] = "bicubic"
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=own)
    timm.models.save_for_hf(model, folder, {"label_names": NAMES}, safe_serialization=True)
    return model.eval()


def save_transformers(folder):
    config = transformers.ResNetConfig(id2label=dict(enumerate(NAMES)), **SIZES)
    (model := transformers.ResNetForImageClassification(config)).save_pretrained(folder)
    own = {"image_mean": OWN.mean, "image_std": OWN.std, "crop_pct": 0.8}
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, **own).save_pretrained(folder)
    return lambda batch: model.eval()(batch).logits


@pytest.fixture(params=[save_timm, save_transformers])
def original(request, tmp_path, monkeypatch):
    """It is saved in the folder `mine`."""
    monkeypatch.chdir(tmp_path)
    return request.param(Path("mine"))


def check_is(original, source):
    run, batch = open_model(source, "cpu"), images(2, 32)
    assert_close(logits_of(run.model(batch)), original(batch))
    assert (str(run.preprocessing), run.classes) == (str(OWN), NAMES)


def test_a_folder_and_the_weights_in_it(original):
    check_is(original, Source("mine"))
    check_is(original, Source("local-dir:mine"))
    check_is(original, Source("test_resnet", weights=Path("mine/model.safetensors")))


def test_its_report_has_class_maps(original, data):
    figures("report", "mine", data, "--out", "page.html", "--workers", 0)
    assert "Its map for" in Path("page.html").read_text("utf-8")


def test_later_weights_for_it(original):
    torch.save(open_model(Source("mine"), "cpu").model.state_dict(), weights := Path("best.pt"))
    run = open_model(Source("mine", weights=weights, as_published=True), "cpu")
    assert_close(logits_of(run.model(batch := images(2, 32))), original(batch))
    assert str(run.preprocessing) == str(OWN)


@pytest.mark.parametrize("name", ["someone/colours", "hf-hub:someone/colours@main"])
def test_an_id(name, original, tmp_path, monkeypatch):
    cached, commit = tmp_path / "cache/models--someone--colours", "0" * 40
    shutil.copytree("mine", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    check_is(original, Source(name))


@pytest.mark.filterwarnings("default::UserWarning")  # that the photos are too few
def test_a_cascade_in_torch_opens_without_the_model(original, data, monkeypatch):
    monkeypatch.setattr("occamnets.backends.onnx_runtime.find_spec", lambda name: None)
    options = ["--split", "test", "--sizes", 16, "--only-these-classes", "--workers", 0]
    figures("speed-up", "mine", data, "--out", "fast", *options)
    shutil.rmtree("mine")
    run, batch = occamnets.load_run("fast"), images(2, 32)
    assert (run.classes, run.model.steps[-1].runtime) == (["green", "red"], "torch")
    assert_close(run.model(batch).logits, original(batch)[:, [2, 0]])


@pytest.mark.parametrize("options", [[], ["--recipe", "finetune", "--epochs", 1]])
def test_training_starts_from_it(options, original, data):
    figures(
        "train", data, "--model", "mine", "--pretrained", "--out", "run", "--workers=0", *options
    )
    shutil.rmtree("mine")
    assert str(occamnets.load_run("run").preprocessing) == str(OWN)
    assert figures("predict", "run", data / "test", "--out", "p.csv")["images"] == 4
    assert Path(figures("report", "run", data, "--workers=0")["out"]).is_file()


def test_its_endpoints_are_listed_and_timed(original):
    exits = sum(row["default"] for row in figures("endpoints", "mine"))
    assert len(figures("bench", "mine", "--repeats", 1, "--batch-size", 2)["exit_rates"]) == exits


def test_files_that_do_not_say_how_to_prepare_images(original, data):
    Path("mine/preprocessor_config.json").unlink(missing_ok=True)
    config = json.loads(Path("mine/config.json").read_text())
    config.get("pretrained_cfg", {}).pop("mean", None)
    Path("mine/config.json").write_text(json.dumps(config))
    assert "State --size" in error("speed-up", "mine", data, "--out", "fast")
    stated = {"mean": OWN.mean, "std": OWN.std, "crop": 0.8, "interpolation": "bicubic"}
    check_is(original, Source("mine", size=32, **stated))


@pytest.mark.parametrize("method", [["--method", "lwbc"], ["--plain"]])
def test_a_model_of_transformers_is_trained_only_with_exits(method, tmp_path, data):
    save_transformers(tmp_path / "mine")
    options = ["--model", tmp_path / "mine", "--pretrained", "--out", tmp_path / "run"]
    assert "name its version in timm" in error("train", data, *method, *options)


def edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.filterwarnings("ignore:.*too few")
@pytest.mark.parametrize("fields", [{"model_args": {"global_pool": "max"}}, {"model_args": {}}])
def test_timms_pooling_is_kept_wherever_its_config_has_it(fields, tmp_path):
    original, batch = save_timm(folder := tmp_path / "mine"), images(4, 32)
    original.global_pool = timm.layers.SelectAdaptivePool2d(pool_type="max", flatten=True)
    edit_config(folder, global_pool="max", **fields)
    torch.save(original.state_dict(), weights := tmp_path / "best.pt")
    later = open_model(Source(str(folder), weights=weights, as_published=True), "cpu").model
    assert_close(later(batch), original(batch))
    model = open_model(Source(str(folder)), "cpu").model
    occamnets.speed_up(model, [batch], sizes=[], runtimes=["torch"]).save(tmp_path / "fast")
    assert_close(occamnets.load(tmp_path / "fast")(batch).logits, original(batch))


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"problem_type": "multi_label_classification"}, "multi-label"),
        ({"problem_type": "regression"}, "regression"),
        ({"task": "multilabel"}, "multi-label"),
    ],
)
def test_other_tasks_are_refused_however_the_weights_come(fields, kind, original):
    torch.save(open_model(Source("mine"), "cpu").model.state_dict(), "best.pt")
    edit_config(Path("mine"), **fields)
    for weights in (None, Path("mine/model.safetensors"), Path("best.pt")):
        with pytest.raises(ValueError, match=f"mine is a {kind} model"):
            open_model(Source("mine", weights=weights, as_published=True), "cpu")


def test_a_multi_label_model_is_a_backbone_for_as_many_new_classes(tmp_path):
    save_transformers(tmp_path)
    edit_config(tmp_path, problem_type="multi_label_classification")
    assert build_occamnet(str(tmp_path), 3, pretrained=True, keep_head=True)[0].num_classes == 3


def test_a_backbone_has_no_answers_to_keep(tmp_path):
    transformers.ResNetModel(transformers.ResNetConfig(**SIZES)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no trained classifier"):
        open_model(Source(str(tmp_path)), "cpu")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", {"size": 64, "do_rescale": False, "do_normalize": False}),
        ("DeiT", {"size": 80, "crop_size": 64}),
        ("Bit", {"size": {"shortest_edge": 80}, "crop_size": 64}),
        ("Levit", {}),
        ("ConvNext", {}),  # which crops nothing at 384 px, whatever its crop_pct
        ("EfficientNet", {}),  # which divides by its std twice
    ],
)
def test_images_are_prepared_as_the_processor_does(family, settings):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    photo = Image.radial_gradient("L").resize((400, 600)).convert("RGB")
    expected, ours = (
        processor(photo, return_tensors="pt").pixel_values[0],
        Preprocessing.of(processor),
    )
    assert_close(ours(photo), expected.float(), rtol=0, atol=0.015 / min(ours.std))


def test_a_processor_that_does_more_is_refused():
    with pytest.raises(ValueError, match="does more than resize"):
        Preprocessing.of(transformers.MobileViTImageProcessor(size=40, crop_size=32))  # BGR


def test_a_saved_blueprint_asks_for_no_code_and_no_download():
    config = SIZES | {"attn_implementation": "someone/kernel", "_attn_implementation": "a/b"}
    model = Blueprint("transformers", "ResNetForImageClassification", {"config": config}).build()
    assert model.config._attn_implementation == "eager"
    assert model(torch.ones(2, 3, 32, 32)).logits.shape == (2, 2)
    with pytest.raises(ValueError, match="has no model"):
        Blueprint("transformers", "TimmWrapperForImageClassification", {"config": {}}).build()
