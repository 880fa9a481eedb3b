import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from packaging.version import Version
from torch import nn

import occamnets
from occamnets.model.metadata import remember
from tests.helpers import (
    CLASSES,
    ROOT,
    as_if_trained,
    images,
    spread_over_exits,
    tiny_occamnet,
    tiny_resnet,
)
from tests.serve import BATCH, CarriesEverything, assert_answers_as
from tests.serve.patterns import patterns


def run(session, batch):
    outputs = session.run(None, {"images": batch.numpy()})
    return occamnets.Prediction(*map(torch.from_numpy, outputs))


def test_one_graph_matches_at_any_size_and_mix_and_skips_work(tmp_path):
    model = as_if_trained(tiny_occamnet(), BATCH)
    exits, file = spread_over_exits(model, BATCH), tmp_path / "model.onnx"
    remember(model, {"classes": (names := ["é", *"bcde"])})
    occamnets.export_onnx(model.train(), file)
    assert model.training
    model.eval()
    assert str(ROOT).encode() not in file.read_bytes()

    session = onnxruntime.InferenceSession(file)
    spoiled = BATCH.clone()
    spoiled[exits == 1] = BATCH[exits == 3]
    mixes = [BATCH[exits == j] for j in (1, 2, 3)] + [BATCH[exits != 2], spoiled]
    # An older one's TopK divides by the number of rows.
    mixes += [BATCH[:0]] * (Version(onnxruntime.__version__) >= Version("1.32"))
    for batch in (*mixes, *BATCH.split(1), BATCH.repeat(3, 1, 1, 1)):
        assert_answers_as(model, batch, run(session, batch))
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == names

    def convolution_rows(batch):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = onnxruntime.InferenceSession(file, options)
        run(session, batch)
        profile = json.loads(Path(session.end_profiling()).read_text())
        events = [e["args"] for e in profile if e["name"].endswith("kernel_time")]
        shapes = [e["output_type_shape"][0] for e in events if "Conv" in e.get("op_name", "")]
        return Counter(shape["float"][0] for shape in shapes)

    # The stem and two stages, then a stage each; every exit has two convolutions of its own.
    assert convolution_rows(BATCH) == {12: 8, 8: 5, 4: 5}
    assert convolution_rows(BATCH[exits == 1]) == {4: 8}

    script = (
        "import sys, numpy, onnxruntime; session = onnxruntime.InferenceSession('model.onnx'); "
        "outputs = session.run(None, {'images': numpy.ones((5, 3, 48, 48), 'float32')}); "
        "print(outputs[0].shape, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == f"(5, {CLASSES}) False\n"


def test_a_kept_head_a_closed_exit_and_all_that_can_cross_a_cut(tmp_path):
    tail = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, CLASSES)]
    exits = [f"0.{name}" for name in ("first", "second", "third", "last")]
    backbone = nn.Sequential(CarriesEverything(), *tail)
    model = occamnets.wrap(backbone, exits, keep_head=True, example_input=images(1, 16))
    spread_over_exits(model, BATCH)
    model.thresholds[2] = 2
    occamnets.export_onnx(model, tmp_path / "model.onnx", example_input=BATCH)
    prediction = run(onnxruntime.InferenceSession(tmp_path / "model.onnx"), BATCH)
    assert prediction.exit.bincount().tolist() == [0, 4, 0, 8]
    assert_answers_as(model, BATCH, prediction)


def route_as_the_docs_do(folder, batch):
    """The logits and the exits, and the manifest."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    sessions = [onnxruntime.InferenceSession(folder / step["file"]) for step in manifest["steps"]]
    for step, session in zip(manifest["steps"], sessions, strict=True):
        assert "If" not in {node.op_type for node in onnx.load(folder / step["file"]).graph.node}
        listed = [(each["name"], ["batch", *each["shape"][1:]]) for each in step["outputs"]]
        assert listed == [(each.name, each.shape) for each in session.get_outputs()]
    logits = np.zeros((len(batch), manifest["steps"][0]["outputs"][0]["shape"][1]), "float32")
    names = {"np": np, "manifest": manifest, "sessions": sessions, "images": batch.numpy()}
    names |= {"logits": logits, "exits": np.zeros(len(batch), "int64")}
    page = (ROOT / "docs/serving.md").read_text("utf-8")
    exec(re.findall(r"```py\n(tensors, rows.*?)```", page, re.DOTALL)[0], names)
    return (torch.from_numpy(logits), torch.from_numpy(names["exits"])), manifest


def test_separate_steps_route_as_the_model_does_and_replace_earlier_ones(fast, tmp_path):
    exits = ["first", "second", "third", "last"]
    model = occamnets.wrap(CarriesEverything(), exits, num_classes=CLASSES, example_input=BATCH)
    spread_over_exits(model, BATCH)
    occamnets.export_onnx(model, tmp_path, metadata={"classes": ["é"]}, separate_steps=True)
    answers, manifest = route_as_the_docs_do(tmp_path, BATCH)
    torch.testing.assert_close(answers, occamnets.EarlyExit(model)(BATCH)[:2])
    assert answers[1].bincount().tolist() == [0, 4, 4, 4]
    assert manifest["metadata"]["classes"] == ["é"]

    occamnets.export_onnx(fast, tmp_path, separate_steps=True)
    batch = patterns(40, seed=1)[0]
    answers, manifest = route_as_the_docs_do(tmp_path, batch)
    torch.testing.assert_close(answers, fast(batch)[:2])
    assert len(answers[1].unique()) == len(fast.steps) > 1
    files = {"manifest.json", *(step["file"] for step in manifest["steps"])}
    assert {path.name for path in tmp_path.iterdir()} == files


def test_separate_steps_need_a_folder_with_no_other_manifest(fast, tmp_path):
    with pytest.raises(ValueError, match="go into a folder"):
        occamnets.export_onnx(fast, tmp_path / "model.onnx", separate_steps=True)
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(FileExistsError, match="another manifest"):
        occamnets.export_onnx(fast, tmp_path, separate_steps=True)


class BranchesOnData(nn.Module):
    def forward(self, x):
        return x.relu() if x.isfinite().all() else x


def test_what_cannot_be_exported_is_named_and_the_old_file_stays(tmp_path):
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), BranchesOnData(), nn.Conv2d(4, 4, 3))
    model = occamnets.wrap(backbone, ["0", "2"], num_classes=CLASSES, example_input=BATCH)
    (file := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(ValueError, match="stages up to '2' cannot be exported"):
        occamnets.export_onnx(model, file)
    assert file.read_text() == "earlier"


def test_without_the_extra(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"occamnets\[onnx\]"):
        occamnets.export_onnx(model, tmp_path / "model.onnx")


@pytest.mark.filterwarnings("ignore:At these thresholds", "ignore:.*not a stock")
def test_the_image_size_follows_the_data(tmp_path):
    model = occamnets.wrap(tiny_resnet(), ["layer1", "layer2"], keep_head=True)
    occamnets.distill(model, [images(4, 40)], epochs=2)
    assert model.served_shape == (3, 40, 40)
    occamnets.calibrate(model, [images(24, 32, 48)], max_accuracy_drop=0.5)
    occamnets.save(model, tmp_path)
    occamnets.export_onnx(occamnets.load(tmp_path, tiny_resnet()), tmp_path / "model.onnx")
    (declared,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()
    assert declared.shape == ["batch", 3, 32, 48]
