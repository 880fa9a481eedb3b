"""Code that was written for a plain classifier reads an OccamNet's output, or is told why not."""

import copy
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import timm.loss
import timm.utils
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from torchmetrics.functional import accuracy

import occamnets
from occamnets import OccamLoss
from occamnets.evaluation import evaluate
from tests.helpers import CLASSES, LAYERS, gradient_holders, images, labels, tiny_resnet

READS = {
    "torch.max": lambda x: tuple(torch.max(x, 1)),
    "torch.max of data": lambda x: tuple(torch.max(x.data, 1)),
    "torch.argmax": lambda x: torch.argmax(input=x, dim=1),
    "F.softmax": lambda x: F.softmax(x, dim=1),
    "nn.Softmax": nn.Softmax(dim=1),
    "methods": lambda x: (*x.max(1), x.argmax(dim=1), *x.topk(2), x.softmax(-1)),
    "sizes": lambda x: (x.size(0), *x.shape, x.ndim),
    "numpy": lambda x: x.detach().cpu().numpy(),
    "timm": lambda x: timm.utils.accuracy(x, labels(), topk=(1, 3)),
    "torchmetrics": lambda x: accuracy(x, labels(), "multiclass", num_classes=CLASSES),
}
LOSSES = {
    "cross-entropy": nn.CrossEntropyLoss(),
    "NLL": lambda x, y: F.nll_loss(x.log_softmax(1), y),
    "timm": timm.loss.LabelSmoothingCrossEntropy(),
    "BCE": lambda x, y: nn.BCEWithLogitsLoss()(x, F.one_hot(y, CLASSES).float()),
    "MSE": lambda x, y: F.mse_loss(x, F.one_hot(y, CLASSES).float()),
    "temperature": lambda x, y: F.cross_entropy(x / 2, y),
    "by hand": lambda x, y: -x.softmax(1)[range(8), y].log().mean(),
    "in float32": lambda x, y: F.cross_entropy(x.float(), y),
}


@pytest.fixture(scope="module")
def output():
    return occamnets.wrap(tiny_resnet(), LAYERS, example_input=images(1))(images())


@pytest.mark.parametrize("read", READS)
def test_reading_the_output_reads_its_logits(output, read):
    assert_close(READS[read](output), READS[read](output.logits))


@pytest.mark.parametrize("loss", LOSSES)
def test_another_loss_names_ours(model, loss):
    output = model(images())
    with pytest.raises((TypeError, AttributeError, RuntimeError), match="OccamLoss"):
        LOSSES[loss](output, labels()).backward()


def test_the_output_is_still_a_tuple(output):
    logits, exit_logits, *_ = output
    assert (len(output), output[0] is logits, output[1] is exit_logits) == (7, True, True)
    assert type(copy.copy(output)) is occamnets.OccamOutput


def test_code_that_looks_for_auxiliary_logits_is_told_where_they_went(output):
    told = r"auxiliary classifiers.*criterion\(model\(images\)"
    with pytest.raises(ValueError, match=told):
        _logits, _aux2, _aux1 = output
    with pytest.raises(AttributeError, match=told):
        output.aux_logits1  # noqa: B018
    with pytest.raises(ValueError, match=told):
        OccamLoss()(output[1], labels())


def in_float32(value):
    """Rebuilds every container, and takes all else for a tensor, as fastai's `to_fp16` does."""
    if isinstance(value, dict):
        return {key: in_float32(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return type(value)([in_float32(each) for each in value])
    return value.float() if torch.is_floating_point(value) else value


def test_an_output_that_is_rebuilt_from_its_parts_trains_the_model(model, monkeypatch):
    ddp = SimpleNamespace(process_group=object(), _join_config=SimpleNamespace(enable=False))
    monkeypatch.setattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", ddp)
    groups = []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda _, group: groups.append(group))
    with torch.autocast("cpu", torch.bfloat16):
        output = model(images())
    rebuilt = in_float32(output)
    assert (type(rebuilt), rebuilt.logits.dtype) == (occamnets.OccamOutput, torch.float32)
    assert_close(rebuilt.exit_logits, output.exit_logits.float())
    OccamLoss()(rebuilt, labels()).backward()
    assert (model.exit_policy.steps, groups) == (1, [ddp.process_group])
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_the_loss_tells_skorch_and_fastai_that_it_takes_logits():
    criterion, logits = OccamLoss(), torch.tensor([[1.0, 3.0], [4.0, 1.0]]).log()
    assert isinstance(criterion, nn.CrossEntropyLoss)
    assert_close(criterion.activation(logits), torch.tensor([[0.25, 0.75], [0.8, 0.2]]))
    assert criterion.decodes(logits).tolist() == [1, 0]


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_reduction_that_is_set_on_the_loss_is_followed(output, reduction):
    weight, target, logits = torch.rand(CLASSES), labels(), output.logits.detach()
    target[0] = -100
    weighted, learned = OccamLoss(weight=weight), OccamLoss(tau_0=0.5).eval()
    mean = learned(output, target)
    weighted.reduction = learned.reduction = reduction
    expected = F.cross_entropy(logits, target, weight, reduction=reduction)
    assert_close(weighted(logits, target), expected)
    assert learned(output, target).shape == expected.shape
    assert_close(learned(output, target).sum() / 7, mean)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_loss_takes_cross_entropys_arguments_as_they_are(output, reduction):
    arguments, logits = (torch.rand(CLASSES), None, 2, None, reduction, 0.1), output.logits.detach()
    expected = nn.CrossEntropyLoss(*arguments)(input=logits, target=labels())
    assert_close(OccamLoss(*arguments)(input=logits, target=labels()), expected)
    assert OccamLoss(*arguments).eval()(output, labels()).shape == expected.shape
    with pytest.raises(ValueError, match="reduction must be"):
        OccamLoss(reduction="average")


def test_a_criterions_losses_for_each_class_are_averaged(output):
    criterion = OccamLoss(criterion=nn.BCEWithLogitsLoss(reduction="none")).eval()
    target, logits = F.one_hot(labels(), CLASSES).float(), output.logits.detach()
    assert_close(criterion(logits, target), nn.BCEWithLogitsLoss()(logits, target))
    assert criterion(output, target).isfinite()


def test_torchvisions_transfer_learning_loop(model):
    criterion, optimizer = OccamLoss(), torch.optim.Adam(model.parameters(), 0.01)
    right = {}
    for phase in ["train"] * 25 + ["val"]:
        model.train(phase == "train")
        optimizer.zero_grad()
        with torch.set_grad_enabled(phase == "train"):
            outputs = model(images(8, 32))
            _, predictions = torch.max(outputs, 1)
            loss = criterion(outputs, labels())
            if phase == "train":
                loss.backward()
                optimizer.step()
        right[phase] = int(torch.sum(predictions == labels().data))
    assert right["train"] == 8
    assert right["val"] == int((model(images(8, 32)).argmax(1) == labels()).sum())


@dataclass
class Result:
    features: torch.Tensor
    logits: torch.Tensor


class NamesItsLogits(nn.Module):
    def __init__(self, result):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)
        self.classifier, self.result = nn.Linear(4, CLASSES), result

    def forward(self, pixel_values, labels=None):
        if pixel_values.shape[1] != 3:
            raise ValueError("Give colour images.")
        if pixel_values.dtype != self.first.weight.dtype:
            pixel_values = pixel_values.to(self.first.weight.dtype)
        features = self.second(self.first(pixel_values)).mean(dim=(2, 3))
        return self.result(features=features, logits=self.classifier(features))


@pytest.mark.parametrize(
    "result",
    [dict, Result, namedtuple("Pair", "features logits"), lambda features, logits: (logits,)],
)
def test_a_classifier_is_kept_however_it_returns_its_logits(result):
    original = NamesItsLogits(result).eval()
    expected = original.classifier(original.second(original.first(images())).mean(dim=(2, 3)))
    for keep_head in (False, True):
        model = occamnets.wrap(original, ["first", "second"], keep_head=keep_head)
        assert model.num_classes == CLASSES
    assert torch.equal(model(images()), expected)
    with pytest.raises(AssertionError, match="images with 3 channels"):
        model(images(channels=1))
    assert evaluate(original, [(images(), expected.argmax(1))]).accuracy == 1


def test_a_call_in_hugging_faces_manner(model):
    assert isinstance(model(pixel_values=images()), occamnets.OccamOutput)
    answer, expected = model.eval()(pixel_values=images()), model(images())
    assert torch.equal(answer, expected)
    assert torch.equal(answer.logits, expected)
    assert_close(occamnets.EarlyExit(model)(pixel_values=images()).logits, expected)
    loss = model(pixel_values=images(), labels=labels()).loss
    assert_close(loss, nn.functional.cross_entropy(expected, labels()))
    with pytest.raises(TypeError, match="images once"):
        model()


@pytest.mark.parametrize("family", ["ResNet", "ConvNext", "ViT"])
def test_hugging_faces_own_classifiers(family, tmp_path):
    sizes = {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "embedding_size": 8}
    if family == "ViT":
        sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 4}
    config = getattr(transformers, f"{family}Config")(num_labels=CLASSES, image_size=64, **sizes)
    original = getattr(transformers, f"{family}ForImageClassification")(config).eval()
    batch = images(8, 64)
    model = occamnets.wrap(original, keep_head=True, example_input=batch)
    model.thresholds.fill_(2)
    assert torch.equal(model(pixel_values=batch).logits, original(pixel_values=batch).logits)
    occamnets.save(model, tmp_path)
    assert torch.equal(occamnets.load(tmp_path)(batch), model(batch))
    assert torch.equal(occamnets.load(tmp_path, backbone=original)(batch), model(batch))
    OccamLoss()(model.train()(pixel_values=batch), labels()).backward()
    assert {"backbone", "exits"} == {name.split(".")[0] for name in gradient_holders(model)}


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def ending_in(ending):
    original = tiny_resnet()
    original.fc = nn.Sequential(original.fc, ending)
    return original


@pytest.mark.parametrize(
    ("ending", "name"),
    [
        (nn.Sigmoid(), "sigmoid"),
        (nn.Softmax(dim=1), "softmax"),
        (nn.LogSoftmax(dim=1), "log_softmax"),
        (Applies(lambda x: x.sigmoid_().clamp(min=1e-6).flatten(1)), "sigmoid"),
    ],
)
def test_what_follows_the_logits_is_not_lost_in_silence(ending, name):
    options = {"exits": LAYERS, "example_input": images(1)}
    with pytest.warns(UserWarning, match=f"ends in a {name}, which is dropped"):
        occamnets.wrap(ending_in(ending), **options)
    told = pytest.warns(UserWarning, match="the new exits lack")
    refused = pytest.raises(ValueError, match=f"returns probabilities, from a {name}")
    with told if name == "log_softmax" else refused:
        occamnets.wrap(ending_in(ending), keep_head=True, **options)


def test_a_sigmoid_inside_the_classifier_is_no_ending():
    original = ending_in(nn.Sequential(nn.Sigmoid(), nn.Linear(CLASSES, 3)))
    assert occamnets.wrap(original, LAYERS, example_input=images(1)).num_classes == 3
