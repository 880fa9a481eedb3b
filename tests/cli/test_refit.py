"""`train --method refit`, and the linear recipe that `--pretrained` takes by default."""

import json

import pytest
import timm
import torchvision

import occamnets
from occamnets.store.formats import read_weights, write_weights
from tests.cli import error, figures, invoke, options_for
from tests.helpers import COLORS, write_class_folders, write_photo

MODEL = ["--model", "test_resnet", "--size", 32, "--workers", 0, "--pretrained"]


@pytest.fixture(autouse=True)
def published(monkeypatch):
    state = timm.create_model("test_resnet").state_dict()
    monkeypatch.setattr(
        "timm.models._builder.load_pretrained", lambda model, **_: model.load_state_dict(state)
    )
    return state


def test_by_default_nothing_is_adjusted(data, tmp_path, published):
    printed = invoke("train", data, "--out", tmp_path / "exits", *MODEL).stdout
    assert "A shortcut is likely" in printed  # the classes are colours
    assert "--method refit corrects for it" in printed
    result = figures("train", data, "--out", tmp_path / "plain", *MODEL, "--plain")
    assert (result["method"], result["groups"], result["refit"]["adjusted"]) == ("erm", None, False)
    exits, plain = (occamnets.load_run(tmp_path / name) for name in ("exits", "plain"))
    assert plain.model.state_dict()["conv1.0.weight"].equal(published["conv1.0.weight"])
    batch = plain.read(*sorted(data.glob("test/*/*")))
    assert plain.model(batch).argmax(dim=1).tolist() == [1, 1, 2, 2]
    assert exits.model(batch).argmax(dim=1).tolist() == [1, 1, 2, 2]
    assert (exits.options["strength"], exits.groups) == (0, None)
    assert "Style augmentation" not in printed


def test_refit_takes_the_datas_groups_and_a_balanced_set_and_shares_features(tmp_path, monkeypatch):
    rows = ["path,label,group"]
    for i in range(24):
        label, colour = ("blue", "red")[i % 2], ("blue", "red")[(i + (i < 6)) % 2]
        write_photo(tmp_path / f"{i}.png", COLORS[colour], seed=i)
        rows.append(f"{i}.png,{label},{colour}")
    (table := tmp_path / "photos.csv").write_text("\n".join(rows))
    balanced = write_class_folders(tmp_path / "balanced", 3, ["blue", "red"])
    arguments = ["train", table, "--out", tmp_path / "run", *MODEL, "--method", "refit", "--plain"]
    arguments += ["--balanced", balanced, "--features", tmp_path / "cache", "--overwrite"]
    result = figures(*arguments)
    assert (result["groups"]["source"], result["groups"]["count"]) == ("data", 2)
    assert result["refit"]["adjusted"]
    assert 0 < result["groups"]["minority_images"] <= 6  # some may be held out
    state = read_weights(tmp_path / "cache")  # as it was before there were focused features
    write_weights(tmp_path / "cache", state | {"features": state["features"][:, :-2]})
    assert figures(*arguments)["refit"] == result["refit"]
    monkeypatch.setattr("occamnets.store.feature_cache.extract_features", None)
    assert "The balanced set" in invoke(*arguments, "--strength", 0.5).stdout


def test_refit_starts_from_a_run(run, data, tmp_path):
    figures("train", data, "--out", tmp_path, "--model", run, "--method", "refit", "--seed", 1)
    assert occamnets.load_run(tmp_path).groups["source"] == "shallow"
    assert occamnets.load_run(tmp_path).hashes == occamnets.load_run(run).hashes
    before, after = (occamnets.load(each).backbone.state_dict() for each in (run, tmp_path))
    assert all(after[key].equal(value) for key, value in before.items())


def test_a_balanced_table_is_read_as_data_is_and_leaves_the_training_set(tmp_path, monkeypatch):
    write_class_folders(tmp_path / "photos", 12, ["blue", "red"])
    for name, count in (("all", 12), ("few", 3)):
        rows = [
            f"{c}/{i}.png,{c},{'val' if i > 9 else 'train'}"
            for c in ("blue", "red")
            for i in range(count)
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["picture,label,split", *rows]))
    sizes = []

    def refit(model, batches, balanced, **options):
        sizes.append((len(batches.labels), len(balanced.labels)))
        return occamnets.debias.refit(model, batches, balanced=balanced, **options)

    monkeypatch.setattr("occamnets.training.frozen.refit", refit)
    arguments = ["train", tmp_path / "all.csv", "--out", tmp_path / "run", *MODEL, "--plain"]
    arguments += ["--path-column", "picture", "--image-folder", tmp_path / "photos"]
    figures(*arguments, "--method", "refit", "--balanced", tmp_path / "few.csv")
    assert sizes == [(14, 6)]


def test_a_classifier_that_is_not_linear_gives_way_to_one_that_is(data, tmp_path, monkeypatch):
    weights = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", lambda *_, **__: weights)
    arguments = ["train", data, "--out", tmp_path, "--model", "squeezenet1_1", *MODEL[2:]]
    assert "Drop --plain" in error(*arguments, "--plain", "--method", "refit")
    assert figures(*arguments)["validation"]["accuracy"] == 1
    assert not occamnets.load(tmp_path).cut.keeps_classifier
    assert "--recipe pretrained" in error(*arguments, "--plain", "--overwrite")


@pytest.mark.parametrize(("name", "is_kept"), [("test_resnet", False), ("test_convnext", True)])
def test_a_head_is_kept_only_if_it_does_more_than_pool(name, is_kept, data, tmp_path, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda model, **_: None)
    result = figures("train", data, "--out", tmp_path, "--model", name, *MODEL[2:])
    assert result["validation"]["accuracy"] == 1
    assert occamnets.load(tmp_path).cut.keeps_classifier == is_kept


def test_resume_replaces_no_linear_fit_and_keeps_a_runs_recipe(data, tmp_path):
    arguments = ["train", data, "--out", tmp_path, *MODEL, "--plain"]
    invoke(*arguments)
    assert "no checkpoint.pt to resume" in error(*arguments, "--recipe", "pretrained", "--resume")
    invoke(*arguments, "--recipe", "pretrained", "--epochs", 1, "--overwrite")
    assert len(figures(*arguments, "--resume", "--epochs", 2)["history"]) == 2


@pytest.mark.parametrize("plain", [[], ["--plain"]])
def test_a_loop_on_features_that_are_computed_once_trains_alike(plain, data, tmp_path, monkeypatch):
    arguments = ["train", data, "--out", tmp_path, *MODEL, "--epochs", 2, "--overwrite", *plain]
    arguments += ["--recipe", "pretrained"]
    losses = []
    for fits in (True, False):
        monkeypatch.setattr("occamnets.debias.features._fits", lambda *_, fits=fits: fits)
        result = invoke(*arguments, "--json")
        assert ("Features" in result.stderr) == fits
        losses.append([epoch["loss"] for epoch in json.loads(result.stdout)["history"]])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_in_the_loop_a_plain_model_gets_its_own_rate():
    given = {"model": "resnet18", "pretrained": True, "recipe": "pretrained"}
    rates = [options_for(**given, plain=plain).lr for plain in (True, False)]
    assert rates == [0.1, 0.003]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "test_resnet", "--method", "refit"], "Add --pretrained"),
        ([*MODEL, "--balanced", "more"], "Add --method refit"),
        ([*MODEL, "--method", "refit", "--epochs", 2], "no use for --epochs"),
        ([*MODEL, "--method", "refit", "--resume"], "Use --overwrite"),
        ([*MODEL, "--method", "refit", "--recipe", "bar"], "no use for --recipe"),
        ([*MODEL, "--recipe", "linear", "--method", "gdro"], "--method gdro needs a training loop"),
        ([*MODEL, "--epochs", 2], "--epochs needs a training loop"),
        ([*MODEL, "--method", "refit", "--balanced", "nowhere"], "does not exist"),
    ],
)
def test_options_that_contradict(options, message, data, tmp_path):
    assert message in error("train", data, "--out", tmp_path, *options)
