import base64
import io
import json
import shlex
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

import occamnets
from occamnets.data import biased_mnist
from occamnets.data.dataset import read_splits
from occamnets.data.images import open_image
from occamnets.data.preprocessing import Preprocessing
from occamnets.evaluation import gallery
from occamnets.evaluation.answers import exit_answers
from occamnets.evaluation.charts import speed_curve
from occamnets.store.run import write_description
from tests.cli import QUICK, error, figures, invoke
from tests.helpers import COLORS, as_if_trained, images, spread_over_exits, write_photo

MARKUP = '<script>alert("é")</script> & $\\frac$ 猫'
CONTROLS = "\x1b[2m\x07"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text

    def embedded(self, kind):
        return [
            base64.b64decode(link.partition(",")[2]) for link in self.links if kind in link[:20]
        ]


def test_the_page_stands_alone_and_names_stay_text(run, data, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    opened = occamnets.load_run(copy)
    opened.classes[0] = MARKUP
    write_description(opened, copy)
    shutil.copy(data / "test/red/0.png", tmp_path / "<b onload=x>.png")
    shutil.copy(data / "test/red/1.png", tmp_path / "plain.png")
    cell = '"' + MARKUP.replace('"', '""') + '"'
    (tmp_path / "list.csv").write_text(
        f'path,label,group,"factor:{CONTROLS}{cell[1:]}\n'
        f"<b onload=x>.png,{cell},{cell},a\nplain.png,red,b,a\n",
        "utf-8",
    )
    weights = (copy / "model.safetensors").read_bytes()
    listed = (tmp_path / "list.csv", "--train-data", tmp_path / "list.csv")
    assert figures("report", copy, *listed, "--batch-size", 2)["accuracy"] == 0.5
    assert (copy / "model.safetensors").read_bytes() == weights

    page = Page(copy / "report.html")
    assert "script" not in page.tags
    assert all(link.startswith("data:image/") for link in page.links)
    assert f"{MARKUP} taken for red" in page.text
    assert "<b onload=x>.png" in page.text
    assert str(tmp_path) not in page.text
    assert str(data) not in page.text
    assert "\x1b" not in page.text
    charts = ["".join(ElementTree.fromstring(svg).itertext()) for svg in page.embedded("svg")]
    for title in (f"\\x1b[2m\\x07{MARKUP}", "share of the images", "gate 1", "Speed-up"):
        assert any(title in chart for chart in charts)
    assert {Image.open(io.BytesIO(each)).size for each in page.embedded("jpeg")} == {(128, 128)}


def write_table(file, rows, split=None):
    """`rows` counts the images by label and colour, and the colour is their group."""
    lines = ["path,label,group" + ",split" * bool(split)]
    for (label, color), count in rows.items():
        for i in range(count):
            name = f"{file.stem}/{label}-{color}-{i}.png"
            write_photo(file.parent / name, COLORS[color], seed=500 + len(lines) + 99 * bool(split))
            lines.append(f"{name},{label},{color}" + f",{split}" * bool(split))
    file.write_text("\n".join(lines))
    return file


@pytest.fixture(scope="module")
def birds(tmp_path_factory):
    """A plain run that can only have learned the colour, and a balanced test in another file."""
    root = tmp_path_factory.mktemp("birds")
    usual, rare = [("gull", "blue"), ("crow", "green")], [("gull", "green"), ("crow", "blue")]
    write_table(root / "train.csv", dict.fromkeys(usual, 22) | dict.fromkeys(rare, 2))
    write_table(root / "test.csv", dict.fromkeys(usual + rare, 6), "test")
    arguments = ["--out", root / "run", "--plain", "--epochs", 6, *QUICK]
    said = invoke("train", root / "train.csv", *arguments).stdout
    assert "group-balanced" in said
    assert " image(s) (too few)" in said.partition("worst group")[2]
    return root


def as_released(run):
    """Version 0.1.0 recorded nothing of the training data."""
    fields = json.loads((run / "run.json").read_text())
    del fields["data"]
    (run / "run.json").write_text(json.dumps(fields))


def test_majorities_are_the_training_datas_though_the_test_is_another_file(birds, tmp_path):
    def majority(*more):
        scores = figures("evaluate", tmp_path / "run", birds / "test.csv", "--workers", 0, *more)
        return scores["majority_from"], *scores["factors"].get("group", {}).values()

    shutil.copytree(birds / "run", tmp_path / "run")  # away from its data
    assert majority() == ("train", 1, 0, 12, 12)
    as_released(tmp_path / "run")
    assert majority() == (None,)
    assert majority("--train-data", birds / "train.csv") == ("train", 1, 0, 12, 12)
    assert "no train split" in error(
        "evaluate", tmp_path / "run", birds / "test.csv", "--train-data", birds / "test.csv"
    )

    result = figures("report", tmp_path / "run", birds / "test.csv", "--workers", 0)
    assert result["verdict"]["shortcut"] == "unknown"
    assert result["next"][0].endswith("--train-data TRAINING_DATA")


def test_with_groups_the_page_opens_with_the_ties_and_the_next_command(birds, monkeypatch):
    monkeypatch.chdir(birds)
    said = invoke("report", "run", "test.csv", "--workers", 0).stdout
    assert said.startswith("A shortcut is likely.")
    text = " ".join(Page(birds / "run/report.html").text.partition("On test.csv")[2].split())
    opening, _, rest = text.partition("Each class and its usual group")
    assert "of “gull” images have group “blue”" in opening
    assert "occamnets train train.csv --model run --method refit --out run-refit" in opening
    assert "0% (0 of 6) of those scored are right too few to trust Taken for crow (6)." in rest
    assert rest.partition("Scores")[0].count("gull, taken for crow") == 12  # in both classes' rows


def test_without_groups_they_are_found_in_the_recorded_training_images(run, tmp_path):
    for i, label in enumerate(list(COLORS) * 8):
        color = label if i < 15 else "red" if label == "blue" else "blue"
        write_photo(tmp_path / f"new/{label}/{i}.png", COLORS[color], seed=700 + i)
    arguments = ["--out", tmp_path / "report.html", "--no-speed", "--workers", 0]
    result = figures("report", run, tmp_path / "new", *arguments)
    (finding,) = result["verdict"]["findings"]
    assert (finding["cue"], finding["level"]) == (None, "likely")
    assert finding["reliance"]["misled"] == {"count": 9, "images": 9}
    assert "--compare" in shlex.split(result["next"][1])
    groups = Page(tmp_path / "report.html").text.partition("The groups that were found")[2]
    assert "green, taken for blue" in groups.partition("Scores")[0]


def test_two_runs_stand_side_by_side_whatever_the_order_of_their_classes(birds, run, tmp_path):
    other = shutil.copytree(birds / "run", tmp_path / "swapped")
    opened = occamnets.load_run(other)
    opened.classes.reverse()
    write_description(opened, other)
    arguments = ["report", birds / "run", birds / "test.csv", "--workers", 0, "--compare"]
    result = figures(*arguments, other, "--out", tmp_path / "report.html")
    assert result["compared"]["factors"]["group"]["minority"] == 1
    assert result["compared"]["verdict"]["shortcut"] == "none"
    text = " ".join(Page(tmp_path / "report.html").text.split())
    assert "swapped is right on 12 image(s) that run gets wrong, and wrong on 12" in text
    assert "gull, green6 (too few)0.0%100.0%+100.0" in text
    assert "the same classes" in error(*arguments, run)


@pytest.mark.filterwarnings("ignore:.*slower than the plain one")
@pytest.mark.filterwarnings("ignore:.*groups are too small")
def test_calibrate_takes_the_tables_groups(run, tmp_path):
    rows = {("red", "red"): 60, ("blue", "blue"): 60, ("red", "blue"): 2}
    table, options = write_table(tmp_path / "val.csv", rows), ["--workers", 0, "--batch-size", 4]
    options += ["--max-group-drop", 0.2]
    point = figures("calibrate", run, table, "--dry-run", *options)
    assert [(g["label"], g["group"], g["too_small"]) for g in point["groups"]] == [
        ("blue", "blue", False),
        ("red", "blue", True),
        ("red", "red", False),
    ]
    assert sorted(each["images"] for each in point["classes"]) == [60, 62]


def test_the_speed_curve_runs_from_the_first_exit_to_the_last(model):
    batch = images(20)
    spread_over_exits(as_if_trained(model, batch), batch)
    collected = exit_answers(model, [(batch, model(batch).argmax(1))])
    sweep, own, _ = speed_curve(model, collected, batch[:2])
    assert (own.accuracy, own.exit_rates) == (1, pytest.approx(collected.exit_rates))
    assert (sweep[0].exit_rates[1], sweep[-1].exit_rates[3]) == (1, 1)
    alone = collected.right.double().mean(0)
    assert (sweep[0].accuracy, sweep[-1].accuracy) == (alone[1], alone[3])
    assert len({point.exit_rates for point in sweep}) > 10


def test_cards_show_the_surest_mistakes_and_the_map_of_the_exit_taken(model, tmp_path):
    colors = np.random.default_rng(0).integers(0, 255, (20, 3))
    paths = [write_photo(tmp_path / f"{i}.png", color, i) for i, color in enumerate(colors)]
    preprocessing = Preprocessing(64)
    batch = torch.stack([preprocessing(open_image(path)) for path in paths])
    exits = spread_over_exits(as_if_trained(model, batch), batch)
    confidence, answers = model(batch).detach().softmax(1).max(1)
    collected = exit_answers(model, [(batch, (answers + (torch.arange(20) < 15)) % 5)])
    run = occamnets.Run(model, list("abcde"), preprocessing, {}, {}, 0)
    cards = gallery.galleries(run, paths, collected)["Confident mistakes"]
    rows = confidence[:15].argsort(descending=True)[:12].tolist()
    assert [(card.path, card.exit) for card in cards] == [(paths[i], exits[i]) for i in rows]
    assert len({card.exit for card in cards}) > 1
    for row, card in zip(rows, cards, strict=True):
        heat = model.forward_exits(batch[row, None]).cam(card.exit, answers[row]).detach()
        expected = gallery._overlay(gallery._resized(preprocessing.picture(batch[row])), heat)
        assert (card.class_map - expected).abs().max() < 2 / 255


def test_generated_digits_from_the_command_line_to_a_plain_models_report(tmp_path):
    digits, run = tmp_path / "digits", tmp_path / "run"
    generate = ["generate", digits, "--size", 40, "--images", 60, "--test-images", 20]
    figures(*generate, "--without", "letter,texture", "--p-bias", 1)
    assert "new or empty folder" in error(*generate)
    drawn = biased_mnist(None, "val", size=40, count=20, without=["letter", "texture"])
    written = read_splits(digits)["val"][3]
    assert written.cues == {name: str(int(values[3])) for name, values in drawn.factors.items()}
    assert (
        np.abs(
            np.asarray(open_image(written.path)) - drawn.images[3].permute(1, 2, 0).int().numpy()
        ).max()
        < 12
    )
    assert np.array_equal(Image.open(digits / "full_1/trainval_masks/63.png"), drawn.masks[3])

    figures("train", digits, "--out", run, "--epochs", 1, *QUICK, "--plain")
    assert "report.html" in error("report", run, digits, "--out", run / "model.safetensors")
    scores = figures("report", run, digits, "--split", "val")
    assert (
        scores["factors"]["digit_color"]["majority_images"] == drawn.majority["digit_color"].sum()
    )
    page = Page(run / "report.html")
    assert "Accuracy and speed" not in page.text
    assert (
        (run / "report.html").read_text("utf-8").count("Its map for")
        == page.text.count("% confidence")
        > 0
    )
