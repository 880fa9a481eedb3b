"""Buckets, graphs and syncs, on the CPU. tests/test_gpu.py runs the same on CUDA."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, pairwise

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import occamnets
from occamnets import Cascade, EarlyExit
from occamnets._common.probe import tensors_in
from occamnets.backends import cuda, pytorch
from occamnets.backends.pytorch import GPU_BUCKETS
from tests.helpers import CLASSES, HostReads, images, spread_over_exits
from tests.serve import BATCH, CarriesEverything, assert_answers_as, graph_count, watched
from tests.serve.patterns import PatternNet, patterns


class SharedPool:
    """Behaves as CUDA graphs in one pool may: a replay spoils the outputs of all the others."""

    def __init__(self):
        self.inputs, self.outputs, self.replays = [], [], 0

    def waits_for_device(self, function):
        with HostReads() as reads:
            function()
        return bool(reads.operators)

    def record(self, function):
        self.inputs += function.args
        outputs = function()
        own = [t for t in tensors_in(outputs) if not any(t is x for x in tensors_in(function.args))]
        self.outputs += own

        def replay():
            self.replays += 1
            fresh = [tensor.clone() for tensor in tensors_in(function())]
            for tensor in self.outputs:
                tensor.fill_(torch.nan)
            for slot, tensor in zip(tensors_in(outputs), fresh, strict=True):
                slot.copy_(tensor)

        return replay, outputs

    def in_order(self):
        return contextlib.nullcontext()


@pytest.fixture
def recorder(monkeypatch):
    recorder = SharedPool()
    monkeypatch.setattr(pytorch, "_recorder", lambda device: recorder)
    monkeypatch.setattr(pytorch.Options, "check", lambda options, device: options)
    return recorder


with_graphs = partial(EarlyExit, cuda_graphs=True, buckets=[2, 4, 8])


def test_survivors_are_padded_to_a_bucket_or_split_at_the_largest(model):
    router, rows = watched(model, partial(EarlyExit, buckets=[5, 3]))
    prediction = router(BATCH)
    assert [rows[name] for name in ("layer2", "layer3", "layer4")] == [[12], [5, 3], [5]]
    assert_answers_as(model, BATCH, prediction)


def test_the_default_buckets_waste_less_than_a_quarter():
    assert all(above <= 1.25 * below for below, above in pairwise(GPU_BUCKETS) if below >= 32)
    assert {1, 32, 64, 128, 256} < set(GPU_BUCKETS)


def test_graphs_are_recorded_once_and_results_outlive_later_replays(model, recorder):
    router, batches = with_graphs(model), [BATCH[:n] for n in range(13)]
    first = list(map(router, batches))
    recorded, recorder.replays = graph_count(router), 0
    with ThreadPoolExecutor(3) as threads:
        again = list(threads.map(router, batches))
    assert 3 < recorded == graph_count(router) <= 3 * 3
    assert recorder.replays > 2 * len(batches)
    for batch, *results in zip(batches, first, again, router.stream(batches), strict=True):
        for result in results:
            assert_answers_as(model, batch, result)


@pytest.mark.usefixtures("recorder")
def test_graphs_carry_counts_and_shared_tensors():
    exits = ["first", "second", "third", "last"]
    model = occamnets.wrap(CarriesEverything(), exits, num_classes=CLASSES, example_input=BATCH)
    spread_over_exits(model, BATCH)
    router = with_graphs(model)
    for batch in (BATCH, BATCH[:7], BATCH.flip(0)):
        assert_answers_as(model, batch, router(batch))


@pytest.mark.usefixtures("recorder")
def test_graphs_are_kept_for_only_a_few_image_sizes(model):
    router = with_graphs(model, thresholds=2.0, buckets=[4])
    model.thresholds.fill_(2)
    for size in range(32, 40):
        assert_answers_as(model, images(3, size), router(images(3, size)))
    (step,) = router._engine.steps
    assert graph_count(router) == cuda.MAX_IMAGE_SIZES * len(step.runners)


@pytest.mark.usefixtures("recorder")
def test_every_default_bucket_of_every_step_gets_a_graph(model):
    router = with_graphs(model, buckets=GPU_BUCKETS).warm_up(images(GPU_BUCKETS[-1], 8))
    assert graph_count(router) == 3 * len(GPU_BUCKETS)


def test_nothing_is_recorded_after_warming_up_and_buckets_share_their_input(model, recorder):
    router = with_graphs(model, buckets=[2, 4, 8, 16, 32]).warm_up(torch.zeros_like(BATCH))
    assert len(recorder.inputs) == 3 * 4
    assert len({each.tensors()[0].data_ptr() for each in recorder.inputs}) == 3
    batches = [BATCH[:n] for n in (12, 1, 7, 12, 3)]
    for batch, streamed in zip(batches, router.stream(batches), strict=True):
        assert_answers_as(model, batch, streamed)
        assert_answers_as(model, batch, router(batch))
    assert len(recorder.inputs) == 3 * 4
    with pytest.raises(ValueError, match="the largest batch"):
        router.warm_up(BATCH[:0])


@pytest.mark.usefixtures("times")
def test_a_cascades_passes_are_padded_and_recorded_too(recorder):
    batch = patterns(400)[0]
    options = {"runtimes": ["torch"], "precisions": ["float32"], "sizes": [16]}
    eager = occamnets.speed_up(PatternNet(), batch.split(32), **options)
    graphed = Cascade(eager.parts, pytorch.Options(False, True, [4, 16]))
    for rows in (batch[:40], batch[40:47], batch[:40]):
        assert_close(graphed(rows), eager(rows))
    assert len(eager.steps) == 2 < graph_count(graphed) <= 4 < recorder.replays


def test_a_step_whose_replay_is_wrong_runs_eagerly(model, recorder):
    recorder.record = lambda function: (lambda: None, function())
    router = with_graphs(model)
    with pytest.warns(UserWarning, match="did not give the eager") as warnings:
        assert_answers_as(model, BATCH, router(BATCH))
    assert len(warnings) == 3
    assert_answers_as(model, BATCH[:5], router(BATCH[:5]))
    assert graph_count(router) == 0


def test_a_step_that_waits_for_the_device_is_never_captured(model, recorder):
    model.backbone.layer3.register_forward_hook(lambda m, args, out: out.sum().item() and None)
    with pytest.warns(UserWarning, match="it waits for the device"):
        router = with_graphs(model, buckets=[12])
    assert_answers_as(model, BATCH, router(BATCH))
    assert [each.tensors()[0].shape[1] for each in recorder.inputs] == [3, 32]  # not layer3's 16


def test_a_failed_capture_is_an_error(model, recorder):
    def refuse(function):
        raise RuntimeError("operation not permitted when stream is capturing")

    recorder.record = refuse
    with pytest.raises(RuntimeError, match=r"(?s)not permitted.*without cuda_graphs"):
        with_graphs(model)(BATCH)


def test_no_two_recorders_take_the_same_stream(monkeypatch):
    pool = cycle(range(32))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: next(pool))
    assert cuda._stream_other_than([0, 1, 3], "cuda") == 2
    with pytest.raises(RuntimeError, match="At most 32 routers"):
        cuda._stream_other_than(list(range(32)), "cuda")


@pytest.mark.usefixtures("recorder")
def test_a_moved_or_copied_router_records_anew(model):
    router = with_graphs(model)
    expected = router(BATCH).logits
    for other in (copy.deepcopy(router), pickle.loads(pickle.dumps(router)), router.double()):
        assert graph_count(other) == 0
        other(BATCH)
        assert_close(other(BATCH).logits.float(), expected)


class SyncCounter(TorchFunctionMode):
    """Treats what comes from the model as if it were on a GPU, until `.cpu()` fetches it."""

    def __init__(self):
        super().__init__()
        self.on_device, self.syncs = [], 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        inputs = tensors_in((args, kwargs))
        remote = func is torch.conv2d or any(a is b for a in inputs for b in self.on_device)
        with HostReads() as reads:
            result = func(*args, **(kwargs or {}))
        if remote and (reads.operators or func in (torch.Tensor.cpu, torch.Tensor.tolist)):
            self.syncs += 1
            return result.clone() if func is torch.Tensor.cpu else result
        self.on_device += tensors_in(result) if remote else []
        return result


@pytest.mark.parametrize(("thresholds", "syncs"), [(0.5, 2), ([2, 2, 0.5, 2], 1), (2.0, 0)])
def test_one_sync_for_each_open_exit_but_the_last(model, thresholds, syncs):
    router = EarlyExit(model, thresholds=thresholds, buckets=[5, 12])
    for run in (lambda: router(BATCH), lambda: list(router.stream([BATCH]))):
        with SyncCounter() as counter:
            run()
        assert counter.syncs == syncs


class Gathers(TorchFunctionMode):
    """How many rows each gather of images or feature maps takes."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__ and args[0].ndim == 4 and torch.is_tensor(args[1]):
            self.rows.append(len(args[1]))
        return func(*args, **(kwargs or {}))


def test_one_gather_picks_and_pads_the_rows_of_each_step(model):
    router = EarlyExit(model, buckets=[5, 10])
    with Gathers() as gathers:
        router(BATCH)
    assert gathers.rows == [10, 5]


def test_bad_options(model):
    with pytest.raises(ValueError, match="need a model on a CUDA device"):
        EarlyExit(model, cuda_graphs=True)
    for buckets in ([0, 8], 8):
        with pytest.raises(ValueError, match="buckets must be row counts"):
            EarlyExit(model, buckets=buckets)
    with pytest.raises(ValueError, match="dtype must be a floating-point one"):
        EarlyExit(model, dtype="bf16")
