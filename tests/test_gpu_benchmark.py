"""What of `make gpu` needs no GPU: going on where it stopped, its verdict, and its kit."""

import json
import time

import gpu
import gpu_kit
import torch
from common import UNFINISHED
from torch.testing import assert_close

from tests.helpers import as_if_trained, images, tiny_resnet

NAMES = ["a", "b", "c"]


def test_it_goes_on_where_it_stopped_and_tries_failures_last(tmp_path, monkeypatch):
    clock, ran, out = [0.0], [], tmp_path / "out"
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def run(name, seconds):
        ran.append(name)
        clock[0] += 100
        return {"error": "stopped"} if ran == ["a"] else {"seconds": seconds}

    results = gpu.work_through(NAMES, run, out, deadline=250)
    assert results == {"a": {"error": "stopped"}, "b": {"seconds": 150}}
    assert gpu.report(NAMES, results, judge=True) == UNFINISHED
    assert json.loads((out / "gpu.json").read_bytes())["results"] == results
    for _ in range(2):
        results = gpu.work_through(NAMES, run, out, deadline=clock[0] + 1000)
    assert ran == ["a", "b", "c", "a"]
    assert gpu.report(NAMES, results, judge=True) == 0


def test_a_missed_target_or_a_failed_case_fails_it(capsys):
    missed = {"a": {"targets": {"speed": {"value": 1.1, "target": "at least 2", "met": False}}}}
    assert gpu.report(["a"], missed, judge=True) == 1
    assert "| speed | 1.10 | at least 2 | missed |" in capsys.readouterr().out
    assert gpu.report(["a"], missed, judge=False) == 0
    assert gpu.report(["a"], {"a": {"error": "failed with status 1"}}, judge=False) == 1


def test_the_kits_weights_are_a_quarter_of_the_size_and_give_nearly_the_same_logits():
    model = as_if_trained(tiny_resnet(), images(8))
    expected, packed = model(images(8)), gpu_kit.in_8_bits(model.state_dict())
    assert packed["layer4.0.conv1.weight"].dtype == torch.int8
    model.load_state_dict(gpu_kit.in_float(packed))
    assert_close(model(images(8)), expected, atol=0.05, rtol=0)
