"""Pooling by each cell's activity, in a new classifier on a frozen backbone and after a refit."""

import copy

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import occamnets
from occamnets import debias
from occamnets.model.head import cell_weights
from occamnets.model.wrap import use_linear_heads
from tests.helpers import images, stock

BATCH, LABELS = images(4, 64), torch.arange(4)


def pretrained():
    model = stock("test_resnet")
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.5, 1.5)
    model.reset_classifier(5)
    return model


def stepped(model):
    occamnets.OccamLoss()(model.train()(BATCH), LABELS).backward()
    return model.eval()


def focused_by_training():
    return stepped(occamnets.wrap(pretrained(), example_input=BATCH).freeze_backbone())


def focused_by_refit():
    model = occamnets.wrap(stock("test_resnet"), example_input=BATCH).eval()
    use_linear_heads(model)[-1].focus.fill_(4)
    return model


def test_weights_follow_activity_and_survive_dead_and_huge_maps():
    maps = torch.tensor([[1.0, 3], [0, 0], [6e4, 0]]).view(3, 1, 1, 2).half()
    assert_close(cell_weights(maps, 2).flatten(1), torch.tensor([[0.2, 1.8], [1, 1], [2, 0]]))
    assert cell_weights(maps, 0).eq(1).all()


def test_a_new_classifier_on_a_frozen_backbone_pools_by_activity():
    plain = pretrained().eval()
    model = stepped(occamnets.wrap(plain, example_input=BATCH).freeze_backbone())
    cells = plain.forward_features(BATCH).flatten(2)
    activity = cells.sum(dim=1, keepdim=True)
    assert_close(model(BATCH), plain.fc((cells * activity).sum(dim=2) / activity.sum(dim=2)))


@pytest.mark.parametrize("case", ["tuned", "trained classifier", "kept", "frozen later"])
def test_any_other_answers_as_the_plain_model(case):
    plain = pretrained().eval()
    plain.fc.weight.data *= 3 if case == "trained classifier" else 1
    model = occamnets.wrap(plain, example_input=BATCH, keep_head=case == "kept" or None)
    if case == "frozen later":
        stepped(model)
    stepped(model.freeze_backbone(case != "tuned"))
    assert model.exits[-1].focus == 0


@pytest.mark.parametrize("build", [focused_by_training, focused_by_refit])
def test_maps_routers_files_and_onnx_all_have_it(build, tmp_path):
    model = build()
    logits, unfocused = model(BATCH), copy.deepcopy(model)
    unfocused.exits[-1].focus.zero_()
    assert (unfocused(BATCH) - logits).abs().max() > 2e-3
    assert_close(model.forward_exits(BATCH).cam(-1).mean(dim=(2, 3)), logits)
    assert_close(occamnets.EarlyExit(model)(BATCH).logits, logits, atol=1e-4, rtol=0)
    occamnets.save(model, tmp_path)
    occamnets.export_onnx(occamnets.load(tmp_path), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    served = session.run(["logits"], {session.get_inputs()[0].name: BATCH.numpy()})[0]
    assert_close(torch.from_numpy(served), logits, atol=1e-4, rtol=0)
    model.load_state_dict(dict(model.named_parameters()), strict=False)
    assert model(BATCH).equal(logits)
    model.load_state_dict({k: v for k, v in model.state_dict().items() if "focus" not in k})
    assert model(BATCH).equal(unfocused(BATCH))


def scenes(count, following, seed):
    """A small, bright object tells the class. A dim ground, in the same channels, outvotes it."""
    draw, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 2
    places = labels.where(torch.rand(count, generator=draw) < following, 1 - labels)
    batch = torch.rand(count, 2, 1, 1, generator=draw) * torch.rand(
        count, 2, 16, 16, generator=draw
    )
    batch[torch.arange(count), places] += 0.6
    batch[torch.arange(count), labels, 3, 3] += 4
    return (batch, labels), places


def test_a_refit_focuses_where_a_ground_outvotes_the_object():
    layers = [nn.Conv2d(2, 2, 1, bias=False) for _ in range(2)]
    plain = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2))
    for layer in layers:
        nn.init.dirac_(layer.weight)
    (training, places), (shifted, _) = scenes(400, 0.9, 0), scenes(200, 0.5, 1)
    scores = []
    for model in (plain, occamnets.wrap(plain, ["0", "1"], example_input=shifted[0])):
        result = debias.refit(model, [training], groups=places, restyle=False)
        answers = model.eval()(shifted[0]).argmax(dim=1)
        assert result.answer([shifted]).classes.equal(answers)
        scores.append((result.focused, float((answers == shifted[1]).float().mean())))
    assert scores[0] < (False, 0.7)
    assert scores[1] > (True, 0.95)
