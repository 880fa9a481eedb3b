"""An OccamNet in the loops that users already have, each with the real library."""

import copy
import io

import pytest
import timm
import torch
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from timm.data import Mixup
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.testing import assert_close

import occamnets
from occamnets import OccamLoss
from tests.helpers import CLASSES, gradient_holders, images, labels, stock, tiny_occamnet


def step(model, optimizer, criterion=None, seed=0, **arguments):
    optimizer.zero_grad()
    (criterion or OccamLoss())(model(images(seed=seed)), labels(seed=seed), **arguments).backward()
    optimizer.step()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gate_logit", [-50, 50])
def test_autocast_stays_finite_with_saturated_gates(model, dtype, gate_logit):
    for head in model.exits:
        nn.init.constant_(head.gate[-1].bias, gate_logit)
    with torch.autocast("cpu", dtype):
        output = model(images(4, 32))
        loss = OccamLoss()(output, labels(4))
    loss.backward()
    assert (output.logits.dtype, output.cam(0).dtype, loss.dtype) == (dtype, dtype, torch.float32)
    assert loss.isfinite()
    assert all(gradient.isfinite().all() for gradient in gradients(model).values())


def test_accumulated_gradients_add_up_with_a_last_batch_of_one_row(model):
    batches = list(zip(images(9).split(4), labels(9).split(4), strict=True))
    separate = [
        torch.autograd.grad(OccamLoss()(model(x), y), list(model.parameters())) for x, y in batches
    ]
    for x, y in batches:
        OccamLoss()(model(x), y).backward()
    assert_close(list(gradients(model).values()), list(map(sum, zip(*separate, strict=True))))


def test_timms_mixup_trains_every_part(model):
    batch, target = Mixup(mixup_alpha=1, cutmix_alpha=1, num_classes=CLASSES)(images(), labels())
    OccamLoss(weight=torch.arange(1.0, CLASSES + 1), tau_0=0.5)(model(batch), target).backward()
    assert gradient_holders(model) == set(gradients(model))


@pytest.mark.parametrize("indexed", [False, True])
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(indexed):
    def start():
        model = tiny_occamnet()
        return model, torch.optim.Adam(model.parameters(), 0.01), OccamLoss(tau_0=0.1)

    def train(parts, steps):
        for i in steps:
            step(*parts, seed=i % 2, index=torch.arange(8) + i % 2 * 8 if indexed else None)

    unbroken, resumed, file = start(), start(), io.BytesIO()
    train(unbroken, range(4))
    torch.save([part.state_dict() for part in unbroken], file)
    file.seek(0)
    for part, state in zip(resumed, torch.load(file), strict=True):
        part.load_state_dict(state)
    train(unbroken, range(4, 8))
    train(resumed, range(4, 8))
    assert_close(resumed[0].state_dict(), unbroken[0].state_dict(), rtol=0, atol=0)


def test_averaged_copies_run_their_own_weights(model):
    before = copy.deepcopy(model)
    ema, averaged = ModelEmaV3(model, decay=0.5), AveragedModel(model, use_buffers=True)
    averaged.update_parameters(model)
    step(model, torch.optim.SGD(model.parameters(), 0.1))
    ema.update(model)
    averaged.update_parameters(model)
    for key, value in before.state_dict().items():
        value.copy_((value + model.state_dict()[key]) / 2)
    expected = before.eval()(images())
    assert_close(ema(images()), expected)
    assert_close(occamnets.EarlyExit(averaged.module)(images()).logits, expected)
    update_bn([images()], averaged)
    assert not torch.allclose(averaged.eval()(images()), expected)


@pytest.mark.parametrize("layer_decay", [None, 0.5])
def test_timms_optimiser_factory_treats_the_backbone_as_before(layer_decay):
    def settings(model):
        optimizer = create_optimizer_v2(model, "adamw", weight_decay=0.1, layer_decay=layer_decay)
        groups = {p: group for group in optimizer.param_groups for p in group["params"]}
        return {
            name: (groups[p]["weight_decay"], groups[p].get("lr_scale", 1))
            for name, p in model.named_parameters()
        }

    original = stock("test_vit")
    before, after = settings(original), settings(occamnets.wrap(original))
    assert after["backbone.pos_embed"][0] == 0
    for name, values in after.items():
        if name.startswith("backbone."):
            assert values == before[name.removeprefix("backbone.")]
        else:
            assert values[1] == 1


def test_layer_decay_on_a_backbone_that_is_not_timms(model):
    groups = create_optimizer_v2(model, "adamw", layer_decay=0.5).param_groups
    scales = {p: group["lr_scale"] for group in groups for p in group["params"]}
    first, last = model.backbone.conv1.weight, model.backbone.layer4[0].conv2.weight
    assert scales[first] < scales[last] < scales[model.exits[0].conv1.weight] == 1
    assert not hasattr(model, "pretrained_cfg")


def test_timm_finds_the_backbones_preprocessing():
    original = stock("test_vit")
    resolve = timm.data.resolve_model_data_config
    assert resolve(occamnets.wrap(original)) == resolve(original)


@pytest.mark.parametrize("mode_at_wrap", [False, True])
def test_drop_path_follows_later_train_and_eval(mode_at_wrap):
    model = occamnets.wrap(stock("test_vit", drop_path_rate=0.5).train(mode_at_wrap))
    batch = images(4, 160)
    assert not torch.equal(model.train()(batch).exit_logits, model(batch).exit_logits)
    assert torch.equal(model.eval()(batch), model(batch))


def test_grad_cam_sees_the_backbone(model):
    model.thresholds.fill_(2)
    with GradCAM(model, [model.backbone.layer2[0]]) as explain:
        maps = explain(images(2), [ClassifierOutputTarget(c) for c in (0, 1)])
        (gradient,) = explain.activations_and_grads.gradients
    assert maps.shape == (2, 48, 48)
    assert gradient.any()


def kept_for_backward(model):
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.manual_seed(0)  # for the classifier's dropout
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = OccamLoss()(model(images(8, 96)), labels())
    loss.backward()
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storages.values())


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("resnet10t", "before wrap"),
        ("rexnet_100", "before wrap"),
        ("resnet10t", "on the backbone"),
        ("torchvision/densenet121", "on the OccamNet"),
    ],
)
def test_gradient_checkpointing_saves_memory_and_changes_no_gradient(name, switch):
    def build(checkpointing):
        torch.manual_seed(0)
        backbone = stock(name)
        if switch == "before wrap":
            backbone.set_grad_checkpointing(checkpointing)
        model = occamnets.wrap(backbone, example_input=images(1, 64))
        if switch != "before wrap":
            (model if switch == "on the OccamNet" else model.backbone).set_grad_checkpointing(
                checkpointing
            )
        return model

    plain, checkpointed = build(False), build(True)
    assert kept_for_backward(checkpointed) < 0.4 * kept_for_backward(plain)
    assert_close(gradients(checkpointed), gradients(plain))
