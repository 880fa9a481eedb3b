"""A model with one logit answers yes or no, and keeps its `(B, 1)` output everywhere."""

import copy

import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import occamnets
from occamnets import OccamLoss, debias
from occamnets._common.probe import agree
from occamnets.backends.modules import StepModules
from occamnets.backends.step import Step
from occamnets.evaluation import evaluate
from occamnets.tune.teacher import Teacher
from tests.clocks import PricedStages, using
from tests.helpers import as_if_trained, images
from tests.loss.outputs import output_of, random_output
from tests.serve.patterns import PatternNet, Tinted, batched, colours, patterns

YES = torch.tensor([0, 1, 1, 0, 1, 0, 0, 1])
FORMS = [YES, YES.float(), YES[:, None], YES[:, None].double(), YES.bool(), YES.tolist()]


def reddish(rows):
    """Noise that is red for yes, and the labels."""
    target = torch.randint(2, (rows, 1)).float()
    tint = (2 * target - 1) * torch.tensor([1.0, 0, 0])
    return torch.randn(rows, 3, 32, 32) + tint[..., None, None], target


def plain(num_classes=1):
    return timm.create_model("test_resnet", num_classes=num_classes)


def first_against_second(model):
    """Give a model of three classes one logit: that of class 0 less that of class 1."""
    old, model.fc = model.fc, nn.Linear(model.fc.in_features, 1)
    model.fc.load_state_dict({name: x[:1] - x[1:2] for name, x in old.state_dict().items()})
    return model


@pytest.fixture(scope="module")
def trained():
    """From scratch, by the usual loop of such a model."""
    torch.manual_seed(0)
    model, criterion = occamnets.wrap(plain(), example_input=images(1, 32)), OccamLoss()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for step in range(40):
        batch, target = reddish(32)
        target = target[:, 0].where(torch.rand(32) > 0.05, 1 - target[:, 0])
        optimizer.zero_grad()
        output = model(batch).squeeze(1) if step % 2 else model(batch).view(-1)
        criterion(output, target).backward()
        optimizer.step()
    assert (output > 0).equal(torch.sigmoid(output) > 0.5)
    assert ((output >= 0) == target).float().mean() > 0.8
    return model.eval()


@pytest.mark.parametrize("target", FORMS)
def test_the_loss_is_binary_cross_entropy(target):
    logits, weighted = torch.randn(8, 1), nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0]))
    for ours, theirs in [
        (OccamLoss(), nn.BCEWithLogitsLoss()),
        (OccamLoss(criterion=weighted), weighted),
        (OccamLoss(weight=torch.tensor([1.0, 3.0])), weighted),
    ]:
        for each in (logits, logits[:, 0]):
            assert_close(ours(each, target), theirs(logits, YES[:, None].float()))


@pytest.mark.parametrize("index", [None, range(8)])
def test_every_term_is_that_of_two_classes(index):
    one, target = random_output(8, classes=1), YES.where(torch.arange(8) > 0, -100)
    two = output_of([torch.cat([-z, z], dim=1) / 2 for z in one.features], one.gate_logits)
    expected = OccamLoss().terms(two, target, index=index)
    for criterion in (None, nn.BCEWithLogitsLoss()):
        assert_close(OccamLoss(criterion=criterion).terms(one, target, index=index), expected)
    assert_close(one.cam(1, YES), two.cam(1, YES))


def test_a_regression_is_refused(trained):
    output = random_output(8, classes=1)
    for criterion in (nn.MSELoss(), nn.L1Loss(), nn.HuberLoss(), lambda z, y: (z - y).abs()):
        with pytest.raises(ValueError, match="one output a regression"):
            OccamLoss(criterion=criterion)(output, YES)
    for criterion in (None, nn.BCEWithLogitsLoss()):
        with pytest.raises(ValueError, match=r"such as 37 are not probabilities.*regression"):
            OccamLoss(criterion=criterion)(output, 37 * YES)
    for enter in (evaluate, occamnets.calibrate, occamnets.speed_up):
        with pytest.raises(ValueError, match=r"must be 0 or 1.*regression"):
            enter(trained, [(images(8, 32), torch.rand(8))])


def test_a_probability_is_not_taken_for_the_logit(tmp_path):
    model, batch = plain().eval(), images(8, 32)
    model.fc = nn.Sequential(model.fc, nn.Sigmoid())
    for enter in (
        lambda: occamnets.speed_up(model, [(batch, YES)]),
        lambda: occamnets.export_onnx(model, tmp_path / "model.onnx", example_input=batch),
        lambda: occamnets.wrap(model, example_input=batch, keep_head=True),
        lambda: debias.refit(model, [(batch, YES)]),
        lambda: evaluate(model, [(batch, YES)]),
    ):
        with pytest.raises(ValueError, match="Take the sigmoid off its end"):
            enter()


def test_rounding_near_zero_is_no_disagreement():
    assert agree(torch.tensor([[1e-4]]), torch.tensor([[-1e-4]]))
    assert not agree(torch.tensor([[0.1]]), torch.tensor([[0.0]]))


def test_training_opens_exits_whose_gates_read_the_logits_size(trained, tmp_path):
    batch, target = reddish(64)
    output, routed = trained.forward_exits(batch), occamnets.EarlyExit(trained)(batch)
    assert_close(output.gate_logits[:, 1], output.exit_logits[:, 1, 0].abs().log())
    assert (routed.exit < 3).any()
    assert routed.logits.shape == (64, 1)
    assert_close(routed.logits, output.logits)
    right = (output.logits > 0) == target
    assert evaluate(trained, [(batch, target)]).accuracy == right.double().mean() > 0.9
    assert occamnets.benchmark(trained, batch[:4], repeats=1, warmup=0).speedup > 0
    occamnets.save(trained, tmp_path)
    assert occamnets.load(tmp_path)(batch).equal(output.logits)


def test_calibrate_and_the_exported_file(trained, tmp_path):
    model, (batch, target) = copy.deepcopy(trained), reddish(200)
    with using(PricedStages()):
        point = occamnets.calibrate(
            model, batched(batch, target), max_accuracy_drop=0.05, classes=["no", "yes"]
        )
    assert (point.missing_classes, point.accuracy > 0.9, point.speedup > 1) == (0, True, True)
    model.thresholds[2] = 2  # one graph fewer to export
    occamnets.export_onnx(model, file := tmp_path / "model.onnx")
    logits, *_ = onnxruntime.InferenceSession(file).run(None, {"images": batch[:16].numpy()})
    assert_close(torch.tensor(logits), model(batch[:16]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("classes", "keep_head"), [(1, None), (1, True), (5, None)])
def test_a_trained_model_keeps_one_logit_or_gets_it(classes, keep_head):
    batch, target = reddish(32)
    original = as_if_trained(plain(classes), batch)
    model = occamnets.wrap(original, num_classes=1, keep_head=keep_head, example_input=batch)
    assert model.cut.keeps_classifier
    assert classes > 1 or model(batch).equal(original(batch))
    losses = occamnets.distill(model, [batch], epochs=5)
    assert losses[-1] < losses[0]
    OccamLoss()(model.train()(batch), target).backward()
    assert model.exit_policy.classes.shown.tolist() == [32 - target.sum(), target.sum()]


@pytest.mark.parametrize("wrapped", [False, True])
def test_refit_writes_one_logit(trained, wrapped):
    batch, target = reddish(96)
    model = copy.deepcopy(trained) if wrapped else as_if_trained(plain(), batch)
    refitted = debias.refit(model, batched(batch, 1 - target), strength=0)
    assert (model(batch)[:, 0] > 0).long().equal(refitted.answer([batch]).classes)
    assert evaluate(model, [(batch, 1 - target)]).accuracy > 0.9
    losses = F.binary_cross_entropy_with_logits(model(batch), target, reduction="none")
    hard = debias.jtt_groups(model, [(batch, target)], share=1 / 96)
    assert hard.argmax() == losses.argmax()


@pytest.mark.usefixtures("times")
def test_speed_up_routes_by_the_logits_size(tmp_path):
    batch, classes, _ = patterns(600)
    batch, target = batch[classes < 2], (classes[classes < 2] == 0).float()
    fast = occamnets.speed_up(
        first_against_second(PatternNet()), batched(batch, target), sizes=[16]
    )
    answer = fast(batch)
    assert answer.logits.shape == (len(batch), 1)
    assert 0.5 < (answer.exit == 0).float().mean() < 1
    assert evaluate(fast, [(batch, target)]).accuracy > 0.99
    fast.save(tmp_path / "fast")
    assert occamnets.load(tmp_path / "fast")(batch).logits.equal(answer.logits)
    occamnets.export_onnx(fast, file := tmp_path / "fast.onnx")
    logits, exits, _ = onnxruntime.InferenceSession(file).run(None, {"images": batch.numpy()})
    assert_close(torch.tensor(logits), answer.logits, atol=1e-3, rtol=0)
    assert exits.tolist() == answer.exit.tolist()


class TintedLogit(Tinted):
    def forward(self, images):
        return -super().forward(images)[:, :2].diff()


@pytest.mark.usefixtures("times")
def test_teaching_moves_the_logit_towards_the_models():
    model, batch = TintedLogit(), colours(64)
    modules = StepModules(model, (3, 32, 32))
    student = Teacher(modules, dict(enumerate(batch)), 60, False).teach(
        Step(16, "float32", "torch")
    )
    small = batch[..., :16, :16]
    before, after = (
        (m(small) - model(batch)).abs().mean() for m in (model, modules.logits(student))
    )
    assert after < before / 2


@pytest.mark.usefixtures("times")
def test_without_labels_an_output_of_one_sign_may_be_a_regression():
    model = first_against_second(PatternNet())
    nn.init.constant_(model.fc.bias, 40)
    with pytest.warns(UserWarning, match="same sign on every image.*regression"):
        occamnets.speed_up(model, patterns(300)[0].split(50), sizes=[16], runtimes=["torch"])
