import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import occamnets
from tests.helpers import CLASSES, LAYERS, images, labels, stock, tiny_resnet


def test_the_argument_is_left_as_it_was():
    original = tiny_resnet()
    original.layer2.eval()
    original.layer3.register_forward_hook(lambda *_: None)
    state, modes = copy.deepcopy(original.state_dict()), [m.training for m in original.modules()]
    model = occamnets.wrap(original, example_input=images(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    occamnets.OccamLoss()(model(images()), labels()).backward()
    optimizer.step()
    assert_close(original.state_dict(), state, rtol=0, atol=0)
    assert [m.training for m in original.modules()] == modes
    assert sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in original.modules()) == 1


def test_weights_keep_their_keys_and_values_and_the_classifier_is_dropped():
    original = tiny_resnet()
    model = occamnets.wrap(original)
    kept = {f"backbone.{k}": v for k, v in original.state_dict().items() if not k.startswith("fc")}
    state = {k: v for k, v in model.state_dict().items() if k.startswith("backbone.")}
    assert_close(state, kept, rtol=0, atol=0)
    assert (model.exit_names, model.num_classes) == (LAYERS, CLASSES)
    assert model.thresholds.tolist() == [2.0] * 4


def test_dtype_modes_and_frozen_layers_carry_over():
    original = tiny_resnet().double()
    original.layer1.requires_grad_(False).eval()
    model = occamnets.wrap(original, example_input=images(1))
    assert {p.dtype for p in model.parameters()} == {torch.float64}
    assert (model.training, model.backbone.layer1.training) == (True, False)
    occamnets.OccamLoss()(model(images().double()), labels()).backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == name.startswith("backbone.layer1")
    assert not any(m.training for m in occamnets.wrap(original.eval()).modules())


def test_the_device_carries_over():
    model = occamnets.wrap(tiny_resnet().to("meta"))
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"meta"}


def test_layers_after_the_last_exit_are_dropped():
    model = occamnets.wrap(tiny_resnet(), ["layer1", "layer2.0.conv1"], example_input=images(1))
    assert list(dict(model.backbone.named_children()))[-1] == "layer2"
    assert list(dict(model.backbone.layer2[0].named_children())) == ["conv1"]


def test_head_widths():
    def widths(**options):
        model = occamnets.wrap(stock("resnet18"), example_input=images(1), **options)
        return [(head.conv1.out_channels, head.conv2.out_channels) for head in model.exits]

    assert widths() == [(32, 32), (32, 32), (64, 64), (128, 128)]
    assert widths(min_head_width=16, wide_heads=True) == [
        (16, 64),
        (32, 128),
        (64, 256),
        (128, 512),
    ]


def test_grayscale_is_guessed_and_sizes_may_change():
    model = occamnets.wrap(stock("resnet10t", in_chans=1))
    for height, width in ((64, 64), (40, 96)):
        assert model(images(2, height, width, channels=1)).logits.shape == (2, CLASSES)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_after_a_step_is_independent_and_traces_nothing(model, duplicate, monkeypatch):
    occamnets.OccamLoss()(model(images()), labels()).backward()
    monkeypatch.delattr(torch.fx.Tracer, "trace")
    twin = duplicate(model).eval()
    expected = model.eval()(images())
    nn.init.zeros_(model.backbone.conv1.weight)
    assert_close(twin(images()), expected, rtol=0, atol=0)


def test_wrapping_twice(model):
    for wrapped in (model, nn.Sequential(model)):
        with pytest.raises(ValueError, match="already wrapped"):
            occamnets.wrap(wrapped)


def test_no_class():
    with pytest.raises(ValueError, match="at least 1, not 0"):
        occamnets.wrap(tiny_resnet(), num_classes=0)


def test_features_returned_beside_the_logits_are_not_taken_for_classes():
    class AlsoFeatures(nn.Linear):
        def forward(self, x):
            return x, super().forward(x)

    original = tiny_resnet()
    original.fc = AlsoFeatures(64, CLASSES)
    with pytest.raises(ValueError, match="Pass num_classes="):
        occamnets.wrap(original)


def test_a_model_without_a_classifier_needs_a_class_count():
    headless = stock("resnet10t")
    headless.reset_classifier(0)
    with pytest.raises(ValueError, match="Pass num_classes="):
        occamnets.wrap(headless)
    assert occamnets.wrap(headless, num_classes=3).num_classes == 3


@pytest.mark.parametrize(
    ("argument", "message"),
    [("resnet18", "Build the model first"), (nn.DataParallel(nn.ReLU()), "Pass the plain model")],
)
def test_not_a_plain_model(argument, message):
    with pytest.raises(TypeError, match=message):
        occamnets.wrap(argument)


@pytest.mark.parametrize("has_skip", [False, True])
def test_a_last_head_takes_the_skip_connection_of_the_state_dict(has_skip, tmp_path):
    options = [{"keep_head": False}, {}]
    source = occamnets.wrap(stock("test_resnet"), **options[has_skip]).eval()
    model = occamnets.wrap(stock("test_resnet"), **options[not has_skip]).eval()
    parameters = list(model.parameters())
    model.load_state_dict(source.state_dict())
    assert model.exits[-1].classifier.in_features == 32 + 96 * has_skip
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    occamnets.save(model, tmp_path)
    for each in (model, occamnets.load(tmp_path)):
        assert each(images()).equal(source(images()))
