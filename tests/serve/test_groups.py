"""The worst group's loss, mostly on simulated passes whose loss on unseen images is known."""

import math
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import occamnets
from occamnets._common.inputs import group_names
from occamnets.risk.control import RiskController, RiskTarget, images_needed
from occamnets.store.formats import as_record
from occamnets.tune.measure import CalibrationSet
from tests.serve.patterns import PatternNet, batched, patterns
from tests.serve.test_controller import COSTS, choose, lost, perfect, seconds, simulate

pytestmark = pytest.mark.usefixtures("times")


def with_a_shortcut(count, minority_share=0.1):
    """The first pass is good, but on a third of the minority it is as sure as ever, and wrong."""
    seen = simulate(count)
    minority = torch.rand(count) < minority_share
    seen.probability[:, 0] = seen.probability[:, 2]
    fooled = minority & (torch.rand(count) < 1 / 3)
    seen.answers[:, 0] = seen.answers[:, 2].where(~fooled, 1 - seen.labels)
    return seen._replace(groups=minority.long())


def test_a_group_keeps_its_drop_where_the_mean_would_hide_it():
    pool = with_a_shortcut(20_000)

    def minority_loss(thresholds):
        return lost(pool, thresholds)[pool.groups == 1].mean()

    assert minority_loss(choose(with_a_shortcut(1500), max_accuracy_drop=0.08)) > 0.2
    sets = torch.stack([choose(with_a_shortcut(1500), max_group_drop=0.08) for _ in range(10)])
    assert sum(minority_loss(each) > 0.08 for each in sets) <= 1
    assert 8 / seconds(pool, sets).mean() > 2  # closing the biased pass; the third alone gives 2


def test_a_group_that_is_too_small_loses_nothing():
    seen = with_a_shortcut(1500, minority_share=0.008)
    assert lost(seen, torch.zeros(4))[seen.groups == 1].sum() > 0
    assert lost(seen, choose(seen, max_group_drop=0.04))[seen.groups == 1].max() == 0


def test_a_group_is_too_small_below_the_number_that_the_bound_needs():
    needed = images_needed(0.05, 0.9)
    groups = torch.tensor([-1] * (401 - 2 * needed) + [0] * needed + [1] * (needed - 1))
    controller = RiskController(
        perfect(400)._replace(groups=groups), COSTS, RiskTarget(0.05, None, 0.05)
    )
    assert controller.too_small().tolist() == [False, True]
    assert controller.kept()[-1, 0] == 0


def test_each_class_of_a_group_is_counted_apart(model):
    seen = simulate(5)._replace(
        answers=torch.tensor([[0, 0], [0, 1], [0, 1], [0, 1], [0, 1]]),
        labels=torch.tensor([0, 0, 1, 1, 1]),
        positions=torch.tensor([0, 1, 2, 4, 5]),  # the fourth image's label was -100
    )
    groups = ["sea", "sea", "sea", "land", "sea", None]
    calibration = CalibrationSet([], groups, classes=["gull", "crow"], batch_size=1)
    controller = SimpleNamespace(
        seen=calibration.with_groups(seen),
        target=RiskTarget(),
        too_small=lambda: torch.tensor([True, False]),
    )
    engine = occamnets.EarlyExit(model).engine
    losses = vars(calibration.result(controller, torch.tensor([0, 0, 0, 1, 0]), engine))
    assert [(each.label, each.images) for each in losses["classes"]] == [("crow", 3), ("gull", 2)]
    crow, gull = losses["groups"]
    assert (gull.label, gull.group, gull.before, gull.after) == ("gull", "sea", 0.5, 1)
    assert (crow.label, crow.images, crow.loss, crow.too_small) == ("crow", 2, 0.5, False)


def test_groups_are_read_as_people_hold_them():
    for column in (torch.tensor([3, 4]), torch.tensor([3, 4]).numpy(), [*torch.tensor([3, 4])]):
        assert group_names(column) == ["3", "4"]
    assert group_names(("a", math.nan, None)) == ["a", None, None]


def test_speed_up_keeps_a_rare_kind_of_image_and_reports_each_group():
    images, labels, hard = patterns(600, hard_share=0.04)
    groups = ["fine" if each else "bright" for each in hard]
    options = {"runtimes": ["torch"], "precisions": ["float32"], "sizes": [16], "groups": groups}
    options |= {"classes": ["red", "green", "blue"], "max_accuracy_drop": 0.1}
    careless = occamnets.speed_up(PatternNet(), batched(images, labels), **options).report
    assert max(each.loss or 0 for each in careless.groups) == 1
    with pytest.warns(UserWarning, match="3 of 6 groups are too small.*'red' in 'fine'.* 59 imag"):
        fast = occamnets.speed_up(
            PatternNet(), batched(images, labels), max_group_drop=0.05, **options
        )
    assert (fast(images[hard]).logits.argmax(dim=1) == labels[hard]).double().mean() > 0.9
    assert fast.report.speedup > 2
    assert sum(each.images for each in fast.report.groups) == 600
    assert "5 lost in any group that is not too small" in " ".join(str(fast.report).split())
    assert as_record(type(fast.report), asdict(fast.report)) == fast.report


@pytest.mark.parametrize("search", [occamnets.calibrate, occamnets.speed_up])
@pytest.mark.parametrize(
    ("options", "shuffle", "message"),
    [
        ({"max_group_drop": 2, "groups": [0] * 8}, False, "max_group_drop is a fraction"),
        ({"groups": [0] * 7}, False, "7 entries. Give one for each of the 8"),
        ({"groups": [0] * 8}, True, "no shuffle"),
        ({"classes": ["cat"]}, False, "the model's 5 classes"),
    ],
)
def test_bad_input(model, search, options, shuffle, message):
    loader = DataLoader(TensorDataset(torch.randn(8, 3, 32, 32)), 4, shuffle=shuffle)
    with pytest.raises(ValueError, match=message):
        search(model, loader, **options)
