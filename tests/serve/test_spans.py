"""Cascades whose steps go on from an OccamNet's features."""

import json
from dataclasses import replace

import pytest
import timm
import torch
from torch.testing import assert_close

import occamnets
from occamnets._common.answers import first_met
from occamnets.backends import BACKENDS
from occamnets.backends.onnx_graph import Session
from occamnets.backends.pytorch import Options
from occamnets.backends.step import Step, linked
from occamnets.risk.thresholds import SHARES
from occamnets.serve.engine import needs_model
from occamnets.serve.folder import CascadeParts
from occamnets.tune.candidates import Candidates
from occamnets.tune.measure import step_costs
from tests.helpers import CLASSES, as_if_trained, images, tiny_occamnet
from tests.serve import CarriesEverything

BATCH = images(40, 32)
KINDS = [("int8", "onnxruntime"), ("float32", "torch"), ("int8", "openvino")]


@pytest.fixture(scope="module")
def candidates():
    torch.manual_seed(0)
    return Candidates(as_if_trained(tiny_occamnet(), BATCH).eval(), BATCH, 32)


@pytest.fixture(scope="module", params=KINDS, ids=lambda kind: kind[1])
def made(request, candidates, fast):
    """Two spans at 16 px and two at 32, and what each gives when it starts from the image."""
    steps = [Step(size, *request.param, exit=j) for size, j in [(16, 1), (16, 3), (32, 2), (32, 3)]]
    logits, gates = candidates.engine(steps, Options()).run_every_step(BATCH)
    left, thresholds = torch.ones(len(BATCH), dtype=torch.bool), []
    for gate in gates.T[:-1]:  # a third of those that are left
        values = gate[left].unique()
        thresholds.append(float(values[2 * len(values) // 3 - 1 :][:2].mean()))
        left &= gate < thresholds[-1]
    spans = [
        replace(step, threshold=threshold, seconds=1.0)
        for step, threshold in zip(linked(steps), [*thresholds, 0.0], strict=True)
    ]
    report = replace(fast.report, steps=tuple(spans), num_classes=CLASSES)
    model = candidates.modules.model if needs_model(spans) else None
    parts = CascadeParts(report, candidates.build(linked(steps)), model, None, {})
    exits = first_met(gates, torch.tensor([*thresholds, 0]))
    return occamnets.Cascade(parts, Options()), logits[torch.arange(len(BATCH)), exits], exits


def test_spans_answer_as_steps_from_the_image_do(made):
    cascade, logits, exits = made
    assert [step.after for step in cascade.steps] == [None, 1, None, 2]
    assert exits.unique().tolist() == [0, 1, 2, 3]
    assert_close(cascade(BATCH)[:2], (logits, exits), atol=1e-4, rtol=1e-4)
    for max_wait in (0, 3):
        streamed = zip(*cascade.stream(BATCH.split(7), max_wait=max_wait), strict=True)
        assert_close([*map(torch.cat, streamed)][:2], [logits, exits], atol=1e-4, rtol=1e-4)


def test_an_image_that_is_not_finite_gets_no_answer_from_later_spans(made):
    spoilt = BATCH[:4].clone()
    spoilt[1, 0, 9, 9] = torch.nan
    assert made[0](spoilt).logits.isnan().any(dim=1).tolist() == [False, True, False, False]


@pytest.mark.filterwarnings("ignore:.*not a stock")
def test_they_are_saved_audited_and_benchmarked(made, tmp_path):
    cascade, logits, exits = made
    cascade.save(tmp_path)
    loaded = occamnets.Cascade.load(tmp_path, model=tiny_occamnet(), audit=1)
    assert_close(loaded(BATCH)[:2], (logits, exits), atol=1e-4, rtol=1e-4)
    last = cascade.run_every_step(BATCH)[0][:, -1]
    agrees = (logits.argmax(dim=1) == last.argmax(dim=1))[exits < 3]
    assert loaded.audit.agreement == pytest.approx(float(agrees.double().mean()))
    result = occamnets.benchmark(cascade, BATCH, warmup=0, repeats=1)
    assert result.seconds["optimized"] == sum(result.step_seconds[2:])

    index = json.loads((tmp_path / "cascade.json").read_text())
    index["report"]["steps"][2]["after"] = 3
    (tmp_path / "cascade.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="features that the step before does not give"):
        occamnets.Cascade.load(tmp_path, model=tiny_occamnet())


def test_they_are_exported_as_one_file_and_as_several(made, tmp_path):
    cascade, logits, exits = made
    if cascade.steps[0].runtime == "openvino":
        with pytest.warns(UserWarning, match="calibrated in OpenVINO"):
            occamnets.export_onnx(cascade, tmp_path / "one.onnx")
        session = BACKENDS["openvino"](None)._session((tmp_path / "one.onnx").read_bytes())
        assert_close(session.run(BATCH)[:2], (logits, exits), atol=1e-4, rtol=1e-4)
        return
    occamnets.export_onnx(cascade, tmp_path / "one.onnx")
    found = Session((tmp_path / "one.onnx").read_bytes()).run(BATCH)
    assert_close(found[:2], (logits, exits), atol=1e-4, rtol=1e-4)

    occamnets.export_onnx(cascade, tmp_path / "steps", separate_steps=True)
    tensors, every = {"images": BATCH}, cascade.run_every_step(BATCH)[0]
    for step in json.loads((tmp_path / "steps/manifest.json").read_text())["steps"]:
        session = Session((tmp_path / "steps" / step["file"]).read_bytes())
        outputs = session.run(*(tensors[each["name"]] for each in step["inputs"]))
        tensors |= zip((each["name"] for each in step["outputs"]), outputs, strict=True)
        assert_close(tensors["logits"], every[:, step["exit"]], atol=1e-4, rtol=1e-4)


def test_int8_spans_hand_on_integers_and_hold_each_weight_once(candidates):
    steps = [Step(32, "int8", "onnxruntime", exit=j) for j in (1, 2, 3)]
    spans, (whole,) = candidates.build(linked(steps)), candidates.build(steps[-1:])
    assert Session(spans[0]).run(BATCH)[2].dtype == torch.uint8
    assert (
        len(spans[-1]) < len(whole) < sum(map(len, spans)) < sum(map(len, candidates.build(steps)))
    )


@pytest.mark.parametrize("name", ["transformer", "carries everything"])
def test_other_backbones_are_cut_too(name):
    if name == "transformer":
        vit = timm.create_model("test_vit", img_size=32, patch_size=8, depth=3, num_classes=3)
        model = occamnets.wrap(vit, ["blocks.0", "blocks.1", "blocks.2"])
    else:
        options = {"num_classes": 3, "example_input": BATCH}
        model = occamnets.wrap(CarriesEverything(), ["first", "second", "last"], **options)
    candidates = Candidates(model.eval(), BATCH[:8], 8)
    steps = [Step(32, "int8", "onnxruntime", exit=j) for j in (1, 2)]
    found, expected = (
        candidates.engine(each, Options()).run_every_step(BATCH[:5])[0]
        for each in (linked(steps), steps)
    )
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_span_costs_its_stages_only_if_it_or_a_later_one_of_its_variant_is_open():
    small, original = Step(16, "int8", "onnxruntime", exit=1), Step(32, "float32", "onnxruntime")
    steps = [small, replace(small, exit=2), original]
    seconds = dict(zip([*steps, linked(steps)[1]], [2.5, 5, 20, 3], strict=True))
    costs = step_costs(steps, {step: each * SHARES for step, each in seconds.items()})
    reaching = torch.tensor([[1, 0.5, 0], [1, 1, 0], [1, 0.5, 0.5], [1, 1, 1]])
    is_open = torch.tensor([[1, 1, 1], [0, 1, 1], [1, 0, 1], [0, 0, 1]]).bool()
    assert costs.seconds(reaching, is_open).tolist() == pytest.approx([4, 5, 12.5, 20])
