"""The commands give a model with one logit two class names."""

import csv
from argparse import Namespace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

import occamnets
from occamnets.data.preprocessing import Preprocessing
from tests.cli import figures
from tests.helpers import as_if_trained, write_class_folders


@pytest.mark.usefixtures("times")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_from_a_checkpoint_to_labels_and_probabilities(tmp_path):
    photos = write_class_folders(tmp_path / "photos", classes=["blue", "red"])
    files = sorted(photos.rglob("*.png"))
    prepare = Preprocessing(32, [0.5] * 3, [0.25] * 3, crop_share=1.0, interpolation="bilinear")
    batch = torch.stack([prepare(Image.open(file)) for file in files])
    model = as_if_trained(timm.create_model("test_resnet", num_classes=1), batch)
    occamnets.debias.refit(model, [(batch, torch.arange(8) > 3)], strength=0)
    yes = model(batch).sigmoid().detach().numpy()
    recorded = Namespace(model="test_resnet", task="multilabel", num_classes=1, img_size=32)
    vars(recorded).update(crop_pct=1.0, mean=[0.5], std=[0.25], interpolation="bilinear")
    torch.save({"state_dict": model.state_dict(), "args": recorded}, weights := tmp_path / "a.pt")

    only_float = ["--sizes", 32, "--precisions", "float32", "--only-these-classes"]
    fast, table, file = tmp_path / "fast", tmp_path / "predictions.csv", tmp_path / "fast.onnx"
    figures("speed-up", "test_resnet", photos, "--weights", weights, "--out", fast, *only_float)
    assert figures("evaluate", fast, photos, "--workers", 0)["accuracy"] == 1
    figures("predict", fast, photos, "--out", table, "--workers", 0)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["label"] for row in rows] == 4 * ["blue"] + 4 * ["red"]
    confidence = [float(row["confidence"]) for row in rows]
    np.testing.assert_allclose(confidence, np.maximum(yes, 1 - yes)[:, 0], atol=1e-3)

    figures("export", fast, "--out", file, "--with-preprocessing")
    feed = {"images": np.stack([Image.open(each) for each in files])}
    names, scores = onnxruntime.InferenceSession(file).run(None, feed)
    assert names.tolist() == [row["label"] for row in rows]
    np.testing.assert_allclose(scores, np.hstack([1 - yes, yes]), atol=1e-3)
