"""A trained model keeps its classifier, and trains as it would without exits."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import occamnets
from occamnets import OccamLoss
from occamnets._common.probe import classifier_of
from occamnets.backbone.survey import is_trained
from tests.helpers import (
    CLASSES,
    LAYERS,
    as_if_trained,
    gradient_holders,
    images,
    labels,
    stock,
    tiny_resnet,
    train,
)

BATCH = images()


def wrapped(model, **options):
    return occamnets.wrap(model, LAYERS, example_input=BATCH, **options)


@pytest.fixture
def original():
    return as_if_trained(tiny_resnet(), BATCH)


def without_norms():
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8, CLASSES))


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_nfnet", None])
def test_trained_weights_are_told_from_fresh_ones(name):
    model = stock(name) if name else without_norms()
    assert not is_trained(model)
    assert is_trained(train(model, nn.CrossEntropyLoss(), steps=3))


def test_a_trained_model_answers_as_it_did_and_a_fresh_one_gets_a_new_head(original):
    assert torch.equal(wrapped(original)(BATCH), original(BATCH))
    assert not wrapped(tiny_resnet()).cut.keeps_classifier
    assert not wrapped(original, keep_head=False).cut.keeps_classifier


def test_its_weights_train_bit_for_bit_as_without_exits(original):
    model = wrapped(original)
    for each, criterion in ((original, nn.CrossEntropyLoss()), (model, OccamLoss())):
        torch.manual_seed(0)
        train(each, criterion, steps=5)
    state = model.backbone.state_dict() | model.exits[-1].classifier.state_dict(prefix="fc.")
    assert_close(state, original.state_dict(), rtol=0, atol=0)


def test_a_classifier_that_gives_probabilities_is_not_kept(original):
    with pytest.warns(UserWarning, match="softmax"):
        model = occamnets.wrap(nn.Sequential(original, nn.Softmax(1)), example_input=BATCH)
    assert not model.cut.keeps_classifier


def test_other_classes_get_a_new_last_layer_that_trains_on_a_frozen_backbone(tmp_path):
    original = as_if_trained(stock("test_resnet"), BATCH)
    model = wrapped(original, num_classes=7).freeze_backbone().train()
    OccamLoss()(model(BATCH), labels()).backward()
    assert "exits.3.classifier.weight" in gradient_holders(model)
    assert not gradient_holders(model.backbone)
    occamnets.save(model, tmp_path)
    for loaded in (occamnets.load(tmp_path), occamnets.load(tmp_path, backbone=original)):
        assert torch.equal(loaded(BATCH), model.eval()(BATCH))
        assert loaded.gradient_stops == model.gradient_stops
        assert loaded.freeze_backbone().exits[-1].classifier.weight.requires_grad


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "torchvision/mobilenet_v3_small"])
def test_the_last_layer_trains_however_the_backbone_is_frozen(name, tmp_path):
    original = train(stock(name), nn.CrossEntropyLoss(), steps=2).requires_grad_(False).eval()
    model = occamnets.wrap(original, example_input=BATCH)
    assert_close(occamnets.EarlyExit(model)(BATCH).logits, original(BATCH), rtol=1e-3, atol=1e-4)
    model.backbone.requires_grad_(False)
    OccamLoss()(model.train()(BATCH), labels()).backward()
    torch.optim.SGD(model.exits.parameters(), 0.1).step()
    assert not model.exits[-1].classifier.weight.equal(classifier_of(original)[1].weight)
    model.reset_classifier(3)
    occamnets.save(model, tmp_path)
    assert torch.equal(occamnets.load(tmp_path)(BATCH), model.eval()(BATCH))


def test_a_layer_set_where_the_classifier_was_is_refused(original):
    model = wrapped(original)
    model.backbone.fc = nn.Linear(64, 7)
    with pytest.raises(ValueError, match="reset_classifier"):
        model(BATCH)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_trained_weights_load_into_a_model_built_without_any(name):
    trained = train(stock(name), nn.CrossEntropyLoss(), steps=2)
    model, empty = (
        occamnets.wrap(m, num_classes=7, example_input=BATCH) for m in (trained, stock(name))
    )
    empty = pickle.loads(pickle.dumps(empty))
    nn.Sequential(empty).load_state_dict(nn.Sequential(model).state_dict())
    assert list(empty.state_dict()) == list(model.state_dict())
    assert torch.equal(empty.eval()(BATCH), model.eval()(BATCH))
    assert empty.gradient_stops == model.gradient_stops


@pytest.mark.parametrize("saved_keeps", [False, True])
def test_a_run_resumes_with_its_optimiser_whichever_last_exit_it_had(original, saved_keeps):
    def optimizer_of(model):
        return torch.optim.AdamW(
            {"params": [p for p in part.parameters() if (p.ndim > 1) == decays], "lr": lr}
            for part, lr in ((model.backbone, 1e-4), (model.exits, 1e-3))
            for decays in (True, False)
        )

    def step(model, optimizer):
        optimizer.zero_grad()
        OccamLoss()(model.train()(BATCH), labels()).backward()
        optimizer.step()

    saved = wrapped(original if saved_keeps else tiny_resnet())
    resumed = wrapped(tiny_resnet() if saved_keeps else original)
    first, second = optimizer_of(saved), optimizer_of(resumed)
    step(saved, first)
    resumed.load_state_dict(saved.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    step(saved, first)
    step(resumed, second)
    unstrided = {key: torch.zeros(()) for key in resumed.state_dict() if key.endswith("strided")}
    assert_close(resumed.state_dict(), unstrided | saved.state_dict(), rtol=0, atol=0)


def test_a_last_exit_that_the_user_chose_stays(original):
    with pytest.raises(RuntimeError, match="Missing key"):
        wrapped(original, keep_head=False).load_state_dict(wrapped(original).state_dict())
