import base64
import io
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
from occamnets.evaluation.outcomes import outcomes_of
from occamnets.evaluation.report import gallery
from occamnets.evaluation.speed_curve import speed_curve
from occamnets.runs.run import write_description
from tests.cli import QUICK, error, figures
from tests.helpers import as_if_trained, images, spread_over_exits, write_photo

MARKUP = '<script>alert("é")</script> & $\\frac$ 猫'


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
        f'path,label,group,"factor:{cell[1:]}\n'
        f"<b onload=x>.png,{cell},{cell},a\nplain.png,red,b,a\n",
        "utf-8",
    )
    weights = (copy / "model.safetensors").read_bytes()
    assert figures("report", copy, tmp_path / "list.csv", "--batch-size", 2)["accuracy"] == 0.5
    assert (copy / "model.safetensors").read_bytes() == weights

    page = Page(copy / "report.html")
    assert "script" not in page.tags
    assert all(link.startswith("data:image/") for link in page.links)
    assert f"{MARKUP} taken for red" in page.text
    assert "<b onload=x>.png" in page.text
    assert str(tmp_path) not in page.text
    charts = ["".join(ElementTree.fromstring(svg).itertext()) for svg in page.embedded("svg")]
    for chart, title in zip(charts, (MARKUP, "left here", "gate 1", "Speed-up"), strict=True):
        assert title in chart
    assert [Image.open(io.BytesIO(each)).size for each in page.embedded("jpeg")] == [(128, 128)] * 4


def test_the_speed_curve_runs_from_the_first_exit_to_the_last(model):
    batch = images(20)
    spread_over_exits(as_if_trained(model, batch), batch)
    outcomes = outcomes_of(model, [(batch, model(batch).argmax(1))])
    sweep, own, _ = speed_curve(model, outcomes, batch[:2])
    assert (own.accuracy, own.exit_rates) == (1, pytest.approx(outcomes.exit_rates))
    assert (sweep[0].exit_rates[1], sweep[-1].exit_rates[3]) == (1, 1)
    alone = outcomes.right.double().mean(0)
    assert (sweep[0].accuracy, sweep[-1].accuracy) == (alone[1], alone[3])
    assert len({point.exit_rates for point in sweep}) > 10


def test_cards_show_the_surest_mistakes_and_the_map_of_the_exit_taken(model, tmp_path):
    colors = np.random.default_rng(0).integers(0, 255, (20, 3))
    paths = [write_photo(tmp_path / f"{i}.png", color, i) for i, color in enumerate(colors)]
    preprocessing = Preprocessing(64)
    batch = torch.stack([preprocessing(open_image(path)) for path in paths])
    exits = spread_over_exits(as_if_trained(model, batch), batch)
    confidence, answers = model(batch).detach().softmax(1).max(1)
    outcomes = outcomes_of(model, [(batch, (answers + (torch.arange(20) < 15)) % 5)])
    cards = gallery.galleries(model, preprocessing, "abcde", paths, outcomes)["Confident mistakes"]
    rows = confidence[:15].argsort(descending=True)[:12].tolist()
    assert [(card.path, card.exit) for card in cards] == [(paths[i], exits[i]) for i in rows]
    assert len({card.exit for card in cards}) > 1
    for row, card in zip(rows, cards, strict=True):
        heat = model.forward_exits(batch[row, None]).cam(card.exit, answers[row]).detach()
        expected = gallery._overlay(gallery._resized(preprocessing.picture(batch[row])), heat)
        assert (
            np.abs(np.asarray(card.class_map) - 255 * expected.permute(1, 2, 0).numpy()).max() < 2
        )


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
    assert len(page.embedded("jpeg")) == 2 * page.text.count("% sure") > 0
