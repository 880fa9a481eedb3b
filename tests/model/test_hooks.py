import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import occamnets
from tests.helpers import gradient_holders, images, labels, tiny_occamnet


def reached_by(loss, model):
    model.zero_grad()
    loss.backward()
    return gradient_holders(model)


def gate_loss(model):
    return occamnets.OccamLoss(tau_0=0.5).terms(model(images()), labels())["gate"]


def test_the_gate_loss_reaches_only_the_gates(model):
    gates = {name for name, _ in model.named_parameters() if ".gate." in name}
    assert reached_by(gate_loss(model), model) == gates


def test_the_other_terms_reach_everything_but_the_gates(model):
    terms = occamnets.OccamLoss().terms(model(images()), labels())
    others = {name for name, _ in model.named_parameters() if ".gate." not in name}
    assert reached_by(terms["output"] + terms["cam"], model) == others


def test_exit_0s_loss_reaches_only_exit_0(model):
    output = model(images())
    without_0 = output._replace(
        exit_logits=torch.cat([output.exit_logits[:, :1], output.exit_logits[:, 1:].detach()], 1),
        gate_logits=torch.cat([output.gate_logits[:, :1], output.gate_logits[:, 1:].detach()], 1),
        **{
            field: (values[0], *(value.detach() for value in values[1:]))
            for field, values in list(output._asdict().items())[3:6]
        },
    )
    exit_0 = {name for name, _ in model.named_parameters() if name.startswith("exits.0.")}
    assert reached_by(occamnets.OccamLoss(tau_0=0.5)(without_0, labels()), model) == exit_0


def test_the_hooks_can_be_left_off():
    model = tiny_occamnet(detach_gates=False, detach_first_exit=False)
    assert model.stop_gradient_hooks == {}
    assert "backbone.conv1.weight" in reached_by(gate_loss(model), model)
    assert "backbone.conv1.weight" in reached_by(model(images()).exit_logits[:, 0].sum(), model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copys_handle_removes_only_the_copys_hook(model, duplicate):
    twin = duplicate(model)
    assert "exits.2.conv1.weight" not in reached_by(gate_loss(twin), twin)
    twin.stop_gradient_hooks["exits.2.gate"].remove()
    assert "exits.2.conv1.weight" in reached_by(gate_loss(twin), twin)
    assert "exits.2.conv1.weight" not in reached_by(gate_loss(model), model)


@pytest.mark.parametrize("exit", [1, 2, 3])
def test_in_eval_mode_the_gradient_by_the_pixels_is_the_true_one(exit):
    model = tiny_occamnet(keep_head=True)
    model.detach_early_exits(True)
    occamnets.stop_gradient(model.backbone.layer1)
    unhooked = tiny_occamnet(keep_head=True, detach_gates=False, detach_first_exit=False)
    model.thresholds[exit] = 0
    unhooked.load_state_dict(model.state_dict())
    batch = images().requires_grad_()

    def gradient(loss):
        return torch.autograd.grad(loss, batch)[0]

    expected = gradient(nn.functional.cross_entropy(unhooked.eval()(batch), labels()))
    assert expected.flatten(1).any(dim=1).all()
    assert_close(gradient(nn.functional.cross_entropy(model.eval()(batch), labels())), expected)
    assert_close(gradient(model(pixel_values=batch, labels=labels()).loss), expected)
    functional = torch.func.grad(lambda x: nn.functional.cross_entropy(model(x), labels()))
    assert_close(functional(images()), expected)


def test_a_part_that_is_in_eval_mode_while_the_model_trains_stays_detached(model):
    model.eval().train().exits.eval()
    assert "backbone.conv1.weight" not in reached_by(gate_loss(model), model)


def test_keyword_inputs_are_detached_too():
    module, (a, b) = nn.Bilinear(2, 2, 1), torch.ones(2, 2, requires_grad=True).unbind()
    occamnets.stop_gradient(module)
    gradients = torch.autograd.grad(module(a, input2=b), [a, b, module.weight], allow_unused=True)
    assert [gradient is None for gradient in gradients] == [True, True, False]
