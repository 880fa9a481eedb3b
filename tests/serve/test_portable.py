"""OpenVINO, with its default settings, runs our int8 files as ONNX Runtime does."""

import sys
from pathlib import Path

import onnx
import pytest
import torch

import occamnets
from occamnets.backends.int8 import portable
from occamnets.backends.modules import StepModules
from occamnets.backends.onnx_graph import Session
from occamnets.backends.onnx_runtime import OnnxRuntime
from occamnets.backends.pytorch import Setup
from occamnets.backends.step import ONNX_RUNTIME, Step
from occamnets.serve.export_routing import routed_graph
from tests.helpers import CLASSES, as_if_trained, tiny_resnet

SHAPE = (3, 32, 32)
GREY_LEVELS = torch.randint(256, (64, *SHAPE), generator=torch.Generator().manual_seed(0))
BATCH = (GREY_LEVELS / 255 - 0.5) / 0.5
SAVED = Path(__file__).parent / "saved/cascade-v1"


@pytest.fixture(scope="module")
def steps():
    """Of a ResNet in int8, at a small size and at its own."""
    torch.manual_seed(0)
    model = as_if_trained(tiny_resnet(), BATCH)
    backend = OnnxRuntime(Setup(StepModules(model, SHAPE), SHAPE, CLASSES))
    return [backend.build(Step(size, "int8", ONNX_RUNTIME), BATCH) for size in (16, 32)]


@pytest.fixture
def in_openvino(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # or importing it would report
    core = pytest.importorskip("openvino").Core()

    def run(graph, images):
        return torch.from_numpy(
            core.compile_model(core.read_model(graph), "CPU")(images.numpy())[0]
        )

    return run


def before(graph, name):
    """The operators on the way to that tensor, through first inputs, latest first."""
    node = next((node for node in graph.node if name in node.output), None)
    return [node.op_type, *before(graph, node.input[0])] if node else []


def test_the_batch_size_is_read_first_and_summands_are_rounded_twice(steps):
    graph = onnx.load_from_string(steps[1]).graph
    conv, add = (next(n for n in graph.node if n.op_type == op) for op in ("Conv", "Add"))
    rounding = ["DequantizeLinear", "QuantizeLinear"]
    assert before(graph, conv.input[0]) == [*rounding, "Expand", "Identity"]
    assert before(graph, add.input[0])[:5] == [*rounding, *rounding, "Conv"]
    assert portable(onnx.load_from_string(steps[1])).graph == graph


def test_no_grey_level_lies_halfway_between_two_steps(steps):
    graph = onnx.load_from_string(steps[1]).graph
    name = next(node for node in graph.node if node.op_type == "QuantizeLinear").input[1]
    (step,) = (onnx.numpy_helper.to_array(each) for each in graph.initializer if each.name == name)
    assert ((BATCH / float(step)) % 1 - 0.5).abs().min() > 1e-4


def test_steps_that_were_saved_before_are_rewritten_on_export(tmp_path):
    cascade = occamnets.load(SAVED)
    occamnets.export_onnx(cascade, tmp_path / "steps", separate_steps=True)
    graph, saved = onnx.load(tmp_path / "steps/step-1.onnx"), next(SAVED.glob("step-1-*"))
    conv = next(node for node in graph.graph.node if node.op_type == "Conv")
    assert {"QuantizeLinear", "Expand"} <= set(before(graph.graph, conv.input[0]))
    batch = torch.randn(8, *cascade.image_shape)
    ours, theirs = (
        Session(g).run(batch)[0] for g in (graph.SerializeToString(), saved.read_bytes())
    )
    assert torch.allclose(ours * cascade.steps[1].temperature, theirs)


def test_openvino_gives_onnx_runtimes_logits_from_a_later_step(steps, in_openvino):
    graphs = dict(enumerate(map(onnx.load_from_string, steps)))
    listed = {0: Step(16, "int8", ONNX_RUNTIME, threshold=1.0), 1: Step(32, "int8", ONNX_RUNTIME)}
    routed = routed_graph(listed, graphs, SHAPE, CLASSES).SerializeToString()
    found, expected = in_openvino(routed, BATCH), Session(routed).run(BATCH)[0]
    assert (found - expected).norm() < 0.04 * (expected - expected.mean(dim=0)).norm()
