"""The worst group's loss, mostly on simulated passes whose loss on unseen images is known."""

import math
from dataclasses import asdict

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import occamnets
from occamnets._common.records import as_record
from occamnets.inference.search import bound, frontier
from occamnets.inference.search.choice import Target, choose
from occamnets.inference.search.frontier import Search
from occamnets.inference.search.groups import Grouping, group_names
from occamnets.inference.search.promise import Promise
from occamnets.model.routing import first_met
from tests.inference.patterns import PatternNet, batched, patterns
from tests.inference.test_promise import COSTS, simulate

pytestmark = pytest.mark.usefixtures("times")


@pytest.fixture(autouse=True)
def _fewer_cuts(monkeypatch):
    monkeypatch.setattr(frontier, "_CUTS", 24)
    monkeypatch.setattr(frontier, "_BEAM", 32)


def with_a_shortcut(count, minority_share=0.1):
    """The first pass is good, but on a third of the minority it is as sure as ever, and wrong."""
    seen = simulate(count)
    minority = torch.rand(count) < minority_share
    seen.probability[:, 0] = seen.probability[:, 2]
    seen.answers[:, 0] = seen.answers[:, 2].where(~minority | (torch.rand(count) > 1 / 3), 0)
    return seen._replace(groups=minority.long())


def by_promise(**target):
    return lambda seen: Promise(**target).choose(seen, COSTS).thresholds


def by_target(**target):
    def thresholds(seen):
        point, _ = choose(seen.probability, seen.right, COSTS, Target(**target), seen.groups)
        return torch.tensor(point.thresholds)

    return thresholds


def minority_losses_and_speeds(chooser, trials):
    unseen, found = with_a_shortcut(40_000), []
    for _ in range(trials):
        thresholds = chooser(with_a_shortcut(1500))
        exits = first_met(unseen.probability, thresholds)[:, None]
        loss = bound.net_loss(unseen.right).gather(1, exits)[unseen.groups == 1].mean()
        seconds = Search(unseen.probability, unseen.right, COSTS).tallies(thresholds[None]).seconds
        found.append([loss, 8 / seconds[0]])
    return torch.tensor(found).T


@pytest.mark.parametrize("by", [by_promise, by_target])
def test_a_group_keeps_its_drop_where_the_mean_would_hide_it(by):
    unbounded, _ = minority_losses_and_speeds(by(max_accuracy_drop=0.05), trials=2)
    loss, speed = minority_losses_and_speeds(by(max_group_drop=0.05), trials=6)
    assert loss.mean() <= 0.05 < 0.2 < unbounded.min()
    assert speed.mean() > 2.5  # closing the biased pass and using the next; the third gives 2


@pytest.mark.parametrize("by", [by_promise, by_target])
def test_with_confidence_it_holds_in_nearly_every_trial(by):
    loss, speed = minority_losses_and_speeds(by(max_group_drop=0.08, confidence=0.95), trials=10)
    # At a true rate of 5%, 10 trials give more than 4 less than once in a thousand.
    assert (loss > 0.08).sum() <= 4
    assert speed.mean() > 2


@pytest.mark.parametrize("by", [by_promise, by_target])
@pytest.mark.parametrize("confidence", [None, 0.9])
def test_a_group_that_is_too_small_loses_nothing_and_does_not_stop_the_rest(by, confidence):
    seen = with_a_shortcut(1500, minority_share=0.008)
    assert bound.harm(seen.right)[seen.groups == 1, 0].any()
    thresholds = by(max_group_drop=0.04, confidence=confidence)(seen)
    exits = first_met(seen.probability, thresholds)[:, None]
    assert bound.net_loss(seen.right).gather(1, exits)[seen.groups == 1].sum() <= 0
    assert (exits < 3).double().mean() > 0.2


@pytest.mark.parametrize("confidence", [None, 0.9])
def test_a_group_of_the_stated_size_can_pass(confidence):
    seen = simulate(400)
    seen = seen._replace(answers=seen.answers[:, -1:].expand(-1, 4))
    needed = bound.images_needed(0.05, confidence)
    for start in range(0, 40, 10):  # wherever its images fall in the split
        groups = torch.full((400,), -1).index_fill(0, torch.arange(needed) + start, 0)
        chosen = by_target(max_group_drop=0.05, confidence=confidence)(seen._replace(groups=groups))
        assert chosen[0] == 0


def test_a_speed_up_that_a_group_cannot_afford_is_refused():
    seen = with_a_shortcut(1500)
    assert by_target(speedup=7)(seen)[0] < 2
    assert by_target(speedup=2, max_group_drop=0.05)(seen)[:3].min() < 2
    with pytest.raises(ValueError, match="7x is out of reach within max_group_drop"):
        by_target(speedup=7, max_group_drop=0.05)(seen)


def test_each_class_of_a_group_is_counted_apart():
    seen = simulate(5)._replace(
        answers=torch.tensor([[0, 0], [0, 1], [0, 1], [0, 1], [0, 1]]),
        labels=torch.tensor([0, 0, 1, 1, 1]),
        positions=torch.tensor([0, 1, 2, 4, 5]),  # the fourth image's label was -100
    )
    grouping = Grouping(["sea", "sea", "sea", "land", "sea", None], ["gull", "crow"], [], 0.1)
    seen = grouping.assign(seen)
    gull, crow = grouping.losses(seen, seen, torch.tensor([0, 0, 0, 1, 0]), needed=2)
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
    with pytest.warns(UserWarning, match="3 of 6 groups are too small.*'red' in 'fine'.* 24 imag"):
        fast = occamnets.speed_up(
            PatternNet(), batched(images, labels), max_group_drop=0.05, **options
        )
    assert (fast(images[hard]).logits.argmax(dim=1) == labels[hard]).double().mean() > 0.9
    assert fast.report.speedup > 2
    assert sum(each.images for each in fast.report.groups) == fast.report.held_out_images
    assert "5 lost in any group that is not too small" in " ".join(str(fast.report).split())
    assert as_record(type(fast.report), asdict(fast.report)) == fast.report


@pytest.mark.parametrize("search", [occamnets.calibrate, occamnets.speed_up])
@pytest.mark.parametrize(
    ("options", "shuffle", "message"),
    [
        ({"max_group_drop": 0.1}, False, "needs groups="),
        ({"max_group_drop": 0.1, "groups": [None] * 8}, False, "needs groups="),
        ({"max_group_drop": 2, "groups": [0] * 8}, False, "max_group_drop is a fraction"),
        ({"groups": [0] * 7}, False, "7 entries. Give one for each of the 8"),
        ({"groups": [0] * 8}, True, "no shuffle"),
        ({"classes": ["cat"]}, False, "the model's 5 logits"),
    ],
)
def test_bad_input(model, search, options, shuffle, message):
    loader = DataLoader(TensorDataset(torch.randn(8, 3, 32, 32)), 4, shuffle=shuffle)
    with pytest.raises(ValueError, match=message):
        search(model, loader, **options)
