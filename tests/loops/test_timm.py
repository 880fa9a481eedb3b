"""What timm's train.py asks of a model, beyond the loop in the docs."""

import pytest
import torch
from timm.models._hub import save_for_hf
from timm.optim import Adahessian
from timm.task import FeatureDistillationTask, LogitDistillationTask
from torch import nn
from torch.testing import assert_close

import occamnets
from tests.helpers import as_if_trained, images, labels, stock


def wrapped(original, **options):
    return occamnets.wrap(original, example_input=images(1), **options)


@pytest.mark.parametrize(("trained", "keep_head"), [(False, None), (True, None), (True, True)])
def test_the_classifier_that_is_initialised_is_the_one_that_answers(trained, keep_head):
    original = as_if_trained(stock("test_resnet"), images()) if trained else stock("test_resnet")
    model = wrapped(original, keep_head=keep_head).eval()
    with torch.no_grad():
        model.get_classifier().weight.mul_(0)
    nn.init.constant_(model.get_classifier().bias, -3)
    assert (model(images()) == -3).all()


def test_a_teacher_trains_the_last_exit_as_it_would_the_plain_model():
    original, teacher = stock("test_resnet"), stock("test_resnet")
    model = wrapped(original, keep_head=True)
    for student, criterion in ((original, nn.CrossEntropyLoss()), (model, occamnets.OccamLoss())):
        task = LogitDistillationTask(student, teacher, criterion, temperature=4.0)
        task(images(), labels())["loss"].backward()
    assert_close(model.get_classifier().weight.grad, original.fc.weight.grad)
    assert all(parameter.grad is not None for parameter in model.parameters())
    with pytest.raises(AttributeError, match="has no 'forward_features'"):
        FeatureDistillationTask(model, teacher, criterion)(images(), labels())


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_second_order_optimiser_steps(model):
    optimizer, before = Adahessian(model.parameters()), model.get_classifier().weight.clone()
    occamnets.OccamLoss()(model(images()), labels()).backward(create_graph=True)
    optimizer.step()
    assert not model.get_classifier().weight.equal(before)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_save_for_hf_describes_the_backbone_and_holds_the_exits(tmp_path):
    original = stock("test_vit", img_size=48, depth=4)
    model = wrapped(original).eval()
    save_for_hf(original, plain := tmp_path / "plain")
    save_for_hf(model, ours := tmp_path / "wrapped")
    assert (ours / "config.json").read_text() == (plain / "config.json").read_text()
    again = wrapped(stock("test_vit", img_size=48, depth=4)).eval()
    again.load_state_dict(torch.load(ours / "pytorch_model.bin"))
    assert again(images()).equal(model(images()))
