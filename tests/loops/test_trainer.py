"""Hugging Face's Trainer."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import occamnets
from tests.helpers import CLASSES, images, labels

BATCH, TARGET = images(9, 32), labels(9)  # so that the last batch has one row
ROWS = [{"pixel_values": x, "labels": int(y)} for x, y in zip(BATCH, TARGET, strict=True)]


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}
    config = transformers.ResNetConfig(num_labels=CLASSES, **sizes)
    return transformers.ResNetForImageClassification(config)


def options(folder, **more):
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    on_cpu = {"use_cpu": True, "dataloader_pin_memory": False}
    return transformers.TrainingArguments(folder, **sizes, **on_cpu, **more)


def own_loss(output, target, num_items_in_batch=None):
    share = len(target) / (num_items_in_batch or len(target))
    return share * occamnets.OccamLoss(label_smoothing=0.1)(output, target)


@pytest.mark.parametrize(("loss", "smoothing"), [(None, 0.0), (own_loss, 0.1)])
def test_it_trains_evaluates_and_predicts_a_row_for_each_image(loss, smoothing, tmp_path):
    model, given = occamnets.wrap(resnet(), example_input=BATCH), options(tmp_path, max_steps=2)
    trainer = transformers.Trainer(model, given, train_dataset=ROWS, compute_loss_func=loss)
    trainer.train()
    assert model.exit_policy.steps == 2

    with torch.no_grad():
        logits = model.eval()(BATCH)
    expected = torch.nn.functional.cross_entropy(logits, TARGET, label_smoothing=smoothing)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(float(expected), abs=1e-4)
    for rows in (ROWS, [{"pixel_values": x} for x in BATCH]):
        assert_close(torch.tensor(trainer.predict(rows).predictions), logits)


@pytest.mark.parametrize("loss", [None, own_loss])
def test_accumulated_batches_share_the_loss(loss, tmp_path):
    def first_loss(steps):
        torch.manual_seed(0)
        model = occamnets.wrap(resnet(), example_input=BATCH)
        given = options(tmp_path, max_steps=1, gradient_accumulation_steps=steps)
        trainer = transformers.Trainer(model, given, train_dataset=ROWS, compute_loss_func=loss)
        return trainer.train().training_loss

    assert first_loss(2) == pytest.approx(first_loss(1), rel=0.3)
