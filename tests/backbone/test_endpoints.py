import pytest
import torch
from torch import nn

import occamnets
from tests.helpers import LAYERS, images, stock, tiny_resnet


def test_resnet18_has_its_known_channels_strides_and_costs():
    found = {e.name: e for e in occamnets.endpoints(stock("resnet18"))}
    assert [(found[n].channels, found[n].stride) for n in LAYERS] == [
        (64, 4),
        (128, 8),
        (256, 16),
        (512, 32),
    ]
    stem, layer1, later = 3 * 64 * 49 * 112**2, 4 * 64 * 64 * 9 * 56**2, 411_041_792
    total = stem + layer1 + 3 * later
    expected = [(stem + layer1 + i * later) / total for i in range(4)]
    assert [found[name].cost for name in LAYERS] == pytest.approx(expected)
    assert not {"layer1.0.conv1", "layer2.0.downsample", "global_pool", "fc"} & set(found)


@pytest.mark.filterwarnings("ignore:.*verrid")
def test_a_transformer_has_the_same_costs_with_the_operators_of_apples_mps(monkeypatch):
    """There `linear` has a kernel of its own, and attention another name."""
    model, attention = stock("test_vit"), torch.ops.aten._scaled_dot_product_attention_math_for_mps
    expected = occamnets.endpoints(model)
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        kernels.impl("linear", lambda x, weight, bias: x @ weight.T + bias, "CPU")
        kernels.impl(attention.default, lambda q, k, v: (v.clone(), q @ k.mT), "CPU")
        monkeypatch.setattr(
            nn.functional, "scaled_dot_product_attention", lambda *qkv, **_: attention(*qkv)[0]
        )
        assert occamnets.endpoints(model) == expected
        assert len(occamnets.wrap(model).exits) == 4


def test_all_endpoints_can_be_exits_at_once():
    model = tiny_resnet()
    names = [endpoint.name for endpoint in occamnets.endpoints(model, images(1))]
    assert occamnets.wrap(model, names, example_input=images(1)).exit_names == names


def test_layout_is_found_where_channels_equal_height_and_width():
    for name, stage, size in (("resnet18", "layer1", 256), ("mambaout_femto", "stages.0", 192)):
        model = occamnets.wrap(stock(name), example_input=torch.empty(1, 3, size, size))
        assert model.exit_names[0] == stage
        assert model(images(2, 64, 96)).cam(0).shape[2:] == (16, 24)


def test_a_map_of_one_cell_is_still_an_endpoint():
    assert occamnets.wrap(stock("resnet18"), example_input=images(1, 32)).exit_names == LAYERS


def test_a_convolutional_classifier_is_no_endpoint():
    names = [endpoint.name for endpoint in occamnets.endpoints(stock("torchvision/squeezenet1_1"))]
    assert names[-1] == "features.12"


@pytest.mark.parametrize(
    ("exits", "message"),
    [
        (["layer1", "layr2"], "no module 'layr2'. Did you mean 'layer2'\\? occamnets.endpoints"),
        (["layer1", "layer2", "layer2"], "'layer2' is repeated"),
        (["layer3", "layer1"], r"out of order.*\['layer1', 'layer3'\]"),
        (["layer1.0.relu", "layer2"], "calls 'layer1.0.relu' more than once"),
        (["layer1", "fc"], "'fc' does not give a feature map"),
        (["layer1.0", "layer1"], "return the same tensor"),
        (["layer1"], "at least two exits"),
        ([], "at least two exits"),
        ("layer1", "at least two exits"),
    ],
)
def test_bad_exit_names(exits, message):
    with pytest.raises(ValueError, match=message):
        occamnets.wrap(tiny_resnet(), exits, example_input=images(1))


def test_a_model_with_nowhere_to_cut():
    with pytest.raises(ValueError, match="nowhere to cut"):
        occamnets.wrap(nn.Sequential(nn.Flatten(), nn.Linear(12, 3)), example_input=images(1, 2))


def test_an_unguessable_input_size_asks_for_an_example():
    layers = [nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(4 * 36, 3)]
    with pytest.raises(ValueError, match="example_input="):
        occamnets.wrap(nn.Sequential(*layers))
    assert occamnets.wrap(nn.Sequential(*layers), example_input=images(1, 10)).num_classes == 3
