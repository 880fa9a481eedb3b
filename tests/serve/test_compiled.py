from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import occamnets
from occamnets import EarlyExit
from occamnets.serve import engine
from tests.helpers import CLASSES, as_if_trained, images, spread_over_exits, tiny_resnet
from tests.serve import BATCH, CarriesEverything, assert_answers_as
from tests.serve.patterns import PatternNet, patterns

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


def counting(monkeypatch, backend):
    counter = CompileCounterWithBackend(backend)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    return counter


def test_inductor_compiles_each_stage_once_for_every_count(monkeypatch):
    counter = counting(monkeypatch, "inductor")
    model = occamnets.wrap(tiny_resnet(), ["maxpool", "layer1", "layer2"], example_input=BATCH)
    spread_over_exits(as_if_trained(model, BATCH), BATCH)
    router = EarlyExit(model, compile=True)
    many = BATCH.repeat(4, 1, 1, 1)
    for rows in (12, 2, 3, 5, 15, 17, 48):
        assert_answers_as(model, many[:rows], router(many[:rows]), rtol=1e-4, atol=1e-4)
        assert counter.frame_count == 2


def test_only_a_new_image_size_or_a_batch_of_one_compiles_again(model, monkeypatch):
    counter = counting(monkeypatch, "eager")
    router = EarlyExit(model, compile=True)
    exits = router(BATCH).exit
    assert counter.frame_count == 3
    lone_survivor = BATCH[[int((exits == j).nonzero()[0]) for j in (1, 3)]]
    with torch.inference_mode():
        made_in_inference_mode = BATCH.clone()
    channels_last = BATCH.contiguous(memory_format=torch.channels_last)
    batches = [lone_survivor, made_in_inference_mode, channels_last, BATCH[1::2], BATCH[:0]]
    for batch, streamed in zip(batches, router.stream(batches), strict=True):
        assert_answers_as(model, batch, router(batch))
        assert_answers_as(model, batch, streamed)
    assert counter.frame_count == 3

    monkeypatch.setattr(engine, "MAX_COMPILED_VERSIONS", 3)
    for batch, frames in ((BATCH[:1], 6), (images(3, 32), 9), (images(3, 40), 9)):
        assert_answers_as(model, batch, router(batch))
        assert counter.frame_count == frames


def test_with_buckets_a_batch_of_one_runs_what_was_compiled_for_it(model, monkeypatch):
    counter = counting(monkeypatch, "eager")
    router = EarlyExit(model, thresholds=1.0, compile=True, buckets=[8, 32])
    router(BATCH[:1])
    assert counter.frame_count == 3
    router(BATCH.repeat(3, 1, 1, 1))
    assert counter.frame_count == 4  # only the first stage is not padded


@pytest.mark.usefixtures("times")
def test_a_cascades_passes_compile_once(monkeypatch):
    counter, (batch, truth, _) = counting(monkeypatch, "eager"), patterns(400)
    options = {"runtimes": ["torch"], "precisions": ["float32"], "sizes": [16]}
    fast = occamnets.speed_up(PatternNet(), batch.split(12), compile=True, **options)
    before = counter.frame_count
    for rows in (12, 9, 40):
        assert fast(batch[:rows]).logits.argmax(dim=1).equal(truth[:rows])
    assert counter.frame_count - before == len(fast.steps) == 2


def test_a_carried_batch_size_does_not_recompile(monkeypatch):
    counter = counting(monkeypatch, "eager")
    exits = ["first", "second", "last"]
    model = occamnets.wrap(CarriesEverything(), exits, num_classes=CLASSES, example_input=BATCH)
    spread_over_exits(model, BATCH)
    router = EarlyExit(model, compile=True)
    for rows in (12, 9, 7):
        assert_answers_as(model, BATCH[:rows], router(BATCH[:rows]))
    assert counter.frame_count == 2


@pytest.mark.filterwarnings("ignore:At these thresholds")
def test_calibrate_and_benchmark_compile_the_plain_model_too(monkeypatch):
    counter = counting(monkeypatch, "eager")
    model = occamnets.wrap(tiny_resnet(), ["layer1", "layer2"], example_input=BATCH)
    assert "compiled" in occamnets.benchmark(model, BATCH, compile=True, repeats=1).device
    assert counter.frame_count == 2
    assert "compiled" in occamnets.calibrate(model, [BATCH], speedup=1e-3, compile=True).device
    assert counter.frame_count == 2 + 4  # the exit; then its stages, its head and the plain head
