"""Cutting a user's own module: it comes out right, or is refused with the reason."""

import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import occamnets
from tests.helpers import CLASSES, as_if_trained, images, labels, spread_over_exits

EXITS = ["a", "b", "c"]


def block(channels_in=8):
    return nn.Sequential(nn.Conv2d(channels_in, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Tanh())


class Net(nn.Module):
    """Each test overrides `features`."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = block(3), block(), block()
        self.fc = nn.Linear(8, CLASSES)

    def features(self, x):
        return self.c(self.b(self.a(x)))

    def forward(self, x, return_features=False):
        x = self.features(x)
        return x if return_features else self.fc(x.mean((2, 3)))


class LongSkip(Net):
    def features(self, x):
        a = self.a(x)
        return self.c(self.b(a) + a + x[:, :1])


class KeepsSizes(Net):
    def features(self, x):
        rows, shape = x.shape[0], x.shape
        ramp = torch.arange(shape[3], device=x.device) / shape[3]
        return self.c(self.b(self.a(x)).reshape(rows, 8, shape[2], -1) + ramp)


class OwnTensors(Net):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(8, 1, 1))
        self.unused = nn.Parameter(torch.ones(1))
        self.register_buffer("mean", torch.rand(3, 1, 1))

    def features(self, x):
        x = self.a(x - self.mean * torch.tensor([[[1.0]], [[2.0]], [[3.0]]]))
        return self.c(self.b(x * self.gain) * self.gain)


class InPlace(Net):
    def features(self, x):
        x = self.a(x)
        x.relu_()
        return self.c(F.relu(self.b(x), inplace=True))


class Remembers(Net):
    def features(self, x):
        assert x.dim() == x.ndim == 4
        self.last = self.a(x)
        return self.c(self.b(self.last))


class AuxiliaryHead(Net):
    def __init__(self):
        super().__init__()
        self.aux = nn.Conv2d(8, CLASSES, 3)

    def features(self, x):
        x = self.a(x)
        self.aux_logits = self.aux(x) if self.training else None
        return self.c(self.b(x))


@pytest.mark.parametrize(
    "kind", [Net, LongSkip, KeepsSizes, OwnTensors, InPlace, Remembers, AuxiliaryHead]
)
def test_the_last_exit_reads_the_models_own_features_and_rows_can_leave(kind):
    batch = images(6, 12, 20)
    original = as_if_trained(kind(), batch)
    with torch.no_grad():
        expected = original(batch, return_features=True)
    model = occamnets.wrap(original, EXITS, example_input=images(1, 16), keep_head=False)
    assert_close(model.forward_exits(batch).exit_logits[:, 2], model.exits[2](expected).logits)

    exits = spread_over_exits(model, batch)
    prediction = occamnets.EarlyExit(model)(batch)
    assert_close(prediction.exit, exits)
    assert_close(prediction.logits, model(batch))

    occamnets.OccamLoss()(model.double().train()(batch.double()), labels(6)).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []


def test_a_later_in_place_operation_does_not_change_what_an_exit_read():
    model = occamnets.wrap(InPlace(), EXITS, example_input=images(1, 8))
    read = []
    model.exits[1].register_forward_pre_hook(lambda module, args: read.append(args[0]))
    model(images(2, 8))
    assert read[0].min() < 0


def test_in_place_dropout_after_an_exit_trains():
    layers = [block(3), block(), nn.Dropout(inplace=True), block()]
    model = occamnets.wrap(nn.Sequential(*layers), ["0", "1", "3"], num_classes=CLASSES)
    occamnets.OccamLoss()(model(images(2, 8)), labels(2)).backward()
    assert model.exits[1].conv1.weight.grad.any()


class Drops(Net):
    def features(self, x):
        return self.c(F.dropout(self.b(self.a(x)), training=self.training))


class Holder(nn.Module):
    def __init__(self, method):
        super().__init__()
        self.inner, self.method = Drops(), method

    def forward(self, x):
        return getattr(self.inner, self.method)(x)


def is_random(model):
    return not torch.equal(*(model.forward_exits(images(2, 8)).exit_logits for _ in range(2)))


@pytest.mark.parametrize("method", ["__call__", "features"])
def test_functional_dropout_follows_its_own_modules_mode(method):
    exits = ["inner.a", "inner.c"]
    model = occamnets.wrap(Holder(method).eval(), exits, num_classes=2, example_input=images(1, 8))
    assert not is_random(model)
    assert is_random(model.train())
    model.backbone.inner.eval()
    assert not is_random(model)


def test_modules_traced_together_must_share_a_mode():
    original = nn.Sequential(Holder("features"), nn.Conv2d(8, 3, 1), Holder("features"))
    model = occamnets.wrap(
        original, ["0.inner.a", "2.inner.c"], num_classes=2, example_input=images(1, 8)
    )
    model.backbone[0].eval()
    with pytest.raises(RuntimeError, match="must all be in training mode"):
        model(images(2, 8))


def test_layers_under_no_grad_stay_frozen():
    class FrozenStart(Net):
        def features(self, x):
            with torch.no_grad():
                x = self.b(self.a(x))
            return self.c(x)

    model = occamnets.wrap(FrozenStart(), EXITS, example_input=images(1, 8))
    occamnets.OccamLoss()(model(images(2, 8)), labels(2)).backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == name.startswith(("backbone.a", "backbone.b"))


def test_a_train_method_may_name_the_dropped_classifier():
    class OnlyHeadTrains(Net):
        def train(self, mode=True):
            super().train(False).fc.train(mode)
            return self

    model = occamnets.wrap(OnlyHeadTrains(), EXITS, example_input=images(1, 8)).train()
    assert not model.backbone.a.training
    assert not any("fc" in key for key in model.state_dict())


def test_a_model_that_resizes_its_input():
    model = occamnets.wrap(nn.Sequential(nn.Upsample(16), Net()), example_input=images(1, 8))
    assert model(images(2, 40)).cam(0).shape == (2, CLASSES, 16, 16)


def test_a_pruned_model():
    original, batch = Net(), images(4, 8)
    prune.l1_unstructured(original.b[0], "weight", 0.5)
    model = occamnets.wrap(original, EXITS, example_input=batch)
    model(batch)
    assert_close(occamnets.EarlyExit(model)(batch).logits, model.eval()(batch))


def test_a_buffer_that_forward_reads_is_not_frozen_into_the_trace():
    model, batch = occamnets.wrap(OwnTensors().eval(), EXITS, example_input=images(1, 8)), images(2)
    before = model(batch)
    model.backbone.mean += 1
    assert not torch.allclose(model(batch), before)


class Branches(Net):
    def features(self, x):
        x = self.a(x)
        return self.c(self.b(x if x.sum() > 0 else -x))


class MixesRows(Net):
    def features(self, x):
        x = self.a(x)
        return self.c(self.b(x - x.mean(0)))


class SkipsAtRandom(Net):
    def features(self, x):
        x = self.a(x)
        return self.c(self.b(x * 2 if self.training and torch.rand(()) < 0.5 else x))


class AsksForType(Net):
    def features(self, x):
        x = self.a(x)
        return self.c(self.b(x * 2 if isinstance(x, torch.Tensor) else x))


class FlipsAtRandom(Net):
    def features(self, x):
        return super().features(x.flip(3) if self.training and random.random() < 0.5 else x)


class KeepsFloat32(Net):
    def features(self, x):
        with torch.autocast("cpu", enabled=False):
            x = self.a(x)
        return self.c(self.b(x))


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


class HasOwnBackward(Net):
    def features(self, x):
        return self.c(self.b(ReverseGradient.apply(self.a(x))))


class CountsSteps(OwnTensors):
    def features(self, x):
        if self.training:
            self.mean += 1
        return super().features(x)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Branches, r"control flow. See .*test_cut\.py, line"),
        (FlipsAtRandom, "random number"),
        (KeepsFloat32, "autocast"),
        (HasOwnBackward, "autograd.Function"),
        (CountsSteps, "assigns to the buffer 'mean'"),
        (MixesRows, "depend on the rest of its batch"),
        (SkipsAtRandom, "random number"),
        (AsksForType, "do not reproduce its own output"),
    ],
)
def test_what_cannot_be_cut_is_refused(kind, reason):
    with pytest.raises(ValueError, match=f"{kind.__name__} cannot be cut.*{reason}"):
        occamnets.wrap(kind(), EXITS, example_input=images(1, 8))


def test_a_hook_on_a_module_that_is_cut_sees_no_proxy_and_is_reported():
    original, seen = nn.Sequential(Net()), set()
    original[0].register_forward_hook(lambda module, args, output: seen.add(type(output)))
    with pytest.warns(UserWarning, match="Hooks on '0' will not fire"):
        occamnets.wrap(original, ["0.a", "0.c"], example_input=images(1, 8))
    assert seen == {torch.Tensor}


def test_another_thread_can_run_a_model_during_a_trace():
    bystander, batch, results = Net().eval(), images(2, 8), []

    class Interrupted(Net):
        def features(self, x):
            if isinstance(x, torch.fx.Proxy):
                thread = threading.Thread(target=lambda: results.append(bystander(batch)))
                thread.start()
                thread.join()
            return super().features(x)

    occamnets.wrap(Interrupted(), EXITS, example_input=batch)
    assert_close(results[0], bystander(batch))
