"""A file with its preprocessing inside."""

import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import occamnets
from occamnets.backends.onnx_graph import Scope, rows_of
from occamnets.data.preprocessing import Preprocessing
from occamnets.serve.export_photos import prepared
from tests.cli import error, figures
from tests.helpers import ROOT
from tests.serve.patterns import patterns
from tests.test_docs import examples

CLASSES = ["rouge", "=vert", "bleu ciel é"]
PLAIN = Preprocessing(32, [0.5] * 3, [0.25] * 3, crop_share=1.0)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("crop_share", [1.0, 0.875])
@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_the_pixels_are_those_of_the_preprocessing(fit, crop_share, interpolation):
    preprocessing = Preprocessing(24, crop_share=crop_share, interpolation=interpolation, fit=fit)
    scope, versions = Scope("test"), [onnx.helper.make_opsetid("", 18)]
    graph = scope.model(
        [rows_of("images", "height", "width", 3, kind=onnx.TensorProto.UINT8)],
        [prepared(scope, preprocessing)],
        [rows_of("prepared", 3, 24, 24)],
        onnx.ModelProto(ir_version=10, opset_import=versions),
    )
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    for sides in [(24, 24), (97, 61), (200, 30), (375, 500), (7, 12), (1, 1), (2, 150)]:
        photos = np.random.default_rng(0).integers(256, size=(2, *sides, 3), dtype=np.uint8)
        (found,) = session.run(None, {"images": photos})
        expected = np.stack([preprocessing(Image.fromarray(photo)).numpy() for photo in photos])
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


def test_the_documented_program_gives_predicts_answers(fast, tmp_path):
    fast.save(folder := tmp_path / "fast")
    described = occamnets.load(folder)
    described.metadata = {"classes": CLASSES, "preprocessing": asdict(PLAIN)}
    described.save(folder)
    paths = [tmp_path / f"{i}.png" for i in range(12)]
    for i, (path, image) in enumerate(zip(paths, patterns(12, seed=1)[0], strict=True)):
        photo = Image.fromarray((255 * PLAIN.picture(image)).byte().permute(1, 2, 0).numpy())
        (photo.resize((70, 45)) if i % 2 else photo).save(path)
    figures("predict", folder, *paths, "--out", tmp_path / "p.jsonl", "--workers", 0)
    rows = list(map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines()))
    assert ({row["label"] for row in rows}, {row["exit"] for row in rows}) == ({*CLASSES}, {0, 1})

    file = figures("export", folder, "--with-preprocessing")["out"]
    (program,) = (each for each in examples(ROOT / "docs/serving.md", "py") if "PIL" in each)
    program += "assert 'torch' not in sys.modules"
    command = [sys.executable, "-X", "utf8", "-c", program, file, *paths]
    lines = subprocess.check_output(command, encoding="utf-8").splitlines()
    assert [(text, float(score)) for text, score in (line.rsplit(" ", 1) for line in lines)] == [
        (f"{row['path']} {row['label']}", pytest.approx(row["confidence"], abs=1e-3))
        for row in rows
    ]
    stored = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
    assert json.loads(stored["classes"]) == CLASSES
    options = ["--with-preprocessing", "--separate-steps", "--out", tmp_path / "steps"]
    assert "Only a single file" in error("export", folder, *options)


@pytest.mark.parametrize(
    ("preprocessing", "classes", "message"),
    [
        (PLAIN, CLASSES[:2], "a name for each of the 3 classes"),
        (Preprocessing(48), CLASSES, "made for images of shape"),
        (Preprocessing(32, interpolation="nearest"), CLASSES, "not nearest"),
    ],
)
def test_what_cannot_go_inside_is_named(fast, tmp_path, preprocessing, classes, message):
    with pytest.raises(ValueError, match=message):
        occamnets.export_onnx(
            fast, tmp_path / "m.onnx", preprocessing=preprocessing, metadata={"classes": classes}
        )
