import copy

import pytest
import torch
from torch import nn

import occamnets
from tests.helpers import LAYERS, as_if_trained, images, tiny_resnet


def test_exits_learn_the_classifiers_answers_and_nothing_else_changes():
    colors = torch.arange(96) % 3
    batch = 0.3 * images(96, 32) + 2 * torch.eye(3)[colors][:, :, None, None]
    trained = tiny_resnet()
    optimizer = torch.optim.Adam(trained.parameters(), 0.02)
    for _ in range(15):
        optimizer.zero_grad()
        nn.functional.cross_entropy(trained(batch), colors).backward()
        optimizer.step()
    expected = as_if_trained(trained, batch)(batch)
    assert expected.argmax(dim=1).equal(colors)

    model = occamnets.wrap(trained.train(), LAYERS, keep_head=True, example_input=batch)
    model.backbone.conv1.requires_grad_(False)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    wrong_labels = [(x, torch.zeros(16)) for x in batch[:64].split(16)]
    with torch.no_grad():
        losses = occamnets.distill(model, wrong_labels, epochs=10)

    assert losses[-1] < losses[0]
    assert all(module.training for module in model.modules())
    assert [n for n, p in model.named_parameters() if not p.requires_grad] == [
        "backbone.conv1.weight"
    ]
    changed = {key for key, value in model.state_dict().items() if not value.equal(before[key])}
    switches = ("margin", "focus", "strided")
    assert changed == {"image_size"} | {
        key for key in before if key.startswith("exits.") and not key.endswith(switches)
    }
    answers = model.eval().forward_exits(batch[64:]).exit_logits.argmax(dim=2)
    assert answers.equal(colors[64:, None].expand(-1, 4))


def test_bad_arguments(model):
    with pytest.raises(ValueError, match="keep_head=True"):
        occamnets.distill(model, [images()])
    model = occamnets.wrap(tiny_resnet(), LAYERS, keep_head=True, example_input=images(1))
    with pytest.raises(TypeError, match="DataLoader or a list"):
        occamnets.distill(model, iter([images()]))
    with pytest.raises(ValueError, match="at least one batch"):
        occamnets.distill(model, [])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="The loss became nan"):
        occamnets.distill(model, [images(), images() * torch.nan])
    torch.testing.assert_close(model.state_dict(), before)


def test_it_learns_the_same_whatever_the_caller_has_switched_on():
    model = occamnets.wrap(tiny_resnet(), LAYERS, keep_head=True, example_input=images(1))

    def losses(context):
        frozen = copy.deepcopy(model).requires_grad_(False)
        with context:
            return occamnets.distill(frozen, [images(4, 16)], epochs=4)

    assert losses(torch.autocast("cpu")) == losses(torch.autocast("cpu", cache_enabled=False))
    assert losses(torch.inference_mode()) == losses(torch.enable_grad())
