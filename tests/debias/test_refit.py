"""Finding a shortcut and refitting without it."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import occamnets
import occamnets.evaluation
from occamnets import debias
from occamnets.debias.linear_probe import FOLDS, Targets, find_originals, fit_probe
from tests.debias.layered import (
    CLASSES,
    CUES,
    SHIFTED,
    SHIFTED_CUES,
    TRAINING,
    Layered,
    accuracy,
    photos,
    wrapped,
)
from tests.helpers import images, stock


@pytest.fixture(scope="module")
def features():
    return debias.FrozenFeatures.of(Layered(), [TRAINING])


@pytest.fixture(scope="module")
def ordinary(features):
    return debias.refit(Layered(), features, strength=0)


def test_the_groups_are_the_cues():
    model = Layered().train()
    before = copy.deepcopy(model.state_dict())
    found = debias.find_groups(model, DataLoader(TensorDataset(*TRAINING), 64))
    assert (found.likely, found.layer) == (True, "second")
    assert found.groups.equal(CUES)
    assert found.against.equal(TRAINING[1] != CUES)
    assert found.counts[0, 1] == ((TRAINING[1] == 0) & (CUES == 1)).sum()
    assert found.assign([SHIFTED[0]]).equal(SHIFTED_CUES)
    assert "A shortcut is likely, in 3 of the 3 classes" in str(found)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_without_a_shortcut_nothing_is_adjusted():
    result = debias.refit(Layered(), [SHIFTED])
    assert (result.found.likely, result.adjusted) == (False, False)
    assert result.refitted == result.ordinary
    assert "No shortcut was found" in str(result)


@pytest.mark.parametrize(
    "build", [Layered, wrapped, lambda: wrapped(keep_head=True)], ids=["plain", "wrapped", "kept"]
)
def test_refit_removes_the_shortcut(build, ordinary):
    model = build()
    result = debias.refit(model, DataLoader(TensorDataset(*TRAINING), 200, shuffle=True))
    assert accuracy(model) > accuracy(ordinary.model) + 0.1
    assert result.refitted.against > result.ordinary.against + 0.1
    assert result.answer([SHIFTED]).classes.equal(model.eval()(SHIFTED[0]).argmax(dim=1))
    assert "All training images" in str(result)


@pytest.mark.parametrize(
    "groups",
    [
        CUES.numpy(),
        [f"cue {cue}" for cue in CUES],
        CLASSES * TRAINING[1] + CUES,
        (TRAINING[1] != CUES).long(),
    ],
    ids=["numbers", "names", "cells", "minority"],
)
def test_groups_in_each_usual_form(groups, features, ordinary):
    result = debias.refit(Layered(), features, groups=groups)
    assert (result.found, result.against_images) == (None, (TRAINING[1] != CUES).sum())
    assert accuracy(result.model) > accuracy(ordinary.model) + 0.1


def test_strength_trades_familiar_for_shifted(features):
    weak, strong = (debias.refit(Layered(), features, strength=s).refitted for s in (0.3, 1.5))
    assert weak.familiar > strong.familiar
    assert weak.against < strong.against


def test_a_balanced_set_serves_where_no_image_goes_against_the_cue():
    training, balanced = photos(300, 1.0)[0], photos(90, 1 / 3, seed=2)[0]
    alone = debias.refit(Layered(), [training], restyle=False)
    assert "A small balanced set would help" in str(alone)
    result = debias.refit(Layered(), [training], balanced=[balanced], restyle=False)
    assert accuracy(result.model) > accuracy(alone.model) + 0.2
    assert result.refitted.balanced > result.ordinary.balanced


@pytest.mark.parametrize("strength", [0, 1])
def test_an_exit_that_knows_only_the_shortcut_passes_images_on(strength):
    model = debias.refit(wrapped(), [TRAINING], strength=strength).model
    scores = occamnets.evaluation.evaluate(model, [SHIFTED])
    assert scores.exit_accuracy[1] < 0.45
    assert scores.accuracy >= scores.exit_accuracy[-1] - 0.01


@pytest.mark.filterwarnings("ignore:At these thresholds", "ignore:3 of the model")
def test_exits_that_may_take_a_shortcut_stay_shut_through_saving_and_calibrate(tmp_path):
    labels = torch.arange(320) % 2
    batches = [(images(320, 16) * 0.1 + 3 * labels[:, None, None, None], labels)]
    model = occamnets.wrap(stock("test_resnet"), example_input=batches[0][0])
    result = debias.refit(model, batches, restyle=False)
    assert result.found.likely
    assert result.exit_rates == (0, 0, 0, 1)
    occamnets.save(model, tmp_path)
    with pytest.warns(UserWarning, match="stay shut"):
        point = occamnets.calibrate(occamnets.load(tmp_path), batches, shallowest=True)
    assert point.exit_rates == (0, 0, 0, 1)


@pytest.mark.parametrize("keep_head", [False, True])
def test_a_refitted_occamnet_saves_routes_and_trains(keep_head, tmp_path):
    labels = torch.arange(300) % 2
    batch = images(300, 32) * 0.1 + 3 * labels[:, None, None, None]
    model = occamnets.wrap(stock("test_resnet"), example_input=batch, keep_head=keep_head)
    found = debias.find_groups(model, [(batch, labels)])
    innocent = replace(found, tied=torch.zeros_like(found.tied))
    with pytest.warns(UserWarning, match="3 of the model's 5 classes have no images"):
        result = debias.refit(model, [(batch, labels)], groups=innocent)
    assert result.exit_rates[1] > 0.5
    occamnets.save(model, tmp_path)
    prediction = occamnets.EarlyExit(occamnets.load(tmp_path))(batch)
    assert prediction.logits.argmax(dim=1).equal(labels)  # though the model has five classes
    assert prediction.exit.equal(result.answer([batch]).exits)
    for _ in range(2):  # the first step turns the learned gates on
        occamnets.OccamLoss(tau_0=0.5)(model.train()(batch), labels).backward()
    assert model.exits[1].gate.weight.grad.any()


def test_the_solver_reaches_the_optimum_and_holds_folds_out():
    rows, labels = torch.randn(60, 4) * torch.tensor([1, 3, 0.1, 0]) + 5, torch.arange(60) % 3
    targets = Targets.of(find_originals(torch.eye(60), labels), labels, 3, seed=0)
    fitted = fit_probe(rows.split(25), targets, [1e-2])
    # With a free bias, the optimum gives each class its share.
    shares = fitted(rows).softmax(dim=1).mean(dim=0)
    torch.testing.assert_close(shares, torch.full((3,), 1 / 3), atol=2e-3, rtol=0)
    assert targets.folds.bincount().tolist() == [60 // FOLDS] * FOLDS
    own = targets.folds == 0
    relabelled = Targets(labels.where(~own, 0), targets.weights, targets.offsets, targets.folds)
    again = fit_probe([rows], relabelled, [1e-2])
    torch.testing.assert_close(again.held_out[own], fitted.held_out[own], atol=0.02, rtol=0)
    assert (again.held_out[~own] - fitted.held_out[~own]).abs().max() > 0.2


def test_features_beyond_the_memory_limit_go_to_disk(features):
    batches = list(zip(*(each.split(64) for each in TRAINING), strict=True))
    spilled = debias.FrozenFeatures.of(Layered(), batches, memory_limit=20_000)
    assert not spilled.rows.untyped_storage().resizable()  # it is mapped from a file
    torch.testing.assert_close(spilled.rows, features.rows)
    assert debias.find_groups(Layered(), spilled).groups.equal(CUES)


def test_features_know_their_backbone_and_their_order(features):
    tuned = Layered()
    tuned.second.weight.data *= 1.1
    with pytest.raises(ValueError, match="another model's, or its backbone has changed"):
        debias.refit(tuned, features)
    shuffled = DataLoader(TensorDataset(*TRAINING), 200, shuffle=True)
    with pytest.raises(ValueError, match="no shuffle"):
        debias.refit(Layered(), debias.FrozenFeatures.of(Layered(), shuffled), groups=CUES)


def test_bad_input_is_refused_and_changes_nothing(features):
    model, shuffled = Layered(), DataLoader(TensorDataset(*TRAINING), 64, shuffle=True)
    before, few = model.fc.weight.clone(), TRAINING[0][:4]
    for message, batches, options in [
        ("strength must be 0 or more", features, {"strength": -1}),
        ("for each of the 600 images", features, {"groups": [0, 1]}),
        ("no shuffle", shuffled, {"groups": CUES}),
        ("needs a label", [few], {}),
        ("all of one class", [(few, [1, 1, 1, 1])], {}),
        ("out of range", [(few, [0, 1, 2, 3])], {}),
        ("NaN", [(few * torch.nan, [0, 1, 0, 1])], {}),
        ("no images", [], {}),
        ("other images", [SHIFTED], {"groups": debias.find_groups(model, features)}),
    ]:
        with pytest.raises(ValueError, match=message):
            debias.refit(model, batches, **options)
    assert model.fc.weight.equal(before)
    with pytest.raises(ValueError, match="another model's"):
        debias.refit(Layered(num_classes=4), features)
    with pytest.raises(ValueError, match=r"Refit occamnets\.wrap"):
        debias.refit(nn.Sequential(Layered(), nn.Softmax(dim=1)), [SHIFTED])
    with pytest.raises(ValueError, match="one of the early exits"):
        debias.find_groups(model, features, layer="deep")


@pytest.mark.parametrize("rare", [1, 9, 12, 30, 100])
def test_random_labels_hold_no_shortcut_at_any_balance(features, rare):
    for seed in range(4):
        order = torch.randperm(len(features.labels), generator=torch.Generator().manual_seed(seed))
        relabelled = replace(features, labels=(order < rare).long())
        assert not debias.find_groups(Layered(), relabelled).likely


def test_groups_that_no_class_leans_to_change_nothing(features):
    halves = torch.empty_like(features.labels)
    halves[features.labels.argsort()] = torch.arange(len(halves)) % 2
    result = debias.refit(Layered(), features, groups=halves)
    assert (result.adjusted, result.restyled) == (False, False)
    assert result.refitted.familiar == result.ordinary.familiar


@pytest.mark.parametrize("tau_0", [None, 0.5])
def test_a_model_trained_from_scratch_keeps_its_heads_and_their_accuracy(tau_0):
    """Only a convolution tells which way stripes run, and the heads have the only ones."""
    labels, sign = torch.arange(600) % CLASSES, torch.tensor([1.0, -1]).repeat(2)
    stripes = torch.stack([sign.expand(4, 4), sign.expand(4, 4).T, sign.outer(sign)])
    batch = 0.3 * stripes[labels, None] + torch.randn(600, 6, 4, 4)
    training, unseen = (batch[:300], labels[:300]), (batch[300:], labels[300:])
    model = occamnets.wrap(
        Layered(), ["first", "second", "third"], example_input=batch, min_head_width=8
    )
    optimizer = torch.optim.Adam(model.exits.parameters(), 0.02)
    criterion = occamnets.OccamLoss(tau_0=tau_0)
    for rows in torch.randint(300, (60, 64)):
        optimizer.zero_grad()
        criterion(model.train()(batch[rows]), labels[rows]).backward()
        optimizer.step()
    before, trained = occamnets.evaluation.evaluate(model, [training]), accuracy(model, unseen)
    result = debias.refit(model, [training])
    assert accuracy(model, unseen) >= trained - 0.01 > 0.8
    after = occamnets.evaluation.evaluate(model, [training])
    assert after.exit_rates == pytest.approx(before.exit_rates, abs=0.01)
    assert after.exit_rates[1] > 0.1
    assert result.answer([unseen]).classes.equal(model.eval()(unseen[0]).argmax(dim=1))
    with pytest.raises(ValueError, match="another model's"):
        debias.refit(model, replace(debias.FrozenFeatures.of(model, [unseen]), head_widths=()))


def test_features_from_an_older_pickle_are_refitted_without_focus(features):
    blocks = [*map(features.means_and_deviations, features.channels), features.classifier_input]
    older = debias.FrozenFeatures(torch.cat(blocks, dim=1), features.labels, features.channels, 3)
    result = debias.refit(wrapped(), older, restyle=False)
    assert (result.adjusted, result.focused) == (True, False)
