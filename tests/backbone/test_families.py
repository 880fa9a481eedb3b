"""One model of each family, with real numbers. `pytest -m every_family` runs the full list."""

import csv

import pytest
import torch
from torch.testing import assert_close

import occamnets
from occamnets._common.probe import record_example
from tests.helpers import SHARED, as_if_trained, images, labels, spread_over_exits, stock

# Model, image size, and exits.
TRAPS = {
    "one stride throughout": ("convmixer_768_32", 28, ["stem", "blocks.0", "blocks.1"]),
    "lists of branches": ("hrnet_w18_small", 64, ["layer1", "stage2", "stage3", "stage4"]),
    "a block asks if it has a list": ("selecsls42", 64, ["stem", "features.2.conv1", "head"]),
    "several tensors cross": ("selecsls42", 64, ["features.0", "features.2", "features.4"]),
    "two cells cross": ("nasnetalarge", 64, ["cell_stem_1", "cell_0", "cell_1"]),
    "graph follows the mode": ("ghostnet_050", 64, ["blocks.1", "blocks.4.0", "blocks.8"]),
    "in-place ReLU": (
        "torchvision/densenet121",
        64,
        ["features.norm0", "features.transition1.norm", "features.norm5"],
    ),
    "auxiliary heads": ("torchvision/googlenet", 64, ["conv2", "inception4b", "inception5a"]),
    "large auxiliary head": ("torchvision/inception_v3", 96, ["Mixed_5b", "Mixed_6e", "Mixed_7a"]),
    "channels last": ("mambaout_femto", 64, ["stem", "stages.1.blocks.0", "stages.2"]),
    "one size only": ("bat_resnext26ts", 256, ["stem", "stages.0.0", "stages.0"]),
    "space to depth": ("tresnet_m", 64, ["body.conv1", "body.layer1", "body.layer2.0"]),
    "convolutions in the classifier": ("vgg11", 32, ["features.3", "features.8", "features.13"]),
    "standardised weights": ("test_nfnet", 64, ["stages.0", "stages.1", "stages.3"]),
    "prefix tokens": ("deit_tiny_distilled_patch16_224", 224, ["blocks.0", "blocks.1", "blocks.2"]),
    "two sets of tokens": ("crossvit_tiny_240", 240, None),
    "windows": (
        "swin_tiny_patch4_window7_224",
        224,
        ["patch_embed", "layers.0.blocks.0", "layers.0"],
    ),
}
REFUSED = {
    "gemma4_vit_167m": "control flow",
    "hiera_tiny_224": "not in row order",
    "mobilenetv5_base": "control flow",
    "tnt_s_legacy_patch16_224": "one row for each image",
    "vit_tiny_patch16_dinov3_qkvb": "control flow",
}


def assert_trains_and_routes(backbone, exits, batch):
    model = occamnets.wrap(backbone, exits, example_input=batch)
    occamnets.OccamLoss()(model.train()(batch[:2]), labels(2)).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []
    model.zero_grad()

    expected = spread_over_exits(as_if_trained(model, batch), batch)
    prediction = occamnets.EarlyExit(model)(batch)
    assert_close(prediction.exit, expected)
    with torch.no_grad():
        assert_close(prediction.logits, model(batch), rtol=1e-3, atol=1e-4)
    return model


@pytest.mark.parametrize(("name", "size", "exits"), TRAPS.values(), ids=TRAPS)
def test_known_traps(name, size, exits):
    assert_trains_and_routes(stock(name), exits, images(3, size))


@pytest.mark.parametrize(
    "name", ["convmixer_768_32", "hrnet_w18_small", "vgg11", "torchvision/vgg11", "selecsls42"]
)
def test_default_exits_are_spread_by_cost(name):
    with torch.device("meta"):
        backbone = stock(name)
    found = {endpoint.name: endpoint for endpoint in occamnets.endpoints(backbone)}
    chosen = [found[exit] for exit in occamnets.wrap(backbone).exit_names]
    assert len(chosen) == 4
    assert chosen[0].cost <= 0.45
    assert chosen[1].cost <= 0.7
    assert chosen[3].cost == 1
    assert all(4 <= endpoint.stride <= 64 for endpoint in chosen)


@pytest.mark.parametrize("example", [None, images(1, 48, 80)], ids=["square", "wide"])
def test_patch_tokens_are_laid_on_their_grid_without_the_prefix(example):
    backbone = stock("test_vit", dynamic_img_size=True, reg_tokens=3)
    model, seen = occamnets.wrap(backbone, ["blocks.0", "blocks.1"], example_input=example), {}
    model.backbone.blocks[1].register_forward_hook(lambda m, args, out: seen.update(tokens=out))
    model.exits[1].register_forward_pre_hook(lambda m, args: seen.update(grid=args[0]))
    model(images(2, 48, 80))
    assert seen["grid"].shape == (2, 64, 3, 5)
    assert torch.equal(seen["grid"][:, :, 2, 1], seen["tokens"][:, 4 + 2 * 5 + 1])


def test_tokens_in_another_order_are_refused():
    with pytest.raises(ValueError, match="tokens are not in row order"):
        occamnets.wrap(stock("hiera_tiny_224"), ["blocks.0", "blocks.1"])


def test_the_last_exit_must_read_every_branch():
    with torch.device("meta"):
        backbone = stock("hrnet_w18_small")
    assert "incre_modules.0" not in [endpoint.name for endpoint in occamnets.endpoints(backbone)]
    with pytest.raises(ValueError, match="only some branches of 'stage4'"):
        occamnets.wrap(backbone, ["layer1", "incre_modules.0"])


def test_patch_dropout_is_refused():
    with pytest.raises(ValueError, match="patch_drop_rate=0"):
        occamnets.wrap(stock("test_vit", patch_drop_rate=0.5))


def every_family():
    table = SHARED / "backbones.tsv"
    rows = csv.DictReader(table.read_text().splitlines(), delimiter="\t") if table.exists() else []
    return [
        ("torchvision/" if row["source"] == "torchvision" else "") + row["model"] for row in rows
    ]


@pytest.mark.every_family
@pytest.mark.parametrize("name", every_family())
def test_every_family(name):
    backbone = stock(name)
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            occamnets.wrap(backbone)
        return
    # At 96 px Inception ends in one cell, and statistics over three values magnify rounding.
    batch = images(3, 160 if "inception_v" in name else 96)
    try:
        backbone.eval()(batch[:1])
    except (AssertionError, RuntimeError, ValueError):  # it takes only its own size
        batch = images(3, record_example(backbone, None).image_shape[1])
    assert_trains_and_routes(backbone, None, batch)
    names = [endpoint.name for endpoint in occamnets.endpoints(backbone, batch)]
    assert_trains_and_routes(backbone, [names[len(names) * i // 6] for i in (1, 2, 3)], batch)
