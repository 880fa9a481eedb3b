"""With made-up times wherever the answer depends on them."""

from itertools import pairwise, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import occamnets
from occamnets import EarlyExit
from occamnets.risk.thresholds import SHARES, Costs, Search
from occamnets.tune.measure import mean_seconds
from tests.helpers import as_if_trained, images, labels, spread_over_exits, tiny_occamnet

PHOTOS = images(60)
pytestmark = pytest.mark.usefixtures("clock")


def linear_costs(stages, heads):
    tables = (torch.tensor(times).double()[:, None] * SHARES for times in (stages, heads))
    return Costs(*tables, plain=sum(stages))


@pytest.fixture
def model():
    model = tiny_occamnet(keep_head=False)
    spread_over_exits(as_if_trained(model, PHOTOS), PHOTOS)
    spreads = model.forward_exits(PHOTOS).gate_logits.detach().std(dim=0)
    for head, spread in zip(model.exits, spreads, strict=True):  # so that no gate saturates
        for parameter in head.gate[-1].parameters():
            parameter.data /= spread
    return model


@pytest.fixture
def truth(model):
    """Exit 1 is right on the 20 images that its gate is surest of, the last on the rest."""
    for j, head in enumerate(model.exits):
        head.classifier.bias.data[j] = 100
    return torch.where(EarlyExit(model)(PHOTOS).exit == 1, 1, 3)


def batches(*tensors):
    return zip(*(tensor.split(16) for tensor in tensors), strict=True)


def test_the_fastest_within_a_drop(model, truth):
    point = occamnets.calibrate(model, batches(PHOTOS, truth), max_accuracy_drop=0.15)
    assert point.last_exit_accuracy == 40 / 60
    assert point.accuracy >= 40 / 60 - 0.15
    assert point.speedup > 1
    assert tuple(model.thresholds.tolist()) == point.thresholds
    assert (model(PHOTOS).argmax(dim=1) == truth).sum() == round(60 * point.accuracy)
    assert (point.drop_bound, point.confidence) == (0.15, 0.9)
    assert "lose at most 15 point(s) of accuracy, with 90% confidence" in str(point)
    assert [each.label for each in point.classes] == ["3", "1"]  # the worst first
    ours, own = (text.splitlines()[:4] for text in (str(point), model.summary()))
    assert [row.split()[:3] for row in ours] == [row.split()[:3] for row in own]


@pytest.mark.filterwarnings("ignore:.*slower than the plain one", "ignore:No number of images")
def test_an_earlier_calibration_leaves_no_trace(model, truth):
    def calibrated(drop):
        occamnets.calibrate(model, [(PHOTOS, truth)], max_accuracy_drop=drop, shallowest=True)
        return model.thresholds.tolist(), model.temperatures.tolist()

    first = calibrated(0.15)
    assert first[1][1] != 1
    assert calibrated(0.15) == first
    assert calibrated(0) == ([2] * 4, [1] * 4)


def test_too_few_images_shut_every_exit_and_copies_count_once(model, truth):
    with pytest.warns(UserWarning, match="60 different images are too few.*269.*thresholds were"):
        point = occamnets.calibrate(model, [(PHOTOS, truth)] * 5)
    assert (point.images, model.thresholds.tolist()) == (60, [2, 2, 2, 2])
    with pytest.warns(UserWarning, match="No number of images"):
        occamnets.calibrate(model, [(PHOTOS, truth)], max_accuracy_drop=0)


def test_the_most_accurate_at_a_speed_up(model, truth):
    point = occamnets.calibrate(model, batches(PHOTOS, truth), speedup=1.5)
    assert point.speedup >= 1.5
    assert point.accuracy == max(each.accuracy for each in point.curve if each.speedup >= 1.5)
    assert point.drop_bound is None


def test_every_point_of_the_curve_is_what_the_router_then_does(model, tmp_path):
    truth = labels(60)
    point = occamnets.calibrate(model, batches(PHOTOS, truth), speedup=1.1)
    assert all(a.speedup < b.speedup and a.accuracy > b.accuracy for a, b in pairwise(point.curve))
    for each in point.curve:
        prediction = EarlyExit(model, thresholds=each.thresholds)(PHOTOS)
        assert each.accuracy == int((prediction.logits.argmax(dim=1) == truth).sum()) / 60
        assert each.exit_rates == tuple(
            n / 60 for n in prediction.exit.bincount(minlength=4).tolist()
        )
    curve_line = point.plot(tmp_path / "new/curve.png").axes[0].lines[0]
    assert list(curve_line.get_xdata()) == [each.speedup for each in point.curve]
    with Image.open(tmp_path / "new/curve.png") as picture:
        assert picture.width == 720


@pytest.mark.usefixtures("truth")
def test_without_labels_the_last_exit_is_the_truth(model):
    point = occamnets.calibrate(model.train(), PHOTOS.split(16), max_accuracy_drop=0.25)
    assert (point.labelled, point.last_exit_accuracy) == (False, 1)
    assert 0.75 < point.accuracy == point.exit_rates[3] < 1
    assert f"Agreement with the last exit: {point.accuracy:.1%} of 60 images" in str(point)
    assert model.training


def test_soft_and_ignored_labels(model, truth):
    def point(target):
        return occamnets.calibrate(model, batches(PHOTOS, target), max_accuracy_drop=0.15)

    assert point(torch.eye(5)[truth]).thresholds == point(truth).thresholds
    truth[:7] = -100
    assert point(truth).images == 53


def test_an_exit_that_costs_more_than_it_saves_is_closed(model, truth, clock):
    clock.heads = (0, 5, 3, 0.5)
    with pytest.warns(UserWarning, match="slower than the plain one: 0.923x"):
        point = occamnets.calibrate(model, batches(PHOTOS, truth), speedup=0.1)
    assert [each.thresholds for each in point.curve] == [(2, 2, 2, 2)]


@pytest.mark.filterwarnings("ignore:.*slower than the plain one")
def test_the_shallowest_within_a_drop_does_not_depend_on_times(model, truth, clock):
    def point(heads):
        clock.heads = heads
        target = {"max_accuracy_drop": 0.15, "shallowest": True}
        return occamnets.calibrate(model, batches(PHOTOS, truth), **target)

    cheap, dear = point((0, 0.1, 0.1, 0)), point((0, 5, 0.1, 0))
    assert cheap.thresholds == dear.thresholds
    assert cheap.exit_rates[1] > 0
    assert dear.speedup < 1 < cheap.speedup
    with pytest.raises(ValueError, match="Leave out speedup"):
        occamnets.calibrate(model, batches(PHOTOS, truth), speedup=1.1, shallowest=True)


def test_an_impossible_speed_up_names_the_best_and_changes_nothing(model, truth):
    with pytest.raises(
        ValueError, match=r"best on this device is 2\.85x, at an accuracy of 33\.3%"
    ):
        occamnets.calibrate(model, batches(PHOTOS, truth), speedup=3)
    assert model.thresholds.tolist() == [2, 0.5, 0.5, 2]


@given(st.integers(0, 1000), st.integers(2, 5))
def test_no_thresholds_beat_the_frontier(seed, num_exits):
    generator = torch.Generator().manual_seed(seed)
    levels = [0.0, 0.3, 0.6, 1.0]  # few, so there are ties
    probability = torch.tensor([*levels, torch.nan])[
        torch.randint(5, (20, num_exits), generator=generator)
    ]
    right = torch.rand(20, num_exits, generator=generator) < torch.linspace(0.4, 0.9, num_exits)
    probability[:, 0] = torch.nan
    times = linear_costs([0] + [1] * (num_exits - 1), [0] * num_exits)
    search = Search(probability, right, times)
    found = search.tallies(search.frontier())
    for middle in product([*levels, 2.0], repeat=num_exits - 2):
        exits = [
            next((j for j, t in enumerate(middle, 1) if row[j] >= t), num_exits - 1)
            for row in probability
        ]
        score, seconds = right[range(20), exits].sum(), sum(exits) / 20
        assert ((found.score >= score) & (found.seconds <= seconds + 1e-9)).any()


def test_each_groups_loss_is_told_and_can_be_bounded(model, truth):
    groups = ["rare" if label == 3 and i % 4 == 0 else "usual" for i, label in enumerate(truth)]
    options = {"max_accuracy_drop": 0.2, "groups": groups, "classes": list("abcde")}

    def losses(point):
        return {(each.label, each.group): each.loss for each in point.groups}

    careless = occamnets.calibrate(model, batches(PHOTOS, truth), **options)
    assert losses(careless).keys() == {("b", "usual"), ("d", "rare"), ("d", "usual")}
    assert losses(careless)["d", "usual"] > 0
    with pytest.warns(UserWarning, match="3 of 3 groups .*class 'd' in 'rare'.* about 59 imag"):
        point = occamnets.calibrate(model, batches(PHOTOS, truth), max_group_drop=0.05, **options)
    assert max(losses(point).values()) == 0
    assert "0.0  too small" in str(point)


def test_a_stage_is_paid_for_whenever_any_row_reaches_it():
    fixed, linear = mean_seconds([1, 4], [3, 3]), mean_seconds([1, 4], [1, 4])
    assert fixed[[0, 128, 256]].tolist() == pytest.approx([0, 3 * (1 - 0.5**4), 3], abs=1e-9)
    assert linear.tolist() == pytest.approx((4 * SHARES).tolist(), abs=1e-9)


def test_stages_and_heads_are_timed_apart_at_the_size_to_serve(model, truth, clock):
    clock.stage, clock.heads, clock.plain_head = 1.0, [0.05] * 4, 1.0
    point = occamnets.calibrate(model, batches(PHOTOS, truth), speedup=1, batch_size=20)
    _, first, second, last = point.exit_rates
    assert first > 0
    later = 20 * (1 - first) + (1 - first) * (second > 0) + 21 * last
    assert point.speedup == pytest.approx(61 / (21 + later))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([PHOTOS], {"max_accuracy_drop": 0.01, "speedup": 2}, "not both"),
        ([PHOTOS], {"max_accuracy_drop": 1}, "0.01 is one point"),
        ([PHOTOS], {"speedup": float("nan")}, "a ratio"),
        ([PHOTOS], {"confidence": 90}, "a probability"),
        ([PHOTOS[:0]], {}, "no image"),
        ([(PHOTOS, torch.full((60,), -100))], {}, "Every label is -100"),
        ([PHOTOS * torch.nan], {}, "NaN"),
        ([PHOTOS, (PHOTOS, labels(60))], {}, "Only some batches"),
        ([(PHOTOS, labels(60) + 1)], {}, "label 5 is out of range"),
        ([(PHOTOS, labels(59))], {}, r"of shape \(60,\)"),
        ([(PHOTOS, ["cat"] * 60)], {}, "class numbers"),
    ],
)
def test_bad_input(model, data, options, message):
    with pytest.raises(ValueError, match=message):
        occamnets.calibrate(model, data, **options)
    assert model.thresholds.tolist() == [2, 0.5, 0.5, 2]
