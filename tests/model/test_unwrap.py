import pickle

import pytest
import timm
import torch
import transformers
from torch.testing import assert_close

import occamnets
from occamnets._common.probe import logits_of
from tests.helpers import CLASSES, as_if_trained, images, labels, stock, tiny_resnet, train

BATCH = images(4, 32)


def from_transformers():
    sizes = {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "embedding_size": 8}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


@pytest.mark.parametrize("keep_head", [None, True])
@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_it_has_its_own_class_and_keys_and_the_last_exits_answers(name, keep_head):
    original = as_if_trained(stock(name), BATCH)
    model = occamnets.wrap(original, example_input=BATCH, keep_head=keep_head)
    plain = occamnets.unwrap(train(model, occamnets.OccamLoss(), 1).eval())

    assert type(plain) is type(original)
    assert list(plain.state_dict()) == list(original.state_dict())
    original.load_state_dict(plain.state_dict())
    assert_close(original(BATCH), model.forward_exits(BATCH).exit_logits[:, -1])
    assert not set(plain.parameters()) & set(model.parameters())
    assert b"occamnets." not in pickle.dumps(plain)


def test_new_classes_reach_the_models_own_files(tmp_path):
    original = as_if_trained(from_transformers(), BATCH)
    model = occamnets.wrap(original, num_classes=3, example_input=BATCH).freeze_backbone()
    plain = occamnets.unwrap(model)
    assert all(each.requires_grad for each in plain.parameters())
    plain.save_pretrained(tmp_path)
    reopened = type(original).from_pretrained(tmp_path)
    assert_close(logits_of(reopened(BATCH)), model(BATCH))


def test_a_new_head_is_named_and_its_backbone_can_be_refitted():
    fresh = timm.create_model("test_efficientnet")
    model = occamnets.wrap(fresh, num_classes=CLASSES, example_input=BATCH)
    train(model, occamnets.OccamLoss(), 1)
    with pytest.raises(ValueError, match=r"is a new head.*strict=False"):
        occamnets.unwrap(model)
    plain = occamnets.unwrap(model, strict=False).eval()
    assert plain.state_dict().keys() == fresh.state_dict().keys()
    assert_close(plain.conv_stem.weight, model.backbone.conv_stem.weight)
    assert plain.num_classes == plain(BATCH).shape[1] == CLASSES
    assert all(each.any() for each in plain.parameters() if each.ndim > 1)
    occamnets.debias.refit(plain, [(images(20, 32), torch.arange(20) % CLASSES)], strength=0)


def test_pooling_that_the_plain_model_lacks_is_named():
    model = occamnets.wrap(as_if_trained(tiny_resnet(), BATCH), num_classes=7, example_input=BATCH)
    occamnets.OccamLoss()(model.freeze_backbone().train()(BATCH), labels(4))
    with pytest.raises(ValueError, match="activation-weighted pooling"):
        occamnets.unwrap(model)
