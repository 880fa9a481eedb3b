"""Hugging Face's Trainer."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import occamnets
from tests.helpers import CLASSES, images, labels

BATCH, TARGET = images(9, 32), labels(9)  # so that the last batch has one row


def own_loss(output, target, **_):
    return occamnets.OccamLoss(label_smoothing=0.1)(output, target)


@pytest.mark.parametrize(("loss", "smoothing"), [(None, 0.0), (own_loss, 0.1)])
def test_it_trains_evaluates_and_predicts_a_row_for_each_image(loss, smoothing, tmp_path):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}
    config = transformers.ResNetConfig(num_labels=CLASSES, **sizes)
    model = occamnets.wrap(transformers.ResNetForImageClassification(config), example_input=BATCH)
    rows = [{"pixel_values": x, "labels": int(y)} for x, y in zip(BATCH, TARGET, strict=True)]
    options = transformers.TrainingArguments(
        tmp_path,
        max_steps=2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        use_cpu=True,
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(model, options, train_dataset=rows, compute_loss_func=loss)
    trainer.train()
    assert model.ledger.steps == 2

    with torch.no_grad():
        logits = model.eval()(BATCH)
    expected = torch.nn.functional.cross_entropy(logits, TARGET, label_smoothing=smoothing)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(float(expected), abs=1e-4)
    for given in (rows, [{"pixel_values": x} for x in BATCH]):
        assert_close(torch.tensor(trainer.predict(given).predictions), logits)
