import gc
from functools import partial
from itertools import repeat

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

import occamnets
from occamnets import EarlyExit
from occamnets.serve import stream
from tests.helpers import CLASSES, images, labels, spread_over_exits
from tests.serve import BATCH, CarriesEverything, assert_answers_as, watched


@pytest.fixture(params=["direct", "uploaded"])
def copies(request, monkeypatch):
    """With a stand-in for a GPU's copy, which reads its source as late as a real one may."""
    if request.param == "uploaded":
        monkeypatch.setattr(stream, "_uploader", lambda device: lambda images: images.clone)


@pytest.mark.usefixtures("copies")
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.integers(0, 11), max_size=6), max_size=8), st.integers(0, 4))
def test_results_are_right_in_order_and_never_late(model, batches, max_wait):
    read = []

    def source():
        for rows in batches:
            read.append(rows)
            yield BATCH[rows]

    results = []
    for result in EarlyExit(model).stream(source(), max_wait=max_wait):
        assert len(read) <= len(results) + 1 + max_wait
        results.append(result)
    for rows, result in zip(batches, results, strict=True):
        assert_answers_as(model, BATCH[rows], result)


def test_deep_stages_run_full_unless_rows_may_not_wait(model):
    router, rows = watched(model, EarlyExit)
    list(router.stream([BATCH] * 6))
    assert [rows[name] for name in ("layer2", "layer3", "layer4")] == [[12] * n for n in (6, 4, 2)]
    rows.clear()
    list(router.stream([BATCH] * 6, max_wait=0))
    assert rows["layer4"] == [4] * 6


def test_a_result_comes_as_soon_as_it_is_ready(model):
    batches = iter([BATCH] * 3)
    next(EarlyExit(model, thresholds=0.0).stream(batches))
    assert len(list(batches)) == 2


def test_the_next_copy_starts_before_this_batch_is_computed(model, monkeypatch):
    router, rows = watched(model, EarlyExit)
    computed_at_start = []

    def upload(images):
        computed_at_start.append(len(rows["layer1"]))
        return images.clone

    monkeypatch.setattr(stream, "_uploader", lambda device: upload)
    list(router.stream([BATCH] * 4))
    assert computed_at_start == [0, 0, 1, 2]


def test_a_gate_is_read_only_once_the_next_step_is_queued(model, monkeypatch):
    router, rows = watched(model, EarlyExit)
    queued_meanwhile = []

    def launches():
        return sum(len(rows[name]) for name in ("layer2", "layer3", "layer4"))

    def fetch(probability):
        at_start = launches()

        def wait():
            queued_meanwhile.append(launches() - at_start)
            return probability

        return wait

    monkeypatch.setattr(stream, "_uploader", lambda device: lambda images: images.clone)
    monkeypatch.setattr(stream, "fetch", fetch)
    results = router.stream(repeat(BATCH))
    for _ in range(9):
        assert_answers_as(model, BATCH, next(results))
    assert len(queued_meanwhile) > 15
    assert set(queued_meanwhile) == {1}


@pytest.mark.usefixtures("copies")
@pytest.mark.parametrize("thresholds", [0.5, 1.0])
def test_the_source_may_reuse_its_buffer(thresholds):
    exits = ["first", "second", "third", "last"]
    model = occamnets.wrap(CarriesEverything(), exits, num_classes=CLASSES, example_input=BATCH)
    spread_over_exits(model, BATCH)
    model.thresholds.fill_(thresholds)
    batches = [BATCH[:6], BATCH[6:8], BATCH[8:10], BATCH[10:]]
    buffer = torch.empty_like(BATCH).contiguous(memory_format=torch.channels_last)
    source = (buffer[: len(batch)].copy_(batch) for batch in batches)
    results = list(EarlyExit(model, thresholds=[2, thresholds, 2, 2]).stream(source))
    model.thresholds[2] = 2
    for batch, result in zip(batches, results, strict=True):
        assert_answers_as(model, batch, result)


def test_a_data_loader_and_changing_image_sizes(model):
    batches = [*DataLoader(TensorDataset(BATCH, labels(12)), 5), [images(7, 40)], [BATCH]]
    results = EarlyExit(model, buckets=[2, 4]).stream(batches)
    for (batch, *_), result in zip(batches, results, strict=True):
        assert_answers_as(model, batch, result)


def test_results_are_the_callers_own_and_so_is_the_grad_mode(model):
    for result in EarlyExit(model).stream([BATCH] * 4):
        assert torch.is_grad_enabled()
        assert_answers_as(model, BATCH, result)
        result.logits.zero_()


def broken_source():
    yield from [BATCH, BATCH]
    raise OSError("the camera is gone")


@pytest.mark.usefixtures("copies")
@pytest.mark.parametrize(
    ("source", "error"),
    [
        (broken_source, OSError),
        (lambda: [BATCH, BATCH, BATCH[0]], ValueError),
        (lambda: [BATCH, BATCH, BATCH[:, :2]], RuntimeError),
    ],
)
def test_batches_before_a_bad_one_get_their_results(model, source, error):
    results = EarlyExit(model).stream(source())
    for _ in range(2):
        assert_answers_as(model, BATCH, next(results))
    with pytest.raises(error):
        next(results)


def test_memory_does_not_grow_with_the_stream(model):
    def tensor_bytes():
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        tensors = [tensor for tensor in tensors if tensor.layout == torch.strided]
        return sum(
            {t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in tensors}.values()
        )

    results = EarlyExit(model).stream(repeat(BATCH))
    gc.collect()
    held = [tensor_bytes() for i, _ in zip(range(61), results, strict=False) if i in (6, 60)]
    assert held[1] <= held[0]


def test_bad_arguments_fail_at_the_call(model):
    start = partial(EarlyExit(model).stream, [BATCH])
    with pytest.raises(ValueError, match="max_wait is a number of batches"):
        start(max_wait=0.5)
    with pytest.raises(TypeError, match=r"images\.split"):
        start.func(BATCH)
