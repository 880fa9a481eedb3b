"""A router's softmax says how often it is right, and its answers do not depend on that."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import occamnets
from occamnets.backends.modules import StepModules
from occamnets.backends.step import Step
from occamnets.evaluation import evaluate
from tests.clocks import PricedSteps, using
from tests.helpers import images as noise
from tests.helpers import tiny_resnet
from tests.serve.patterns import CHECKER, batched
from tests.serve.test_cascade import run_file
from tests.serve.test_export import route_as_the_docs_do


class SurerWhenSmall(nn.Module):
    """Its logits are the channels' means, over a contrast that halving the image wipes out."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, images):
        contrast = (images[..., 1:] - images[..., :-1]).abs().mean(dim=(2, 3))
        return self.scale * images.mean(dim=(2, 3)) / (0.25 + contrast)


def drawn(count, seed):
    """With labels from the model's own softmax, so that it is calibrated."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(count, 3, 1, 1, generator=generator) + 0.375 * CHECKER
    chances = SurerWhenSmall()(images).softmax(dim=1)
    return images, chances.multinomial(1, generator=generator)[:, 0]


@pytest.fixture(scope="module", params=[2, 1], ids=["labels", "no labels"])
def cascade(request):
    with using(PricedSteps()):
        batches = batched(*drawn(1500, 0)[: request.param], size=250)
        return occamnets.speed_up(SurerWhenSmall(), batches, sizes=[16], precisions=["float32"])


def test_a_cascade_is_as_calibrated_as_its_original_and_answers_as_it_would(cascade, tmp_path):
    cascade.save(tmp_path)
    loaded = occamnets.load(tmp_path)
    fields = json.loads((tmp_path / "cascade.json").read_bytes())
    temperatures = [step.pop("temperature") for step in fields["report"]["steps"]]
    (tmp_path / "cascade.json").write_text(json.dumps(fields))
    raw, (images, labels) = occamnets.load(tmp_path), drawn(3000, 1)

    original, before, after = (
        evaluate(model, batched(images, labels, size=500)).calibration_error
        for model in (SurerWhenSmall(), raw, loaded)
    )
    assert before > original + 0.1
    assert after < original + 0.02
    assert temperatures[0] == pytest.approx(4, rel=0.15)
    for found, expected in zip(loaded.stream([images]), [raw(images)], strict=True):
        assert_close(found[1:], expected[1:])
        assert found.logits.argmax(dim=1).equal(expected.logits.argmax(dim=1))


def test_onnx_gives_the_same_probabilities(cascade, tmp_path):
    images, _ = drawn(50, 2)
    occamnets.export_onnx(cascade, tmp_path / "one.onnx")
    occamnets.export_onnx(cascade, tmp_path / "steps", separate_steps=True)
    assert_close(run_file(tmp_path / "one.onnx", images), cascade(images))
    assert_close(route_as_the_docs_do(tmp_path / "steps", images)[0], cascade(images)[:2])


def test_the_original_keeps_its_logits():
    images, labels = drawn(40, 0)
    with pytest.warns(UserWarning, match="too few"):
        same = occamnets.speed_up(SurerWhenSmall(), [(images, labels)], runtimes=["torch"])
    assert_close(same(images).logits, SurerWhenSmall()(images))


@pytest.mark.filterwarnings("ignore:.*not a stock")
@pytest.mark.usefixtures("clock")
def test_calibrate_tempers_early_exits_wherever_the_model_is_served(model, tmp_path):
    images = noise(120)
    scale = 10 / model.forward_exits(images).exit_logits[:, 1].detach().std()
    for parameter in model.exits[1].classifier.parameters():
        parameter.data *= scale
    raw = model.forward_exits(images).exit_logits[:, 1].detach()
    answers = raw.argmax(dim=1)
    labels = answers.where(torch.arange(120) % 2 == 0, (answers + 1) % raw.shape[1])
    for _ in range(2):
        point = occamnets.calibrate(model, [(images, labels)], speedup=2.8)
        logits = model(images)
        assert (point.exit_rates[1], point.accuracy) == (1, 0.5)
        assert logits.argmax(dim=1).equal(answers)
        assert logits.softmax(dim=1).amax(dim=1).mean().item() == pytest.approx(0.5, abs=0.02)
    assert raw.softmax(dim=1).amax(dim=1).mean() > 0.8

    occamnets.save(model, tmp_path)
    occamnets.export_onnx(model, file := tmp_path / "model.onnx")
    whole = StepModules(model, images.shape[1:]).logits(Step(48, "float32", "torch"))
    for found in (
        occamnets.EarlyExit(occamnets.load(tmp_path, tiny_resnet()))(images).logits,
        run_file(file, images).logits,
        whole(images),
    ):
        assert_close(found, logits, atol=1e-4, rtol=1e-4)
    scores = [evaluate(each, [(images, labels)]).calibration_error for each in (model, whole)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)

    occamnets.OccamLoss()(model.train()(images), labels).backward()
    assert model.temperatures.tolist() == [1] * 4
