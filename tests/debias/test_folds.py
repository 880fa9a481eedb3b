"""Held-out figures that copies do not flatter, by either solver."""

import pytest
import torch
import torch.nn.functional as F

from occamnets import debias
from occamnets.debias import linear_probe
from occamnets.debias.linear_probe import FOLDS, Targets, find_originals, fit_probe


def targets_of(rows, labels, num_classes):
    return Targets.of(find_originals(rows, labels), labels, num_classes, seed=0)


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("copies", [2, 8])
def test_copies_share_a_fold_and_so_random_labels_stay_at_chance(copies, noise):
    rows = torch.randn(200, 256).repeat(copies, 1) + noise * torch.randn(200 * copies, 256)
    labels = (torch.arange(200) % 2).repeat(copies)
    folds = targets_of(rows, labels, 2).folds.view(copies, 200)
    assert (folds == folds[0]).all()
    assert folds[0].bincount().tolist() == [200 // FOLDS] * FOLDS
    found = debias.find_groups_from_arrays(rows, labels, rows)
    assert not found.likely
    assert found.deep_accuracy < 0.6


def test_a_balanced_set_that_repeats_training_images_is_not_flattered():
    rows, labels = torch.randn(200, 256), torch.arange(200) % 2
    balanced = rows.flip(0)[:150], labels.flip(0)[:150]
    result = debias.refit_from_arrays(rows, labels, ["a"] * 200, balanced=balanced)
    assert max(result.refitted.balanced, result.ordinary.balanced) < 0.62


@pytest.mark.parametrize("width", [1, 2, 3, 6, 16, 64])
def test_strangers_are_spread_over_the_folds_however_few_their_features(width):
    labels = torch.arange(1000) % 2
    folds = targets_of(torch.randn(1000, width) + labels[:, None], labels, 2).folds
    assert (FOLDS * labels + folds).bincount(minlength=2 * FOLDS).min() >= 50


@pytest.mark.parametrize("head_start", [0, 2])
def test_the_solver_for_many_classes_answers_nearly_as_the_regression(monkeypatch, head_start):
    labels, centres = torch.arange(3000) % 6, torch.randn(6, 12) * 0.5
    rows = 10 + (centres[labels] + torch.randn(3000, 12)) * torch.linspace(1, 2, 12)
    targets = targets_of(rows, labels, 7)  # one class has no images
    offsets = (head_start * F.one_hot(torch.zeros_like(labels), 7)).float()
    targets = Targets(labels, targets.weights, offsets, targets.folds)
    regression = fit_probe([rows], targets)
    monkeypatch.setattr(linear_probe, "_MOST_LOGITS", 0)
    quick = fit_probe(rows.split(700), targets)
    for ours, theirs in [(quick.held_out, regression.held_out), (quick(rows), regression(rows))]:
        assert (ours.argmax(dim=1) == theirs.argmax(dim=1)).float().mean() > 0.88
        assert ours.argmax(dim=1).max() == 5
    noise = fit_probe(
        [torch.randn(3000, 400)], Targets(labels, targets.weights, 0 * offsets, targets.folds)
    )
    assert (noise.held_out.argmax(dim=1) == labels).float().mean() < 0.2


def test_a_minority_with_a_strong_cue_is_not_taken_for_copies():
    rows = torch.randn(400, 128)
    rows[:30] = 3 + 0.3 * rows[:30]
    assert targets_of(rows, torch.arange(400) % 2, 2).folds[:30:2].bincount().max() <= 8


def test_many_copies_of_a_few_images_show_no_shortcut():
    labels = torch.arange(8) % 2
    rows = (torch.randn(8, 128) + 3 * labels[:, None]).repeat(25, 1)
    assert not debias.find_groups_from_arrays(rows, labels.repeat(25), rows).likely
