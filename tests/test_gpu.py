"""What only CUDA can show. `make gpu` runs these, and test_simulated_cuda.py most of them."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import pytest
import torch

import occamnets
from occamnets import EarlyExit
from tests.helpers import as_if_trained, images, labels, spread_over_exits, stock, tiny_occamnet
from tests.serve import assert_answers_as, graph_count
from tests.serve.patterns import PatternNet, Tinted, colours, patterns

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    pytest.mark.filterwarnings("ignore:TensorFloat32", "ignore:Synchronization debug mode"),
]
BATCH = images(30)
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


@functools.cache
def on_the_host():
    model = as_if_trained(tiny_occamnet(), BATCH)
    spread_over_exits(model, BATCH)
    return model


@pytest.fixture
def model():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # or gates would flip
        yield copy.deepcopy(on_the_host()).cuda()


@pytest.mark.parametrize(
    "options",
    [{}, {"cuda_graphs": True}, {"compile": True}, {"compile": True, "cuda_graphs": True}],
    ids=str,
)
def test_calls_and_streams_match_the_model(model, options):
    router = EarlyExit(model, **options)
    batches = [BATCH[:rows] for rows in (30, 2, 17, 9, 30, 0, 24)] * 2
    called = list(map(router, batches))
    pinned = [batch.pin_memory() for batch in batches]
    streams = [list(router.stream(b)) for b in (batches, pinned, [b.cuda() for b in batches])]
    for batch, *results in zip(batches, called, *streams, strict=True):
        for result in results:
            assert_answers_as(model, batch.cuda(), result, **CLOSE)
    if "cuda_graphs" in options:
        assert graph_count(router) > 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_graphs_in_16_bits(model, dtype):
    model.thresholds.fill_(2)
    router = EarlyExit(model, dtype=dtype, cuda_graphs=True)
    for batch in (BATCH, BATCH.flip(0)):
        logits = router(batch).logits
        assert logits.dtype == dtype
        torch.testing.assert_close(logits.float(), model(batch.cuda()), rtol=0, atol=5e-2)


def test_threads_on_their_own_streams_share_the_graphs(model):
    router, batches = EarlyExit(model, cuda_graphs=True), [BATCH.roll(i, 0) for i in range(24)]
    router(BATCH)

    def serve(batch):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            result = router(batch)
        stream.synchronize()
        return result

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(serve, batches))
    for batch, result in zip(batches, results, strict=True):
        assert_answers_as(model, batch.cuda(), result, **CLOSE)


def test_the_source_may_reuse_a_pinned_buffer(model):
    buffer, batches = BATCH.pin_memory(), [BATCH.roll(i, 0) for i in range(12)]
    results = list(EarlyExit(model).stream(buffer.copy_(batch) for batch in batches))
    for batch, result in zip(batches, results, strict=True):
        assert_answers_as(model, batch.cuda(), result, **CLOSE)


def test_expanded_images(model):
    gray = BATCH[:, :1].expand(-1, 3, -1, -1)
    model.thresholds.fill_(2)
    (result,) = EarlyExit(model).stream([gray])
    assert_answers_as(model, gray.cuda(), result, **CLOSE)


def test_a_deep_model_is_tuned_at_the_default_precision():
    model = occamnets.wrap(as_if_trained(stock("resnet50"), images(8, 128)).cuda())
    router = EarlyExit(model)
    assert router._channels_last
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in router.modules())


@pytest.fixture
def set_sync_mode():
    yield torch.cuda.set_sync_debug_mode
    torch.cuda.set_sync_debug_mode("default")


def test_the_device_refuses_what_these_tests_rely_on_it_to(set_sync_mode):
    there = BATCH.cuda()
    with pytest.raises(RuntimeError, match="same device"):
        there + BATCH
    with pytest.raises((TypeError, RuntimeError), match="numpy"):
        there.numpy()
    set_sync_mode("error")
    for wait in (there.cpu, there.sum().item, there.nonzero, BATCH.cuda, lambda: there[there > 0]):
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait()


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_one_sync_for_each_early_exit(model, cuda_graphs, set_sync_mode):
    router, batch = EarlyExit(model, cuda_graphs=cuda_graphs), BATCH.cuda()
    router(batch)
    set_sync_mode("warn")
    with pytest.warns(UserWarning, match="synchronizing") as syncs:
        router(batch)
    assert len(syncs) == 2


@pytest.mark.parametrize("options", [{}, {"tau_0": 0.5}, {"weight": torch.ones(5)}], ids=" ".join)
def test_no_sync_in_a_training_step(model, options, set_sync_mode):
    batch, target, criterion = BATCH.cuda(), labels(30).cuda(), occamnets.OccamLoss(**options)
    with torch.inference_mode():
        criterion(model(batch), target)
    set_sync_mode("error")
    criterion(model.train()(batch), target).backward()
    set_sync_mode("default")
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert "layer4" in model.summary()


def test_a_longer_stream_takes_no_more_memory(model):
    router, peaks = EarlyExit(model, cuda_graphs=True), []
    for count in (20, 20, 200):  # the first records the graphs
        torch.cuda.reset_peak_memory_stats()
        for _ in router.stream(repeat(BATCH, count)):
            pass
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] <= 1.05 * peaks[1]


@pytest.mark.filterwarnings("ignore:At these thresholds")
def test_calibration_times_the_graphs(model):
    point = occamnets.calibrate(model, BATCH.split(10), max_accuracy_drop=0.5, cuda_graphs=True)
    exits = EarlyExit(model)(BATCH).exit
    assert point.exit_rates == tuple(n / 30 for n in exits.bincount(minlength=4).tolist())
    assert "CUDA graphs" in point.device


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.usefixtures("times")
def test_a_cascade_in_16_bits(cuda_graphs):
    batches, (unseen, truth, hard) = patterns(400)[0].split(32), patterns(100, seed=1)
    fast = occamnets.speed_up(PatternNet().cuda(), batches, sizes=[16], cuda_graphs=cuda_graphs)
    assert {step.precision for step in fast.steps} <= {"bfloat16", "float16"}
    fast.audit.share = 1
    for logits, exit, _ in (fast(unseen), *fast.stream([unseen])):
        assert (logits.argmax(dim=1).cpu() == truth).sum() >= 97
        assert (exit.cpu() == hard).sum() >= 97
    assert fast.audit.holds


@pytest.mark.usefixtures("times")
def test_a_pass_is_taught_on_the_device_and_serves_on_a_cpu():
    options = {"sizes": [16], "precisions": ["float32"], "teach_on": [colours(64, seed=1)]}
    fast = occamnets.speed_up(Tinted().cuda(), colours(400).split(32), teach_minutes=1, **options)
    assert fast.steps[0].taught
    on_device = fast(unseen := colours(20, seed=2)).logits.cpu()
    torch.testing.assert_close(fast.cpu()(unseen).logits, on_device, atol=0.05, rtol=0)


def test_a_step_that_waits_for_the_device_spoils_nothing(model):
    model.backbone.layer3.register_forward_hook(lambda m, args, out: out.sum().item() and None)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        router = EarlyExit(model, cuda_graphs=True)
    for _ in range(2):
        assert_answers_as(model, BATCH.cuda(), router(BATCH), **CLOSE)
    assert graph_count(router) == 2
    assert torch.rand(2, device="cuda").isfinite().all()


def test_graphs_outlive_those_of_other_routers(model):
    """More routers than torch has streams in a pool."""
    router = EarlyExit(model, cuda_graphs=True).warm_up(BATCH)
    for _ in range(33):
        EarlyExit(model, thresholds=2.0, cuda_graphs=True)(BATCH[:2])
    torch.cuda.empty_cache()
    assert_answers_as(model, BATCH.cuda(), router(BATCH), **CLOSE)


def test_a_warm_stream_of_uint8_records_nothing_and_never_stalls(model, set_sync_mode):
    pixels = (64 * BATCH + 128).clamp(0, 255).byte()
    router = EarlyExit(model, cuda_graphs=True).accept_uint8([0.5] * 3, [0.25] * 3).warm_up(pixels)
    recorded = graph_count(router)
    set_sync_mode("error")  # which lets a wait for one event pass
    results = list(router.stream([pixels] * 20))
    set_sync_mode("default")
    assert graph_count(router) == recorded
    for result in results:
        assert_answers_as(model, (pixels.cuda() / 255 - 0.5) / 0.25, result, **CLOSE)


def test_graphs_outlive_those_of_torch_compile(model):
    router = EarlyExit(model, cuda_graphs=True).warm_up(BATCH)
    other = torch.compile(torch.nn.Linear(8, 8).cuda(), mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(3):
            other(torch.ones(4, 8, device="cuda"))
    torch.cuda.empty_cache()
    assert_answers_as(model, BATCH.cuda(), router(BATCH), **CLOSE)
