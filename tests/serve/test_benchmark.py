import pytest
import torch

import occamnets
from occamnets.tune.measure import Clock, time_in_turn
from tests.clocks import using
from tests.helpers import images, spread_over_exits, stock
from tests.released import RELEASES
from tests.serve.patterns import patterns

QUICK = {"warmup": 0, "repeats": 1}


def test_the_gates_choose_unless_rates_are_imposed(model):
    batch = images(12)
    spread_over_exits(model, batch)
    measured = occamnets.benchmark(model, batch, **QUICK)
    assert measured.exit_rates == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3])
    assert not measured.imposed
    assert "imposed" not in str(measured)

    model.thresholds.fill_(2)
    for rates in ([0.5, 0.25, 0.25], [0, 0.5, 0.25, 0.25]):
        imposed = occamnets.benchmark(model, batch, exit_rates=rates, **QUICK)
        assert imposed.exit_rates == (0, 0.5, 0.25, 0.25)
        assert "imposed" in str(imposed)
    assert model.thresholds.tolist() == [2] * 4


def test_both_speed_ups_are_reported(model):
    result = occamnets.benchmark(model, images(1), **QUICK)
    assert list(result.seconds) == ["eager", "optimized", "all_exits", "routed"]
    assert result.speedup == result.seconds["optimized"] / result.seconds["routed"]
    assert result.speedup_over_eager == result.seconds["eager"] / result.seconds["routed"]
    assert f"{result.speedup:.2f}x" in str(result)
    assert f"{result.speedup_over_eager:.2f}x" in str(result)


def test_resnet18_at_the_papers_rates_does_1_43_times_less_work():
    backbone = stock("resnet18")
    backbone.reset_classifier(1000)
    result = occamnets.benchmark(
        occamnets.wrap(backbone), images(15, 224), exit_rates=[0.598, 0.269, 0.133], **QUICK
    )
    assert result.exit_rates == (0, 9 / 15, 4 / 15, 2 / 15)
    assert result.macs["eager"] == 1_814_073_344
    assert result.macs["eager"] / result.macs["routed"] == pytest.approx(1.43, abs=0.01)


def test_timing_takes_turns_drops_the_warm_up_and_waits_for_the_device(monkeypatch):
    events, clock, times = [], Clock(), iter([0, 100, 0, 100, 0, 1, 0, 5, 0, 3, 0, 7])
    clock.now = lambda: events.append("clock") or next(times)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: events.append("wait"))
    functions = {name: lambda name=name: events.append(name) for name in "ab"}
    with using(clock):
        seconds = time_in_turn(functions, torch.device("cuda"), warmup=1, repeats=2, progress=False)
    assert seconds == {"a": 2, "b": 6}
    assert events == [e for name in "ababab" for e in ("wait", "clock", name, "wait", "clock")]


@pytest.mark.parametrize("rates", [[0.5, 0.5], [60, 27, 13], [0.1, 0.3, 0.3, 0.3], [1.5, -0.5, 0]])
def test_bad_exit_rates(model, rates):
    with pytest.raises(ValueError, match="3 shares that sum to 1"):
        occamnets.benchmark(model, images(), exit_rates=rates)


def test_an_empty_batch(model):
    with pytest.raises(ValueError, match="at least one image"):
        occamnets.benchmark(model, images(0))


def test_a_cascade_is_timed_against_its_last_step():
    fast, batch = occamnets.load(RELEASES[1] / "cascade"), patterns(40)[0]
    result = occamnets.benchmark(fast, batch, batch_size=16, stream_batches=2, **QUICK)
    assert result.exit_rates == pytest.approx((fast(batch).exit.bincount() / 40).tolist())
    assert result.speedup == result.step_seconds[-1] / result.seconds["routed"]
    assert result.batch_shape[0] == 16
    assert all(f"step {j} alone: {step}" in str(result) for j, step in enumerate(fast.steps))
    assert f"{result.exit_rates[0]:.1%} at step 0, " in str(result)
    imposed = occamnets.benchmark(fast, batch, exit_rates=[0.25, 0.75], **QUICK)
    assert imposed.exit_rates == (0.25, 0.75)
    with pytest.raises(ValueError, match="to its `load`"):
        occamnets.benchmark(fast, batch, compile=True)
