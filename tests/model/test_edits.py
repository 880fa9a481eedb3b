"""An edit after `wrap` takes effect, or is refused with the remedy."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor

import occamnets
from occamnets import OccamLoss
from occamnets.store.model import write_model
from tests.helpers import (
    CLASSES,
    LAYERS,
    as_if_trained,
    gradient_holders,
    images,
    labels,
    spread_over_exits,
    stock,
    tiny_occamnet,
    tiny_resnet,
)


def small_stock(**options):
    return occamnets.wrap(stock("test_resnet"), LAYERS, example_input=images(1), **options).eval()


@pytest.mark.parametrize("keep_head", [False, True])
def test_a_layer_that_would_never_be_called_is_refused(keep_head):
    model = tiny_occamnet(keep_head=keep_head)
    for edit in (setattr, nn.Module.set_submodule, nn.Module.register_module):
        with pytest.raises(AttributeError, match=r"never use model\.fc.*reset_classifier"):
            edit(model, "fc", nn.Linear(64, 2))
    with pytest.raises(AttributeError, match="reset_classifier"):
        _ = model.fc.in_features
    with pytest.raises(AttributeError, match=r"model\.backbone\.conv1"):
        model.conv1 = nn.Conv2d(1, 8, 3)
    assert not hasattr(model, "fc")
    model.criterion = OccamLoss()  # a name that the wrapped model did not use


def test_a_classifier_given_to_the_backbone_is_called_or_refused(model):
    model.backbone.fc = nn.Linear(64, 2)
    with pytest.raises(ValueError, match=r"backbone\.fc is never called.*reset_classifier"):
        model(images())
    kept = tiny_occamnet(keep_head=True)
    kept.backbone.fc = nn.Linear(64, 2)
    with pytest.raises(ValueError, match=r"give \[5, 5, 5, 2\] classes.*reset_classifier"):
        occamnets.EarlyExit(kept)


def widen_by_hand(model):
    for head in model.exits:
        head.classifier = nn.Linear(head.classifier.in_features, 9)
    model.num_classes = 9


@pytest.mark.parametrize(
    ("edit", "keep_head"),
    [
        (widen_by_hand, False),
        (lambda model: model.reset_classifier(9), False),
        (lambda model: model.reset_classifier(9), True),
    ],
)
def test_other_classes_reach_every_use(edit, keep_head, tmp_path):
    model = small_stock(keep_head=keep_head)
    edit(model)
    logits = model(images())
    assert (model.num_classes, logits.shape) == (9, (8, 9))
    assert_close(occamnets.EarlyExit(model)(images()).logits, logits)
    occamnets.save(model, tmp_path)
    assert_close(occamnets.load(tmp_path)(images()), logits)
    OccamLoss()(model.train()(images()), labels() + 4).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_class_count_alone_changes_nothing_and_says_so(model):
    with pytest.warns(UserWarning, match=r"reset_classifier\(2\)"):
        model.num_classes = 2
    assert model.eval()(images()).shape == (8, CLASSES)
    with pytest.raises(ValueError, match="at least one logit"):
        model.reset_classifier(0)


def test_swa_leaves_a_frozen_backbones_statistics_until_it_is_freed(model):
    as_if_trained(model, images()).freeze_backbone()
    averaged = AveragedModel(pickle.loads(pickle.dumps(model)))
    update_bn([images(seed=1)], averaged)
    assert_close(averaged.module.backbone.state_dict(), model.backbone.state_dict())
    assert not averaged.module.exits[1].norm.running_mean.equal(model.exits[1].norm.running_mean)

    update_bn([images(seed=1)], model.freeze_backbone(False))
    expected = model.backbone.conv1(images(seed=1)).mean(dim=(0, 2, 3))
    assert_close(model.backbone.bn1.running_mean, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:lightning")
def test_lightnings_swa_refills_a_frozen_backbones_statistics(model):
    from lightning.pytorch.callbacks import StochasticWeightAveraging

    swa, model.device = StochasticWeightAveraging(0.1), "cpu"
    swa.reset_batch_norm_and_save_state(as_if_trained(model, images()).freeze_backbone().train())
    for batch in images(16).split(8):
        model(batch)
    swa.reset_momenta()
    expected = model.backbone.conv1(images(16)).mean(dim=(0, 2, 3))
    assert_close(model.backbone.bn1.running_mean, expected)
    assert not model.train().backbone.bn1.training


def trained_by_the_gate_loss(model):
    model.zero_grad()
    OccamLoss(tau_0=0.5).terms(model.train()(images()), labels())["gate"].backward()
    return {name for name in gradient_holders(model) if ".gate." not in name}


@pytest.mark.parametrize(
    "replacement",
    [copy.deepcopy, lambda gate: nn.Sequential(*copy.deepcopy(gate))],
    ids=["copy", "without the hook"],
)
def test_a_replaced_gate_keeps_its_stop_gradient(replacement, tmp_path):
    model = small_stock()
    model.exits[1].gate = replacement(model.exits[1].gate)
    twin = copy.deepcopy(model)
    assert_close(occamnets.EarlyExit(model)(images()).logits, model(images()))
    occamnets.save(model, tmp_path)
    for each in (model, twin, occamnets.load(tmp_path)):
        assert not trained_by_the_gate_loss(each)
    model.stop_gradient_hooks["exits.1.gate"].remove()
    assert "exits.1.conv1.weight" in trained_by_the_gate_loss(model)


def test_a_handle_reaches_a_gate_in_a_wrapper_and_no_other(model):
    model.exits[1].gate = nn.Sequential(copy.deepcopy(model.exits[1].gate))
    for name in ("exits.0", "exits.1.gate", "exits.1.gate"):
        model.stop_gradient_hooks[name].remove()
    reached = trained_by_the_gate_loss(model)
    assert {name[:7] for name in reached if name.startswith("exits")} == {"exits.1"}


class LowRank(nn.Linear):
    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features)
        self.update = nn.Linear(layer.in_features, layer.out_features, bias=False)

    def forward(self, x):
        return super().forward(x) + self.update(x)


@pytest.mark.parametrize("edit", [LowRank, lambda layer: nn.Sequential(nn.Dropout(), layer)])
def test_class_maps_follow_an_adapted_classifier(edit):
    model = tiny_occamnet(keep_head=True)
    model.exits[1].classifier = edit(model.exits[1].classifier)
    model.backbone.fc = edit(model.backbone.fc)
    output = model.eval().forward_exits(images(8, 64, 96))
    for j in (1, 3):
        assert output.cam(j).shape[2:] == (64 >> j + 2, 96 >> j + 2)
        assert_close(output.cam(j).mean(dim=(2, 3)), output.exit_logits[:, j])
    assert_close(occamnets.EarlyExit(model)(images(8, 64, 96)).logits, output.logits)
    assert model(images(0)).shape == (0, CLASSES)


@pytest.mark.parametrize("cam_weight", [0, 1])
@pytest.mark.parametrize("name", ["exits.1.classifier", "backbone.fc"])
def test_hooks_that_take_each_images_gradient_see_all_of_it(name, cam_weight):
    """As Opacus's do."""
    model = tiny_occamnet(keep_head=True)
    plain, layer, inputs, each_image = copy.deepcopy(model), model.get_submodule(name), [], []
    layer.register_forward_hook(lambda _, args, output: inputs.append(args[0].detach()))
    layer.register_full_backward_hook(
        lambda _, __, out: each_image.append(torch.einsum("n...i,n...j->nij", out[0], inputs.pop()))
    )
    for each in (model, plain):
        OccamLoss(cam_weight=cam_weight)(each(images(8, 64)), labels()).backward()
    assert not inputs
    assert_close(sum(each_image).sum(dim=0), plain.get_submodule(name).weight.grad)
    assert_close(layer.weight.grad, plain.get_submodule(name).weight.grad)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compiled_and_parallel_blocks_are_saved_and_served_as_plain_ones(tmp_path):
    model = small_stock(keep_head=True)
    expected = model(images())
    model.backbone.layer2 = torch.compile(model.backbone.layer2, backend="eager")
    model.backbone.layer3[0] = nn.DataParallel(model.backbone.layer3[0])
    model.exits[3] = torch.compile(model.exits[3], backend="eager")
    occamnets.save(model, tmp_path)
    assert_close(occamnets.load(tmp_path)(images()), expected)
    assert_close(occamnets.EarlyExit(model)(images()).logits, expected)
    assert hasattr(model.backbone.layer2, "_orig_mod")


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("exits.1.gate", nn.Linear(32, 1)),
        ("exits.1.norm", nn.GroupNorm(4, 32)),
        ("projection", nn.Linear(2, 2)),
        ("backbone.projection", nn.Linear(2, 2)),
    ],
)
def test_save_writes_nothing_that_load_cannot_open(name, module, tmp_path):
    model = small_stock()
    model.set_submodule(name, module)
    with pytest.raises(ValueError, match=f"load could not open.*{name}.*state_dict"):
        occamnets.save(model, tmp_path / "saved")
    assert not any(tmp_path.iterdir())


def trained(name="test_resnet", **options):
    batch = images(4, 64)
    return occamnets.wrap(as_if_trained(stock(name), batch), example_input=batch, **options)


def pruned_twice(layer):
    prune.l1_unstructured(layer, "weight", 0.3)
    prune.random_unstructured(layer, "weight", 0.3)


def on_every_layer(edit, model):
    for layer in list(model.modules()):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            edit(layer)
    return model


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize(
    "edit",
    [
        pruned_twice,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_computed_weights_are_saved_as_plain_ones(edit, tmp_path):
    model = on_every_layer(edit, trained()).train()
    OccamLoss()(model(images()), labels()).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()  # after which a hook's `weight` is stale
    before = copy.deepcopy(model.state_dict())
    occamnets.save(model, tmp_path)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    expected = model.eval().forward_exits(images()).exit_logits
    assert_close(occamnets.load(tmp_path).forward_exits(images()).exit_logits, expected)


@pytest.mark.parametrize("merged", [True, False], ids=["today", "as released"])
def test_a_backbone_that_is_built_pruned_may_be_given_to_load(merged, tmp_path):
    def build():
        return on_every_layer(pruned_twice, stock("test_resnet"))

    model = occamnets.wrap(build(), LAYERS, example_input=images(1)).eval()
    if merged:
        occamnets.save(model, tmp_path)
    else:
        write_model(model, tmp_path, blueprint=None)
    loaded = occamnets.load(tmp_path, backbone=build())
    assert_close(loaded(images()), model(images()))
    assert prune.is_pruned(loaded) != merged


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize")
def test_a_quantised_model_is_served_and_not_saved(tmp_path):
    model = torch.ao.quantization.quantize_dynamic(small_stock(), {nn.Linear})
    assert model.num_classes == CLASSES
    assert_close(occamnets.EarlyExit(model)(images()).logits, model(images()), rtol=0, atol=0.01)
    with pytest.raises(ValueError, match=r"load could not open.*_packed_params.*state_dict"):
        occamnets.save(model, tmp_path)


@pytest.mark.parametrize("keep_head", [None, False, True])
@pytest.mark.parametrize("name", ["test_resnet", "test_byobnet"])
def test_the_remedy_for_resetting_the_backbones_classifier_works(name, keep_head, tmp_path):
    model = trained(name, keep_head=keep_head)
    with pytest.raises((AttributeError, ValueError), match=r"model\.reset_classifier"):  # noqa: PT012
        model.backbone.reset_classifier(3)
        model(images())
    model.reset_classifier(3)
    occamnets.save(model, tmp_path)
    assert model(images()).shape == (8, 3)
    assert_close(occamnets.load(tmp_path)(images()), model(images()))


@pytest.mark.parametrize(
    "use",
    [
        lambda backbone: backbone(images()),
        lambda backbone: backbone.fc.in_features,
        lambda backbone: backbone.fc[1],
        lambda backbone: backbone.fc.__setitem__(1, nn.Linear(2, 2)),
        lambda backbone: setattr(backbone.fc, "last", nn.Linear(2, 2)),
    ],
)
def test_a_dropped_layer_says_why_it_is_gone(model, use):
    with pytest.raises(AttributeError, match=r"wrap took this layer out.*reset_classifier"):
        use(pickle.loads(pickle.dumps(model)).backbone)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.backbone.blocks.append(nn.Dropout()), "blocks has 7 layers.*before"),
        (lambda m: m.backbone.blocks.pop(0), r"blocks\.5, which the stages call, is gone.*before"),
        (lambda m: setattr(m, "backbone", nn.DataParallel(m.backbone)), "inside a wrapper"),
        (lambda m: m.exits.pop(1), r"one head for each.*exits="),
    ],
)
def test_an_edit_that_the_stages_cannot_follow_is_refused(edit, message):
    model = occamnets.wrap(stock("test_vit", img_size=48), example_input=images(1))
    edit(model)
    with pytest.raises(ValueError, match=message):
        model.train()(images())


def test_a_stem_for_other_images_is_named_and_the_remedy_works(tmp_path):
    def make_gray(backbone):
        backbone.conv1 = nn.Conv2d(1, 8, 3, backbone.conv1.stride, 1)
        return backbone

    model, gray = tiny_occamnet().eval(), images(channels=1)
    make_gray(model.backbone)
    for use in (occamnets.EarlyExit, partial(occamnets.save, folder=tmp_path)):
        with pytest.raises(ValueError, match=r"shape \(3, 48, 48\).*before.*load_state_dict"):
            use(model)
    again = occamnets.wrap(make_gray(tiny_resnet()), LAYERS, example_input=gray)
    again.load_state_dict(model.state_dict())
    assert_close(occamnets.EarlyExit(again)(gray).logits, model(gray))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "use",
    [
        torch.jit.script,
        lambda model: torch.jit.script(nn.Sequential(model)),
        lambda model: torch.jit.trace(model.train(), images()),
        torch.fx.symbolic_trace,
        lambda model: create_feature_extractor(model, ["backbone.layer2"]),
    ],
)
def test_a_compiler_that_cannot_read_the_model_names_those_that_can(model, use):
    with pytest.raises(TypeError, match=r"torch\.export\.export or torch\.jit\.trace.*hook"):
        use(model.eval())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_routes_other_images_as_the_model_does(model):
    import onnxruntime

    spread_over_exits(as_if_trained(model, images(9)), images(9))
    example, file = images(9, seed=1), io.BytesIO()
    assert_close(torch.jit.trace(model, example[:2])(images(9)), model(images(9)))
    torch.onnx.export(model, (example,), file, input_names=["x"], dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    (logits,) = session.run(None, {"x": images(9).numpy()})
    assert_close(torch.from_numpy(logits), model(images(9)), rtol=1e-4, atol=1e-4)


def test_each_way_to_make_a_feature_extractor_gives_the_way_that_works():
    model = trained()
    with pytest.raises(TypeError, match="forward hook"):
        nn.Sequential(*list(model.children())[:-1])(images())
    with pytest.raises(ValueError, match="forward hook"):
        model.reset_classifier(0, "")
    with pytest.raises(AttributeError, match=r"model\.backbone\.forward_features"):
        model.forward_features(images())
    seen = []
    model.backbone.layer4.register_forward_hook(lambda *call: seen.append(call[2]))
    model(images())
    assert_close(seen[0], model.backbone.forward_features(images()))


@pytest.mark.parametrize("strict", [True, False])
def test_the_plain_models_weights_do_not_fail_to_load_in_silence(model, strict):
    with pytest.raises(RuntimeError, match="Load it into the plain model"):
        model.load_state_dict(tiny_resnet().state_dict(), strict=strict)
    assert model.load_state_dict({"thresholds": torch.ones(4)}, strict=False).missing_keys
