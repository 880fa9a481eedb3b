import peft
import pytest
from torch.testing import assert_close

import occamnets
from tests.helpers import as_if_trained, images, stock, tinted, train


@pytest.mark.parametrize("trained", [[f"exits.{j}" for j in range(4)], ["classifier"]])
def test_exits_train_beside_an_adapter(trained, tmp_path):
    original, (batch, _) = as_if_trained(stock("test_resnet"), images(8, 32)), tinted(64)
    config = peft.LoraConfig(target_modules=r"backbone.*conv2", modules_to_save=trained)
    model = peft.get_peft_model(occamnets.wrap(original, example_input=batch), config)
    train(model, occamnets.OccamLoss(), steps=3).eval()
    assert model.exit_policy.steps == 3

    model.thresholds[1] = 0
    expected = model.forward_exits(batch).exit_logits[:, 1]
    assert_close(model(batch), expected)
    with model.disable_adapter():  # the adapters are off, but BatchNorm has moved
        assert_close(model(batch), model.forward_exits(batch).exit_logits[:, -1])
    occamnets.save(model.merge_and_unload(), tmp_path)
    assert_close(occamnets.load(tmp_path)(batch), expected, rtol=1e-3, atol=1e-3)
