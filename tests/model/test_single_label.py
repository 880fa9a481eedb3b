"""A Hugging Face model whose outputs are no one class's logits is refused, except as a backbone."""

import pytest
import torch
import transformers
from torch import nn

import occamnets
from occamnets._common.probe import check_single_label
from occamnets.evaluation import evaluate
from tests.helpers import images

MULTI_LABEL = {"num_labels": 4, "problem_type": "multi_label_classification"}


def classifier(**task):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **task
    )
    return transformers.ResNetForImageClassification(config).eval()


class Around(nn.Module):
    def __init__(self, model, head):
        super().__init__()
        self.head, self.model = head, model

    def forward(self, images):
        return self.head(self.model(images).logits)


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (lambda: classifier(**MULTI_LABEL), "multi-label"),
        (lambda: Around(classifier(**MULTI_LABEL), nn.Identity()), "multi-label"),
        (lambda: classifier(num_labels=4, problem_type="regression"), "regression"),
        (lambda: classifier(num_labels=1), "regression"),
        (lambda: Around(classifier(num_labels=1), nn.Identity()), "regression"),
    ],
)
def test_every_entrance_refuses_it(build, kind, tmp_path):
    model, batch = build(), images(8, 32)
    batches = [(batch, torch.zeros(8, dtype=torch.long))]
    for enter in (
        lambda: occamnets.speed_up(model, batches),
        lambda: occamnets.wrap(model, example_input=batch),
        lambda: occamnets.wrap(model, example_input=batch, keep_head=True),
        lambda: occamnets.export_onnx(model, tmp_path / "model.onnx", example_input=batch),
        lambda: occamnets.debias.refit(model, batches),
        lambda: evaluate(model, batches),
    ):
        with pytest.raises(ValueError, match=f"is a {kind} model"):
            enter()


@pytest.mark.parametrize("options", [{"keep_head": False}, {"num_classes": 3}])
def test_it_can_be_wrapped_for_new_classes(options):
    model = occamnets.wrap(classifier(**MULTI_LABEL), example_input=images(2, 32), **options)
    check_single_label(model)


def test_with_one_label_it_is_yes_or_no_if_its_config_says_so(tmp_path):
    original, batch = classifier(**MULTI_LABEL | {"num_labels": 1}), images(8, 32)
    logits = original(batch).logits
    assert evaluate(original, [(batch, logits > 0)]).accuracy == 1
    occamnets.save(occamnets.wrap(original, example_input=batch, keep_head=True), tmp_path)
    assert occamnets.load(tmp_path)(batch).equal(logits)


def test_a_head_of_the_users_makes_it_a_backbone():
    check_single_label(Around(model := classifier(**MULTI_LABEL), nn.Linear(4, 4)))
    check_single_label(Around(classifier(num_labels=1), nn.ZeroPad1d((1, 0))))
    model.classifier[1] = nn.Linear(16, 3)
    check_single_label(model)
