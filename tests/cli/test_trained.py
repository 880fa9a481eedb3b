"""A model that was trained elsewhere comes in as it is."""

import os
import sys
from argparse import Namespace
from dataclasses import replace

import pytest
import safetensors.torch
import timm
import torch
import torchvision
import yaml
from torch import nn
from torch.testing import assert_close

import occamnets
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import DataSource, Sample
from occamnets.evaluation.photos import Photos, photos_for_name
from occamnets.model.metadata import class_names
from occamnets.sources.opening import (
    Source,
    check_order,
    keep_classes,
    names_from_labels,
    open_model,
)
from occamnets.store.run import Run
from tests.helpers import COLORS, images, write_class_folders, write_photo

STATED = {"size": 32, "crop": 0.9, "mean": (0.1,) * 3, "std": (0.2,) * 3}


@pytest.fixture
def opened(tmp_path):
    def opened(content, name="test_resnet", file="model.pt", **options):
        if file.endswith("safetensors"):
            (tmp_path / file).write_bytes(safetensors.torch.save(content))
        else:
            torch.save(content, tmp_path / file)
        return open_model(Source(name, weights=tmp_path / file, **options), "cpu")

    return opened


@pytest.fixture
def state():
    return timm.create_model("test_resnet", num_classes=3).state_dict()


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    ("file", "content"),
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
def test_weights_as_training_scripts_save_them(file, content, state, opened):
    assert_close(opened(content(state), file=file, **STATED).model.state_dict(), state)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_file_whose_name_is_not_utf8(state, opened):
    file = os.fsdecode(b"caf\xe9.safetensors")
    assert_close(opened(state, file=file, **STATED).model.state_dict(), state)


def with_head(model, head):
    model.fc = head
    return model.state_dict()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda model: model, "not safe to open"),
        (lambda model: {"epoch": 3}, "holds no state dict"),
        (lambda model: timm.create_model("test_vit").state_dict(), "does not hold the weights"),
        (lambda model: model.state_dict() | {"extra": torch.ones(1)}, "do not fit"),
        (lambda m: m.state_dict() | {f"k{i}": torch.ones(1) for i in range(99)}, r'", \[...] Name'),
        (lambda m: prefixed("a.", m.state_dict()) | prefixed("ema.", m.state_dict()), "several"),
        (
            lambda m: prefixed("net.", with_head(m, nn.Sequential(nn.Dropout(), nn.Linear(96, 3)))),
            "a different head from test_resnet: 'fc.1.weight', 'fc.1.bias' in place of 'fc.weight'",
        ),
        (lambda model: with_head(model, nn.Identity()), "nothing in place of 'fc.weight'"),
    ],
)
def test_other_files_are_refused(content, message, opened):
    with pytest.raises(ValueError, match=message):
        opened(content(timm.create_model("test_resnet")), **STATED)


@pytest.mark.parametrize("left_out", STATED)
def test_no_part_of_the_preprocessing_is_guessed(left_out, state, opened):
    with pytest.raises(ValueError, match=rf"State --{left_out}( \(.*\))?\. .*--as-published"):
        opened(state, **STATED | {left_out: None})


def test_the_preprocessing_is_as_stated(state, opened):
    stated = Preprocessing(32, (0.1,) * 3, (0.2,) * 3, 0.9)
    assert opened(state, **STATED).preprocessing == stated
    squashed = opened(state, **STATED | {"crop": None, "fit": "squash"}).preprocessing
    assert squashed == replace(stated, crop_share=1, fit="squash")
    published = Preprocessing(160, (0.5,) * 3, (0.5,) * 3, 0.95)
    assert opened(state, as_published=True).preprocessing == published
    assert opened(state, as_published=True, size=32).preprocessing == replace(published, size=32)


def recorded(model="test_resnet", **changed):
    """The arguments of timm's train.py."""
    unset = dict.fromkeys(("img_size", "input_size", "crop_pct", "mean", "std", "gp", "bn_eps"))
    return unset | {"model": model, "interpolation": "", "model_kwargs": {}, "lr": 0.1} | changed


@pytest.mark.parametrize(
    "size", [{"img_size": 32}, {"input_size": [3, 32, 32]}, {"model_kwargs": {"img_size": 32}}]
)
def test_timms_training_script_records_its_preprocessing(size, opened):
    arguments = Namespace(**recorded("test_vit", mean=[0.3], **size))
    state = timm.create_model("test_vit", img_size=32).state_dict()
    found = opened({"state_dict": state, "args": arguments}, "test_vit").preprocessing
    assert found == Preprocessing(32, (0.3,) * 3, (0.5,) * 3, 0.95, "bicubic")


@pytest.mark.filterwarnings("ignore:.*too few")
@pytest.mark.parametrize(
    ("name", "changed", "built"),
    [
        ("test_resnet", {"gp": "catavgmax", "bce_loss": True}, {"global_pool": "catavgmax"}),
        ("test_efficientnet", {"bn_eps": 0.1}, {"bn_eps": 0.1}),
        ("test_vit", {"model_kwargs": {"num_heads": 1, "depth": 1}}, {"num_heads": 1, "depth": 1}),
    ],
)
def test_its_options_are_built_and_survive_saving(name, changed, built, opened, tmp_path):
    size = {"img_size": 32} if name == "test_vit" else {}
    original, batch = timm.create_model(name, num_classes=3, **built, **size).eval(), images(4, 32)
    arguments = Namespace(**recorded(name, img_size=32, **changed))
    model = opened({"state_dict": original.state_dict(), "args": arguments}, name).model
    assert torch.equal(model(batch), original(batch))
    occamnets.speed_up(model, [batch], sizes=[], runtimes=["torch"]).save(tmp_path / "fast")
    assert_close(occamnets.load(tmp_path / "fast")(batch).logits, original(batch))


def test_its_arguments_as_a_dict_or_beside_stripped_weights(state, opened, tmp_path):
    arguments = recorded("hf-hub:timm/test_resnet.r160_in1k", gp="max")
    assert opened({"state_dict": state, "args": arguments}).model.global_pool.pool_type == "max"
    (tmp_path / "args.yaml").write_text(yaml.safe_dump(arguments))
    assert opened(state, file="averaged.safetensors").model.global_pool.pool_type == "max"
    (tmp_path / "args.yaml").write_text("model: of another script")
    assert opened(state, **STATED).model.global_pool.pool_type == "avg"


@pytest.mark.parametrize(
    "changed",
    [
        {"input_size": [3, 64, 192]},
        {"input_size": [1, 64, 64]},
        {"in_chans": 1},
        {"input_img_mode": "YCbCr"},
        {"crop_pct": 1.2},
        {"naflex_loader": True},
        {"split_bn": True},
        {"task": "multilabel"},
        {"model": "resnet10t"},
        {"model": "one_of_the_users_own"},
        {"model": "hf-hub:someone/model"},
        {"gp": "of_a_later_version"},
        {"model_kwargs": {"img_size": [64, 192]}},
        {"model_kwargs": {"pretrained": True}},
        {"model_kwargs": {"checkpoint_path": "other.pt"}},
        {"model_kwargs": {"pretrained_cfg_overlay": {"file": "other.pt"}}},
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(changed, state, opened):
    with pytest.raises(ValueError, match=f"model.pt records .*{next(iter(changed))}="):
        opened({"state_dict": state, "args": Namespace(**recorded(**changed))})


def test_a_class_map_must_be_restated_to_match_labels(state, opened, tmp_path):
    opened({"state_dict": state, "args": Namespace(**recorded(class_map="map.txt"))})
    photos = Photos.labelled("all", [Sample(tmp_path / "0.png", "red")])
    with pytest.raises(ValueError, match=r"class_map='map.txt'.* --classes FILE"):
        open_model(Source("test_resnet", weights=tmp_path / "model.pt"), "cpu", lambda: photos)


@pytest.mark.filterwarnings("ignore:The default weight initialization", "ignore:.*too few")
def test_googlenet_keeps_its_transform_input(opened, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.nn.init, "trunc_normal_", lambda *_, **__: None)  # slow
    original = torchvision.models.googlenet(num_classes=3, transform_input=True)
    state, batch = original.state_dict(), images(4, 32)
    with pytest.raises(ValueError, match="--transform-input if training began"):
        opened(state, "googlenet", **STATED)
    assert not opened(state, "googlenet", transform_input=False, **STATED).model.transform_input
    model = opened(state, "googlenet", as_published=True).model
    assert model.transform_input
    assert torch.equal(model(batch), original.eval()(batch))
    occamnets.speed_up(model, [batch], sizes=[], runtimes=["torch"]).save(tmp_path / "fast")
    assert_close(occamnets.load(tmp_path / "fast")(batch).logits, original(batch))


def test_class_names_come_from_a_file_imagenet_or_the_photos(tmp_path):
    def named(count, photos, names=None, only=False):
        model = timm.create_model("test_resnet", num_classes=count)
        torch.save(model.state_dict(), weights := tmp_path / "model.pt")
        chosen = photos_for_name(DataSource(photos), None, labels=True, pretrained=False)
        source = Source("test_resnet", False, weights, 32, names, only, as_published=True)
        return model, open_model(source, "cpu", lambda: chosen)

    photos = write_class_folders(tmp_path / "photos")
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
    with pytest.raises(ValueError, match=r"ImageFolder's order \('10', '2'.* timm's \('2', '3'"):
        named(11, tmp_path / "numbers")

    for name in ("n01440764", "n02102040"):
        write_photo(tmp_path / f"imagenet/{name}/0.png", COLORS["red"])
    model, run = named(1000, tmp_path / "imagenet", only=True)
    assert run.classes == ["n01440764", "n02102040"]
    assert_close(run.model.fc.weight, model.fc.weight[[0, 217]])


@pytest.mark.parametrize("labels", [["Zebra", "ant"], ["grade10", "grade2"]])
def test_labels_that_timm_and_imagefolder_sort_differently(labels):
    with pytest.raises(ValueError, match=r"differ from class 0 on.* --classes FILE"):
        names_from_labels(2, labels)


def test_a_name_that_the_models_files_repeat_gets_its_number():
    found = class_names(["crane", "cat", "crane"], 3)
    assert found == ["crane (0)", "cat", "crane (2)"]


class Answers(nn.Module):
    def __init__(self, answers, classes):
        super().__init__()
        self.answers, self.logits = iter(answers.tolist()), nn.Parameter(torch.eye(classes))

    def forward(self, images):
        return self.logits[[next(self.answers) for _ in images]]


@pytest.mark.parametrize(
    ("classes", "photos", "accuracy", "swapped"),
    [(10, 20, 0.8, True), (10, 20, 0.8, False), (200, 2, 0.3, False), (4, 20, 0.0, False)],
)
def test_only_a_wrong_order_is_stopped(classes, photos, accuracy, swapped, tmp_path):
    labels = torch.arange(classes).repeat_interleave(photos)
    answers = labels.where(torch.rand(len(labels)) < accuracy, torch.randint_like(labels, classes))
    names = [f"class {number}" for number in range(classes)]
    photo = write_photo(tmp_path / "0.png", COLORS["red"])
    samples = [Sample(photo, names[label]) for label in labels]
    if swapped:
        names[3], names[7] = names[7], names[3]
    run = Run(model := Answers(answers, classes), names, Preprocessing(8), {}, {}, 0)
    if swapped:
        with pytest.raises(ValueError, match=r"'class ([37])' get logit \1, which is named"):
            check_order(run, samples)
    else:
        check_order(run, samples)
    assert next(model.answers, None) is None


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("deit_tiny_distilled_patch16_224", {"depth": 1, "img_size": 64}),
        ("levit_128s", {"depth": (1, 1, 1), "img_size": 64}),
        ("test_vit", {"img_size": 64, "num_classes": 64}),  # as wide as its other layers
    ],
)
def test_some_classes_keep_their_logits(name, arguments):
    model, batch = timm.create_model(name, **arguments).eval(), images(2, 64)
    expected = model(batch)[:, [9, 2, 5]]
    keep_classes(model, [9, 2, 5], 64)
    assert_close(model(batch), expected)


def test_a_head_that_cannot_be_cut():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.BatchNorm1d(4)).eval()
    with pytest.raises(ValueError, match="Drop --only-these-classes"):
        keep_classes(model, [0, 2], 8)
