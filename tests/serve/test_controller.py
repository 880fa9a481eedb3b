"""On simulated passes, whose loss on unseen images is known."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Binomial

from occamnets._common.answers import NEVER, first_met
from occamnets.risk.control import RiskController, RiskTarget, shows_within
from occamnets.risk.observations import Observations, at_exits, difference_interval, share_interval
from occamnets.risk.thresholds import SHARES, Costs, Search

TIMES = torch.tensor([1.0, 2, 4, 8]).double()[:, None] * SHARES
COSTS = Costs(torch.zeros_like(TIMES), TIMES, plain=8)


def simulate(count, classes=2):
    """Each pass sees the original's margin through less noise than the one before."""
    margin = 3 + 2 * torch.randn(count, 1)
    margins = margin + torch.randn(count, 4) * torch.tensor([2.0, 1.2, 0.5, 0])
    labels = torch.randint(classes, (count,))
    answers = (labels[:, None] + (margins < 0)) % classes
    return Observations(margins.abs() / (1 + margins.abs()), answers, labels, torch.arange(count))


def perfect(count):
    seen = simulate(count)
    return seen._replace(answers=seen.answers[:, -1:].expand(-1, 4))


def choose(seen, floors=None, **targets):
    return RiskController(seen, COSTS, RiskTarget(**targets), floors).kept()[-1]


def lost(seen, thresholds):
    """For each image: 1, 0 or -1."""
    now = at_exits(seen.right, first_met(seen.probability, thresholds))
    return seen.right[:, -1].double() - now.double()


def seconds(seen, sets):
    return Search(seen.probability, seen.right, COSTS).tallies(sets).seconds


@pytest.mark.parametrize("confidence", [0.6, 0.8, 0.9, 0.95, 0.99])
def test_the_bound_errs_no_more_often_than_it_may(confidence):
    for images, limit in product((12, 60, 253, 850), (0.005, 0.01, 0.05, 0.2)):
        harmed = torch.arange(images + 1.0, dtype=torch.float64)
        helped = harmed[: images // 3 + 1, None]
        passes = shows_within(limit, confidence, harmed, helped, torch.tensor(images))
        for share in harmed.new_tensor([0, 0.001, 0.004, 0.015, 0.05]):  # helped, at the very limit
            rest = Binomial(images - helped, (share + limit) / (1 - share), validate_args=False)
            chance = (Binomial(images, share).log_prob(helped) + rest.log_prob(harmed)).exp()
            assert chance[passes & (harmed + helped <= images)].sum() <= 1 - confidence


def test_corrections_earn_credit():
    def most_harmed(helped):
        counts = torch.arange(99), torch.tensor(helped), torch.tensor(1000)
        return int(shows_within(0.01, 0.9, *counts).sum()) - 1

    assert [most_harmed(helped) for helped in (0, 6, 15)] == [5, 9, 17]  # the binomial test has 5


@pytest.mark.parametrize(("labelled", "images"), [(True, 300), (False, 300), (True, 1000)])
def test_the_default_promise_holds_in_nine_draws_of_ten(labelled, images):
    pool = simulate(20_000)
    pool = pool if labelled else pool._replace(labels=None)
    sets = torch.stack([choose(pool.take(torch.randperm(20_000)[:images])) for _ in range(40)])
    assert sum(lost(pool, each).mean() > 0.01 for each in sets) <= 4
    if images == 1000:
        search = Search(pool.probability, pool.right, COSTS)
        best = search.tallies(search.frontier())
        least = best.seconds[best.score >= pool.right[:, -1].sum() - 200].min()
        assert 8 - seconds(pool, sets).mean() >= 0.75 * (8 - least)


AS_CASCADE = Costs(TIMES, torch.zeros_like(TIMES), plain=8, restarts=(0, 1, 2, 3))


def test_the_test_starts_again_at_a_promising_single_step():
    """The third step loses nothing in all, but only through corrections where it is unsure."""
    seen = simulate(2000)
    answers = seen.labels[:, None].repeat(1, 4)
    answers[:, :2] = torch.randint(2, (2000, 2))
    by_gate = 300 + seen.probability[300:, 2].argsort()
    answers[by_gate[-24:], 2] = 1 - answers[by_gate[-24:], 2]
    answers[by_gate[:24], 3] = 1 - answers[by_gate[:24], 3]
    seen = seen._replace(answers=answers)
    assert seconds(seen, choose(seen)[None]) > 6
    chosen = RiskController(seen, AS_CASCADE, RiskTarget()).kept()[-1]
    assert seconds(seen, chosen[None]) <= 4


def test_the_promise_holds_with_a_second_start_just_over_the_limit():
    pool = simulate(20_000)._replace(labels=None)
    pool.answers[:, 2] = (pool.answers[:, 3] + (torch.arange(20_000) % 95 == 0)) % 2
    draws = (pool.take(torch.randperm(20_000)[:800]) for _ in range(40))
    sets = [RiskController(each, AS_CASCADE, RiskTarget()).kept()[-1] for each in draws]
    assert sum(lost(pool, each).mean() > 0.01 for each in sets) <= 4


def test_more_images_or_a_wider_limit_would_keep_faster_sets():
    controller = RiskController(seen := simulate(600), AS_CASCADE, RiskTarget())
    now, doubled, wider = (controller.kept(*each)[-1:] for each in [(0, 1), (0, 2), (0.01, 1)])
    assert max(seconds(seen, doubled), seconds(seen, wider)) < seconds(seen, now)


def test_both_targets_hold_together():
    pool = simulate(20_000)._replace(labels=None)
    sets = [choose(simulate(800), max_accuracy_drop=0.05, min_agreement=0.98) for _ in range(10)]
    assert 0.005 < torch.stack([lost(pool, each).mean() for each in sets]).mean() <= 0.02


def test_the_tested_images_answers_do_not_move_the_path():
    seen = simulate(1000)
    before = RiskController(seen, COSTS, RiskTarget())
    seen.answers[before.tested] = torch.randint(2, (850, 4))
    after = RiskController(seen, COSTS, RiskTarget())
    assert after.path.equal(before.path)
    assert len(after.kept()) < len(before.kept())


def test_images_that_only_fitted_can_still_refuse():
    seen = perfect(1000)._replace(labels=None)
    seen = seen._replace(answers=seen.answers.clone())
    seen.answers[:150, :3] = 1 - seen.answers[:150, :3]
    assert lost(seen, choose(seen)).mean() <= 0.01


@pytest.mark.parametrize(("targets", "needed"), [({}, 269), ({"confidence": 0.95}, 377)])
def test_a_perfect_pass_is_taken_from_the_stated_number_of_images(targets, needed):
    assert f"at least {needed} (" in RiskTarget(**targets).too_few(needed - 1)
    assert choose(perfect(needed), **targets)[0] == 0
    assert (choose(perfect(needed - 1), **targets) == NEVER).all()


def test_no_class_is_sacrificed_to_corrections_in_the_others():
    seen = perfect(2000)
    rare, corrected = torch.arange(2000) % 50 == 0, torch.arange(2000) % 20 == 1
    labels = seen.labels.where(~rare, 2)
    answers = labels[:, None].repeat(1, 4)
    answers[rare, :3], answers[corrected, 3] = 0, 3
    seen = seen._replace(answers=answers, labels=labels)
    assert lost(seen, choose(seen))[rare].sum() <= 3
    assert lost(seen, choose(seen, max_accuracy_drop=0.01, max_group_drop=0.99))[rare].sum() > 3


@pytest.mark.parametrize("labelled", [True, False])
def test_small_classes_are_tested_together(labelled):
    def draw(fooled):
        """Beside two large classes, ten have three images each."""
        seen = simulate(1530)
        places = torch.randperm(1530)[:30]
        seen.labels[places] = torch.arange(2, 12).repeat(3)
        seen.answers[places] = seen.labels[places, None]
        seen.answers[places[:fooled], :3] = 0  # in as many different classes
        return seen if labelled else seen._replace(labels=None), places

    for _ in range(3):
        seen, places = draw(fooled=5)
        assert lost(seen, choose(seen))[places].sum() == 0
    seen, _ = draw(fooled=0)
    assert seconds(seen, choose(seen)[None]) < 5


def test_classes_that_are_all_small_keep_the_speed_of_large_ones():
    seen = simulate(1000)
    apart = 2 * torch.arange(1000)
    single = seen._replace(labels=seen.labels + apart, answers=seen.answers + apart[:, None])
    assert choose(single).equal(choose(seen))


@pytest.mark.parametrize("sizes", [[10] * 400, [1] * 1500 + [20] * 20])
def test_the_promise_holds_for_sources_whose_images_go_wrong_together(sizes):
    pool, sizes = simulate(20_000)._replace(labels=None), torch.tensor(sizes)
    sets = []
    for _ in range(10):
        sources = torch.repeat_interleave(sizes[torch.randperm(len(sizes))])
        seen = simulate(len(sizes))._replace(labels=None).take(sources).by_source(sources)
        controller = RiskController(seen, COSTS, RiskTarget())
        assert sources[controller.tested.start - 1] < sources[controller.tested.start]
        sets.append(controller.kept()[-1])
    assert sum(lost(pool, each).mean() > 0.01 for each in sets) <= 1
    assert seconds(pool, torch.stack(sets)).mean() < 7


def test_a_large_source_weighs_as_much_as_its_images():
    """Ten of 1,000 sources are harmed, within the 5 points, but they hold 17% of the images."""
    seen, large = perfect(1000)._replace(labels=None), torch.arange(1000) % 100 == 99
    seen = seen._replace(answers=seen.answers.clone())
    seen.answers[large, :3] = 1 - seen.answers[large, :3]
    sources = torch.repeat_interleave(1 + 19 * large)
    seen = seen.take(sources).by_source(sources)
    assert lost(seen, choose(seen, max_accuracy_drop=0.05)).mean() <= 0.05


def test_max_group_drop_bounds_each_class():
    def draw(count):
        seen = simulate(count, classes=4)
        weak = (seen.labels == 3) & (torch.rand(count) < 0.3)
        seen.answers[weak, 0] = 0
        return seen

    pool, targets = draw(20_000), {"max_accuracy_drop": 0.2, "max_group_drop": 0.05}
    sets = torch.stack([choose(draw(1500), **targets) for _ in range(10)])
    assert sum(lost(pool, each)[pool.labels == 3].mean() > 0.05 for each in sets) <= 1
    assert seconds(pool, sets).mean() < 4


def test_floors_hold_unless_groups_show_each_class_both_ways():
    seen, floors = perfect(1000), torch.tensor([NEVER, NEVER, NEVER, 0])
    both_ways = 2 * seen.labels + torch.arange(1000) % 2
    too_few_against = 2 * seen.labels + (torch.arange(1000) % 50 == 0)
    for groups in (None, seen.labels, too_few_against):
        assert (choose(seen._replace(groups=groups), floors, max_accuracy_drop=0.05) == NEVER).all()
    seen = seen._replace(groups=both_ways, answers=seen.answers.clone())
    assert choose(seen, floors, max_accuracy_drop=0.05)[0] == 0
    seen.answers[(both_ways == 1) & (torch.rand(1000) < 0.15), :3] = 1
    assert lost(seen, choose(seen, floors, max_accuracy_drop=0.05))[both_ways == 1].mean() <= 0.05


def test_intervals_have_their_textbook_values():
    assert share_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert share_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert share_interval(0, 0) == (0, 1)


@given(st.integers(0, 50), st.integers(0, 50), st.integers(1, 500))
def test_an_interval_holds_its_estimate(harmed, helped, others):
    total = harmed + helped + others
    low, high = difference_interval(harmed, helped, total)
    assert -1 <= low < (harmed - helped) / total < high <= 1
