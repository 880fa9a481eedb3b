import pytest
import torch
from torch import nn
from torch.testing import assert_close

import occamnets
from tests.helpers import CLASSES, LAYERS, as_if_trained, images, labels, stock, tiny_resnet

BATCH = images(4, 64)


def kept(backbone, exits=None, **options):
    model = occamnets.wrap(backbone, exits, keep_head=True, example_input=BATCH, **options)
    model.thresholds.fill_(2)
    return model


@pytest.mark.parametrize(
    ("name", "arguments", "has_maps"),
    [
        ("test_resnet", {"drop_rate": 0.3}, True),
        ("test_convnext", {}, False),
        ("test_vit", {"img_size": 64, "drop_rate": 0.2}, False),
        ("torchvision/squeezenet1_1", {"dropout": 0.1}, False),
    ],
)
def test_it_answers_as_the_model_did_trains_and_is_saved(name, arguments, has_maps, tmp_path):
    backbone = as_if_trained(stock(name, **arguments), BATCH)
    model, expected = kept(backbone), backbone(BATCH)
    assert torch.equal(model(BATCH), expected)
    assert_close(occamnets.EarlyExit(model)(BATCH).logits, expected, rtol=1e-4, atol=1e-4)
    assert {f"backbone.{key}" for key in backbone.state_dict()} <= set(model.state_dict())
    occamnets.save(model, tmp_path)
    assert torch.equal(occamnets.load(tmp_path)(BATCH), expected)

    output = model.train()(BATCH)
    occamnets.OccamLoss()(output, labels(4)).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []
    if has_maps:
        output = model.eval().forward_exits(BATCH)
        assert_close(output.cam(-1).mean(dim=(2, 3)), output.exit_logits[:, -1])
    else:
        with pytest.raises(ValueError, match="has no class maps"):
            output.cam(-1)


def test_auxiliary_heads_are_dropped():
    backbone = stock("torchvision/googlenet").eval()
    model = kept(backbone, ["conv2", "inception4b", "inception5b"])
    assert torch.equal(model(BATCH), backbone(BATCH))
    assert not any("aux" in key for key in model.state_dict())
    assert model.train()(BATCH).exit_logits.shape == (4, 3, CLASSES)


def test_an_in_place_classifier_does_not_change_what_the_gate_read():
    tail = [nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, CLASSES)]
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), *tail).eval()
    output = kept(backbone, ["0", "1"]).forward_exits(BATCH)
    assert torch.equal(output.features[-1], backbone[:2](BATCH))
    assert torch.equal(output.logits, backbone(BATCH))


class Squeezes(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)
        self.fc = nn.Linear(4, CLASSES)

    def forward(self, x):
        return self.fc(input=self.second(self.first(x)).mean((2, 3), keepdim=True).squeeze())


def test_a_classifier_that_squeezes_serves_one_image():
    backbone = Squeezes()
    router = occamnets.EarlyExit(kept(backbone, ["first", "second"]))
    assert_close(router(BATCH[:1]).logits, backbone(BATCH)[:1])


def test_the_layers_after_the_last_name_are_kept_too():
    backbone = tiny_resnet().eval()
    model = kept(backbone, LAYERS[:3])
    assert len(model.exits) == 3
    assert torch.equal(model(BATCH), backbone(BATCH))


def test_the_classifiers_dropout_follows_the_mode():
    backbone = stock("test_resnet", drop_rate=0.5)
    model = kept(backbone).train()
    assert not torch.equal(*(model(BATCH).exit_logits[:, -1] for _ in range(2)))


def test_a_backbone_with_another_classifier_is_refused_at_load(tmp_path):
    def build(activation):
        backbone = tiny_resnet()
        backbone.fc = nn.Sequential(activation, backbone.fc)
        return backbone

    with pytest.warns(UserWarning, match="not a stock"):
        occamnets.save(kept(build(nn.Tanh()), LAYERS), tmp_path)
    with pytest.raises(ValueError, match="computes something else"):
        occamnets.load(tmp_path, backbone=build(nn.Sigmoid()))


def test_there_must_be_a_classifier_for_these_classes():
    with pytest.raises(ValueError, match="has 5 classes, not 3"):
        kept(tiny_resnet(), num_classes=3)
    with pytest.raises(ValueError, match="returns probabilities"):
        kept(nn.Sequential(tiny_resnet(), nn.Softmax(dim=1)))
    backbone = stock("test_resnet")
    backbone.reset_classifier(0)
    with pytest.raises(ValueError, match="no classifier to keep"):
        kept(backbone)


def test_max_head_width_caps_the_heads_and_is_saved(tmp_path):
    occamnets.save(occamnets.wrap(stock("test_resnet"), max_head_width=12), tmp_path)
    assert [head.conv2.out_channels for head in occamnets.load(tmp_path).exits] == [12] * 4
