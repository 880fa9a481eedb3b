"""An edit after `wrap` takes effect, or is refused with the remedy."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.testing import assert_close

import occamnets
from occamnets import OccamLoss
from tests.helpers import (
    CLASSES,
    LAYERS,
    as_if_trained,
    gradient_holders,
    images,
    labels,
    stock,
    tiny_occamnet,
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
    with pytest.raises(ValueError, match="at least two classes"):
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
    OccamLoss(tau_0=0.5).terms(model.forward_exits(images()), labels())["gate"].backward()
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
