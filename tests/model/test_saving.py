import json
from itertools import groupby
from pathlib import Path

import pytest
import safetensors.torch
import torch
from timm.layers import convert_sync_batchnorm
from torch import nn
from torch.testing import assert_close

import occamnets
from occamnets.store.formats import CONFIG, read_weights
from tests.helpers import (
    LAYERS,
    as_if_trained,
    images,
    left_by_each_kill,
    spread_over_exits,
    stock,
    tiny_resnet,
)

SAVED_MODELS = Path(__file__).parent / "saved"
MAPS = Path("/proc/self/maps")


@pytest.fixture
def folder(tmp_path):
    occamnets.save(as_if_trained(occamnets.wrap(stock("test_resnet")), images()), tmp_path)
    return tmp_path


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnet10t", {"in_chans": 1, "output_stride": 16, "drop_path_rate": 0.2}),
        ("resnet10t", {"act_layer": "silu"}),
        ("test_efficientnet", {"drop_path_rate": 0.3, "drop_rate": 0.2}),
        ("test_vit", {"img_size": 64}),
        ("torchvision/regnet_y_400mf", {}),
        ("torchvision/googlenet", {"transform_input": True}),
    ],
)
def test_a_stock_model_loads_from_the_folder_alone(name, arguments, tmp_path):
    batch = images(6, 64, channels=arguments.get("in_chans", 3))
    model = occamnets.wrap(stock(name, **arguments), example_input=batch, wide_heads=True)
    spread_over_exits(as_if_trained(model, batch), batch)
    model.thresholds[1] = 0.75
    occamnets.save(model, tmp_path)
    loaded = occamnets.load(tmp_path)

    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["config.json", "model.safetensors", "run.json"]
    assert not any(module.training for module in loaded.modules())
    assert repr(loaded) == repr(model)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(loaded(batch), model(batch))


def swap_activation(model):
    model.layer2[0].act1 = nn.Tanh()


def change_stride(model):
    model.conv1[0].stride = (1, 1)


def change_momentum(model):
    model.bn1.momentum = 0.5


def patch_forward(model):
    model.act1.forward = lambda x: nn.functional.dropout(x.relu(), training=False)


def hook_changes_output(model):
    model.layer1.register_forward_hook(lambda module, args, output: output + 1)


def hook_clips(model):
    model.layer1.register_forward_hook(lambda module, args, output: output.clamp(max=6))


@pytest.mark.parametrize(
    "edit", [swap_activation, change_stride, change_momentum, patch_forward, hook_clips]
)
def test_an_edited_backbone_must_be_given(edit, tmp_path):
    def build():
        edit(backbone := stock("test_resnet"))
        return backbone

    model = occamnets.wrap(build()).eval()
    with pytest.warns(UserWarning, match="backbone="):
        occamnets.save(model, tmp_path)
    with pytest.raises(ValueError, match="backbone="):
        occamnets.load(tmp_path)
    assert_close(occamnets.load(tmp_path, backbone=build())(images()), model(images()))


@pytest.mark.parametrize("edit", [swap_activation, hook_changes_output])
def test_a_backbone_that_fits_but_computes_something_else_is_refused(edit, folder):
    edit(backbone := stock("test_resnet"))
    with pytest.raises(ValueError, match="computes something else"):
        occamnets.load(folder, backbone=backbone)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Negating(occamnets.OccamNet):
    def forward(self, images):
        return -super().forward(images)


def assign(path, **values):
    def edit(model):
        for name, value in values.items():
            setattr(model.get_submodule(path), name, value)

    return edit


def hook(path, change):
    return lambda model: model.get_submodule(path).register_forward_hook(lambda *c: change(c[2]))


@pytest.mark.parametrize(
    "edit",
    [
        assign("exits.1.gate", **{"1": nn.ReLU6()}),
        assign("exits.1.norm", eps=2e-5),
        assign("exits.0.conv1", padding_mode="replicate"),
        assign("exits.3.conv2", padding=(2, 2), dilation=(2, 2)),  # alike on the probe's 1x1 map
        assign("exits.2.classifier", __class__=Doubling),
        assign("exits.2.gate", forward=lambda pooled: pooled[:, :1]),
        assign("", __class__=Negating),
        hook("exits.1.gate", lambda logit: logit + 1e-3),
        hook("exits.1.conv1", lambda hidden: hidden.clamp(max=6)),
        hook("", lambda logits: logits.softmax(dim=1)),
    ],
)
def test_an_edit_that_load_would_lose_is_refused(edit, tmp_path):
    model = as_if_trained(occamnets.wrap(tiny_resnet(), example_input=images(1, 32)), images())
    model.set_gates(0.5, read_margin=False)
    edit(model)
    with pytest.raises(ValueError, match=r"load could not open.*state_dict"):
        occamnets.save(model, tmp_path / "saved")
    assert not any(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*not a stock")
def test_a_kept_classifiers_class_comes_from_the_backbone(tmp_path):
    backbone = as_if_trained(stock("test_resnet"), images())
    edited = occamnets.wrap(backbone, example_input=images(1))
    backbone.fc.__class__ = edited.exits[-1].classifier.__class__ = Doubling
    with pytest.raises(ValueError, match=r"exits\.3\.classifier"):
        occamnets.save(edited, tmp_path)
    occamnets.save(occamnets.wrap(backbone, example_input=images(1)), tmp_path)
    assert_close(occamnets.load(tmp_path, backbone=backbone)(images()), backbone(images()))


def test_what_changes_no_output_is_no_edit(tmp_path):
    model = occamnets.wrap(stock("test_resnet"), example_input=images(1)).eval()
    model.backbone.layer1.register_forward_hook(lambda *_: None)
    model.exits[1].register_forward_hook(lambda *_: None)
    model.exits[1].norm.momentum = None
    model.exits[2].compile(backend="eager")
    occamnets.save(model, tmp_path)
    with torch.compiler.set_stance("force_eager"):
        assert_close(occamnets.load(tmp_path)(images()), model(images()))


@pytest.mark.filterwarnings("ignore:.*not a stock")
def test_a_backbone_that_differs_only_at_an_early_exit_is_refused(tmp_path):
    def build(scale):
        backbone = tiny_resnet().eval()
        backbone.layer2.register_forward_hook(lambda *call: call[2] * scale)
        backbone.layer3.register_forward_pre_hook(lambda _, args: args[0] / scale)
        return backbone

    model = occamnets.wrap(build(2), LAYERS, example_input=images(1))
    occamnets.save(model, tmp_path)
    assert_close(occamnets.load(tmp_path, backbone=build(2))(images()), model(images()))
    with pytest.raises(ValueError, match="computes something else"):
        occamnets.load(tmp_path, backbone=build(1))


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_synchronised_batch_norm_is_still_stock(name, tmp_path):
    model = convert_sync_batchnorm(as_if_trained(occamnets.wrap(stock(name)), images())).eval()
    occamnets.save(model, tmp_path)
    assert_close(occamnets.load(tmp_path)(images()), model(images()))


def test_a_server_may_load_in_inference_mode(folder):
    with torch.inference_mode():
        logits = occamnets.EarlyExit(occamnets.load(folder))(images()).logits
    assert_close(logits, occamnets.load(folder)(images()))


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux's list of mapped files")
def test_nothing_that_was_read_stays_mapped(folder):
    """Windows cannot replace a mapped file."""
    state, model = read_weights(folder / "model.safetensors"), occamnets.load(folder)
    assert str(folder) not in MAPS.read_text()
    occamnets.save(model, folder)
    assert_close(occamnets.load(folder).state_dict(), state)


def test_the_wrong_backbone(folder):
    with pytest.raises(ValueError, match=r"do not fit the backbone|no module"):
        occamnets.load(folder, backbone=tiny_resnet())


def test_dtype_and_removed_hooks_are_kept_and_the_random_state_is_not_used(tmp_path):
    model = occamnets.wrap(stock("test_resnet")).to(
        torch.bfloat16, memory_format=torch.channels_last
    )
    model.stop_gradient_hooks["exits.1.gate"].remove()
    random_state = torch.get_rng_state()
    occamnets.save(model, tmp_path)
    loaded = occamnets.load(tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert [len(head.gate._forward_pre_hooks) for head in loaded.exits] == [1, 0, 1, 1]
    assert loaded.gradient_stops == model.gradient_stops


@pytest.mark.parametrize("version", range(1, CONFIG.version + 1))
def test_every_format_version_still_opens(version):
    folder = SAVED_MODELS / f"v{version}"
    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    model = occamnets.load(folder)
    output = model.forward_exits(expected.pop("images"))
    assert_close({name: getattr(output, name) for name in expected}, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"\xff" * 9]
)
def test_a_damaged_file_is_named(folder, name, damage):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        occamnets.load(folder)


def test_a_missing_file_is_named(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        occamnets.load(folder)


def test_a_newer_format(folder):
    edit_config(folder, format_version=CONFIG.version + 1)
    with pytest.raises(ValueError, match=r"newer occamnets.*Upgrade"):
        occamnets.load(folder)


@pytest.mark.parametrize(
    "blueprint",
    [
        {"library": "os", "name": "system", "arguments": {}},
        {"library": "timm", "name": "local-dir:resnet18", "arguments": {}},
        {"library": "timm", "name": "resnet18", "arguments": {"checkpoint_path": "other.pt"}},
    ],
)
def test_a_config_can_only_name_a_registered_model(folder, blueprint):
    edit_config(folder, backbone=blueprint)
    with pytest.raises(ValueError, match=r"cannot be built.*(has no model|not arguments)"):
        occamnets.load(folder)


def test_a_killed_save_leaves_the_old_model_or_the_new_one(tmp_path):
    folder, models = tmp_path / "model", [occamnets.occam_resnet18(n, width=8) for n in (2, 3)]
    occamnets.save(models[0], folder)
    kills = left_by_each_kill(folder, lambda: occamnets.save(models[1], folder))
    assert [n for n, _ in groupby(occamnets.load(left).num_classes for left in kills)] == [2, 3]


@pytest.mark.filterwarnings("ignore")
def test_wrapping_and_saving_move_no_quantisation_observer(tmp_path):
    backbone = tiny_resnet().eval()
    backbone.layer1.append(observer := torch.ao.quantization.MinMaxObserver())
    observer(torch.tensor([0.0, 0.01]))
    model = occamnets.wrap(backbone, example_input=images())
    occamnets.save(model, tmp_path)
    kept = (observer, model.backbone.layer1[-1])
    assert [float(each.max_val) for each in kept] == pytest.approx([0.01, 0.01])
