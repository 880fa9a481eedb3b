import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.testing import assert_close

import occamnets
from occamnets.backends import BACKENDS
from occamnets.backends.onnx_runtime import OnnxRuntime
from tests.clocks import PricedSteps, using
from tests.serve.patterns import PatternNet, batched, patterns

IMAGES, LABELS, HARD = patterns(400)


def speed_up(**options):
    with using(PricedSteps()):
        return occamnets.speed_up(PatternNet(), batched(IMAGES, LABELS), sizes=[16], **options)


@pytest.fixture(scope="module")
def in_openvino():
    return speed_up(runtimes=["openvino"])


def test_openvino_runs_the_steps_only_if_it_is_asked_for(in_openvino, fast):
    assert [(s.size, s.precision, s.runtime) for s in in_openvino.steps] == [
        (16, "int8", "openvino"),
        (32, "int8", "openvino"),
    ]
    assert {step.runtime for step in fast.steps} == {"onnxruntime"}
    assert (in_openvino(IMAGES).logits.argmax(dim=1) == LABELS).double().mean() >= 0.99
    assert_close(in_openvino.original()(IMAGES).logits, PatternNet().eval()(IMAGES))


def test_threads_share_a_cascade_in_openvino(in_openvino):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(in_openvino, IMAGES.split(25)))
    assert_close(found, [in_openvino(batch) for batch in IMAGES.split(25)])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_new_process_serves_in_openvino_after_a_fork_and_loads_no_telemetry(
    in_openvino, tmp_path
):
    in_openvino.save(tmp_path / "fast")
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    script = """
import os, signal, occamnets, torch
fast, images = occamnets.Cascade.load("fast"), torch.rand(9, 3, 32, 32)
expected = fast(images).logits
if not (child := os.fork()):
    signal.alarm(20)
    os._exit(0 if fast(images).logits.allclose(expected) else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_without_its_extra_openvino_is_refused_with_the_remedy(in_openvino, tmp_path, monkeypatch):
    in_openvino.save(tmp_path)
    monkeypatch.setitem(sys.modules, "openvino", None)
    for call in (lambda: speed_up(runtimes=["openvino"]), lambda: occamnets.Cascade.load(tmp_path)):
        with pytest.raises(ImportError, match=r"occamnets\[openvino\]"):
            call()


def test_another_backend_takes_one_entry_in_the_table(tmp_path, monkeypatch):
    class Backwards(OnnxRuntime):
        """Its built steps, and so its files, are of a kind that no other code can read."""

        title, precisions = "Backwards", ("float32",)

        def build(self, step, images):
            return super().build(step, images)[::-1]

        def runners(self, step, built, first):
            return super().runners(step, built[::-1], first)

        @staticmethod
        def onnx_graph(built):
            return built[::-1]

    monkeypatch.setitem(BACKENDS, "backwards", Backwards)
    fast = speed_up(runtimes=["backwards"])
    assert [step.runtime for step in fast.steps] == ["backwards"] * 2
    fast.save(tmp_path)
    assert_close(occamnets.Cascade.load(tmp_path)(IMAGES), fast(IMAGES))
    occamnets.export_onnx(fast, tmp_path / "fast.onnx")
