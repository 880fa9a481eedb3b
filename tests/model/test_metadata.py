"""Class names, preprocessing and figures go with a model, into its folder and onto the Hub."""

import json
import shutil
from dataclasses import replace

import pytest
import timm
import torch
from huggingface_hub import HfApi, ModelCard, RepoUrl
from PIL import Image
from torch.testing import assert_close
from torchvision import transforms as T

import occamnets
from occamnets import Preprocessing
from tests.helpers import as_if_trained, images, labels, stock
from tests.released import RELEASES

NAMES = ["é", "b", "c", "d", "a"]
OWN = Preprocessing(32, [0.1, 0.2, 0.3], [0.5] * 3, 0.8, "bicubic")
BATCH = images(4, 32)
CASCADE = RELEASES[1] / "cascade-of-exits"
pytestmark = pytest.mark.filterwarnings("ignore:.* too few", "ignore:At these thresholds")


def stepped(model, size=32):
    occamnets.OccamLoss()(model.train()(images(4, size)), labels(4) % model.num_classes)
    return model.eval()


@pytest.fixture
def model():
    return stepped(occamnets.wrap(as_if_trained(stock("test_resnet"), BATCH), example_input=BATCH))


def described(folder):
    fields = json.loads((folder / "run.json").read_bytes())
    return fields["classes"], fields["preprocessing"] and Preprocessing(**fields["preprocessing"])


def test_each_form_of_preprocessing():
    config = {"input_size": (3, 32, 32), "mean": OWN.mean, "std": OWN.std, "crop_pct": 0.8}
    config |= {"interpolation": "bicubic"}
    normalised = [T.ToTensor(), T.Normalize(OWN.mean, OWN.std)]
    by_hand = T.Compose([T.Resize(40, T.InterpolationMode.BICUBIC), T.CenterCrop(32), *normalised])
    for given in (config, vars(OWN), timm.data.create_transform(**config), by_hand):
        assert Preprocessing.of(given) == OWN
    whole = Preprocessing(32, OWN.mean, OWN.std, 1.0, fit="squash")
    assert Preprocessing.of({"size": 32, "mean": OWN.mean, "std": 0.5}) == whole
    assert Preprocessing.of(T.Compose([T.Resize((32, 32)), *normalised])) == whole
    assert OWN(Image.new("RGB", (9, 9)))[:, 0, 0].tolist() == pytest.approx([-0.2, -0.4, -0.6])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"size": 32}, "a dict with size, mean, std"),
        (vars(OWN) | {"crop": 0.9}, "a dict with size, mean, std"),
        (vars(OWN) | {"mean": [0, 0]}, "one number or three"),
        (vars(OWN) | {"size": (32, 48)}, "side of a square"),
        (timm.data.resolve_data_config({"input_size": (3, 32, 48)}), "square RGB"),
        (timm.data.create_transform(32, is_training=True), "does more than"),
        (T.Compose([T.Resize(32), T.ToTensor()]), "does more than"),
        (T.Resize((32, 32)), "does more than"),
    ],
)
def test_other_preprocessing_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        Preprocessing.of(given)


@pytest.mark.parametrize("classes", [NAMES[:4], "abcde", dict(enumerate(NAMES)), set(NAMES)])
def test_other_classes_are_refused(classes, model, tmp_path):
    with pytest.raises(ValueError, match="each of the 5 classes"):
        occamnets.save(model, tmp_path, classes=classes)
    assert not any(tmp_path.iterdir())


@pytest.mark.usefixtures("times")
def test_they_outlast_calibrate_speed_up_unwrap_and_refit(model, tmp_path):
    occamnets.save(model, tmp_path, classes=NAMES, preprocessing=OWN)
    point = occamnets.calibrate(model := occamnets.load(tmp_path), [BATCH], speedup=1e-3)
    occamnets.save(model, tmp_path)
    assert occamnets.load_run(tmp_path).calibration["accuracy"] == point.accuracy
    occamnets.speed_up(model, [BATCH], sizes=[], runtimes=["torch"]).save(tmp_path / "fast")
    occamnets.save(occamnets.unwrap(model), tmp_path / "plain")
    assert_close(occamnets.load(tmp_path / "plain")(BATCH), occamnets.unwrap(model)(BATCH))
    occamnets.debias.refit(model, [(images(20, 32), torch.arange(20) % 5)], strength=0)
    occamnets.save(model, tmp_path)
    for name in ("", "fast", "plain"):
        run = occamnets.load_run(tmp_path / name)
        assert (run.classes, run.preprocessing, run.calibration) == (NAMES, OWN, None)


def test_they_are_kept_only_while_they_fit(model, tmp_path):
    larger = replace(OWN, size=40)  # than it was trained at
    occamnets.save(model, tmp_path, classes=NAMES, preprocessing=larger)
    occamnets.save(model := occamnets.load(tmp_path), tmp_path)
    assert described(tmp_path) == (NAMES, larger)
    model.reset_classifier(5)
    occamnets.save(stepped(model, 48), tmp_path)
    assert described(tmp_path) == (None, replace(OWN, size=48))
    with pytest.raises(ValueError, match=r"without its classes\..*classes=\.\.\."):
        occamnets.load_run(tmp_path)


def test_a_config_counts_only_for_its_own_classes(tmp_path):
    own = {"num_classes": 5, "label_names": NAMES}
    backbone = timm.create_model("test_resnet", pretrained_cfg_overlay=own)
    published = Preprocessing(32, [0.5] * 3, [0.5] * 3, 0.95)
    occamnets.save(stepped(occamnets.wrap(backbone)), tmp_path)
    assert described(tmp_path) == (NAMES, published)

    occamnets.save(tuned := stepped(occamnets.wrap(backbone, num_classes=2)), tmp_path)
    assert described(tmp_path) == (None, None)
    with pytest.warns(UserWarning, match="timm's preprocessing.*32 px"):
        occamnets.save(tuned, tmp_path, classes=["no", "yes"])
    assert described(tmp_path) == (["no", "yes"], published)


def test_a_cascade_takes_them_when_it_is_saved(tmp_path):
    cascade = occamnets.load(CASCADE)
    with pytest.raises(ValueError, match="gives 40 px"):
        cascade.save(tmp_path, preprocessing=replace(OWN, size=40))
    occamnets.save(cascade, tmp_path, classes=NAMES[:3], preprocessing=OWN)
    run = occamnets.load_run(tmp_path)
    assert (run.classes, run.preprocessing) == (NAMES[:3], OWN)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An upload goes straight into the cache, from which a download is read offline."""

    def upload(_, *, repo_id, folder_path, **__):
        cached = tmp_path / "cache" / f"models--{repo_id.replace('/', '--')}"
        shutil.copytree(folder_path, cached / "snapshots" / (commit := "0" * 40))
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(commit)

    monkeypatch.setattr(HfApi, "create_repo", lambda _, repo_id, **__: RepoUrl(repo_id))
    monkeypatch.setattr(HfApi, "upload_folder", upload)
    return {"cache_dir": tmp_path / "cache", "local_files_only": True}


def test_to_the_hub_and_back(model, hub, tmp_path):
    model.push_to_hub("me/exits", config={"classes": NAMES, "preprocessing": OWN})
    back = occamnets.OccamNet.from_pretrained("me/exits", **hub)
    assert_close(back(BATCH), model(BATCH))
    back.save_pretrained(tmp_path / "again")
    assert described(tmp_path / "again") == (NAMES, OWN)

    (cascade := occamnets.load(CASCADE)).push_to_hub("me/fast")
    assert_close(occamnets.Cascade.from_pretrained("me/fast", **hub)(BATCH), cascade(BATCH))
    assert str(cascade.report) in cascade.generate_model_card().text
    with pytest.raises(ValueError, match="holds a model of type Cascade"):
        occamnets.OccamNet.from_pretrained("me/fast", **hub)


def test_the_card_keeps_your_text_and_takes_the_latest_figures(model, tmp_path):
    model.save_pretrained(tmp_path)
    card = ModelCard.load(file := tmp_path / "README.md")
    assert (card.data.library_name, model.summary() in card.text) == ("occamnets", True)
    file.write_text(f"{card}\nMine.")
    point = occamnets.calibrate(model, [BATCH], speedup=1e-3)
    model.save_pretrained(tmp_path)
    assert f"{point.speedup:.2f}x" in file.read_text()
    assert file.read_text().endswith("Mine.")


def test_save_pretrained_replaces_no_one_elses_config(model, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileExistsError, match=r"another config\.json"):
        model.save_pretrained(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_one_logit_has_two_names(tmp_path):
    backbone = as_if_trained(timm.create_model("test_resnet", num_classes=1), BATCH)
    model = occamnets.wrap(backbone, example_input=BATCH)
    occamnets.save(model, tmp_path, classes=["no", "yes"], preprocessing=OWN)
    occamnets.save(occamnets.unwrap(occamnets.load(tmp_path)), tmp_path)
    run = occamnets.load_run(tmp_path)
    assert run.classes == ["no", "yes"]
    assert_close(run.model(BATCH), backbone(BATCH))
