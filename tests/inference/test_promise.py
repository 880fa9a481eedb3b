"""On simulated passes, whose loss on unseen images is known."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from occamnets._common.intervals import difference_interval, share_interval
from occamnets.inference.search import frontier
from occamnets.inference.search.costs import SHARES, Costs
from occamnets.inference.search.frontier import Search
from occamnets.inference.search.observations import Observations
from occamnets.inference.search.promise import Promise
from occamnets.model.routing import first_met

TIMES = torch.tensor([1.0, 2, 4, 8]).double()[:, None] * SHARES
COSTS = Costs(torch.zeros_like(TIMES), TIMES, plain=8)


@pytest.fixture(autouse=True)
def _fewer_cuts(monkeypatch):
    monkeypatch.setattr(frontier, "_CUTS", 24)
    monkeypatch.setattr(frontier, "_BEAM", 32)


def simulate(count):
    """Two classes. Each pass sees the original's margin through less noise than the one before."""
    margin = 3 + 2 * torch.randn(count, 1)
    margins = margin + torch.randn(count, 4) * torch.tensor([2.0, 1.2, 0.5, 0])
    labels = torch.ones(count, dtype=torch.long)
    return Observations(
        margins.abs() / (1 + margins.abs()), (margins > 0).long(), labels, torch.arange(count)
    )


def losses_and_speed(promise, trials, images):
    unseen, found = simulate(40_000), []
    for _ in range(trials):
        thresholds = promise.choose(simulate(images), COSTS).thresholds
        exits = first_met(unseen.probability, thresholds)[:, None]
        drop = unseen.right[:, -1].double().mean() - unseen.right.gather(1, exits).double().mean()
        changed = 1 - unseen.agrees.gather(1, exits).double().mean()
        seconds = Search(unseen.probability, unseen.right, COSTS).tallies(thresholds[None]).seconds
        found.append([drop, changed, 8 / seconds[0]])
    return torch.tensor(found).T


def test_the_drop_holds_on_average():
    drop, _, speed = losses_and_speed(Promise(0.01), trials=20, images=800)
    assert 0.002 < drop.mean() <= 0.01
    assert speed.mean() > 2  # the best single pass that keeps it gives 2 at most


def test_both_targets_hold_together():
    drop, changed, _ = losses_and_speed(Promise(0.05, 0.98), trials=20, images=800)
    assert drop.mean() < changed.mean() <= 0.02
    assert changed.mean() > 0.01


def test_with_confidence_it_holds_in_nearly_every_trial():
    _, changed, speed = losses_and_speed(Promise(None, 0.97, 0.95), trials=20, images=800)
    # At a true rate of 5%, 20 trials give more than 5 less than once in a thousand.
    assert (changed > 0.03).sum() <= 5
    assert speed.mean() > 2


@pytest.mark.parametrize("promise", [Promise(0.02), Promise(0.05, confidence=0.9)])
def test_a_perfect_pass_is_taken_from_the_stated_number_of_images(promise):
    def takes_it(count):
        seen = simulate(count)
        seen = seen._replace(answers=seen.answers[:, -1:].expand(-1, 4))
        return promise.choose(seen, COSTS).thresholds[0] < 2

    assert takes_it(promise.images_needed)
    assert not takes_it(promise.images_needed - 1)


def test_intervals_have_their_textbook_values():
    assert share_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert share_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert share_interval(0, 0) == (0, 1)


@given(st.integers(0, 50), st.integers(0, 50), st.integers(1, 500))
def test_an_interval_holds_its_estimate(harmed, helped, others):
    total = harmed + helped + others
    low, high = difference_interval(harmed, helped, total)
    assert -1 <= low < (harmed - helped) / total < high <= 1
