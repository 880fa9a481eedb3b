"""The stride of 2 in a trained model's costly heads, and how it travels with their weights."""

import copy
import pickle

import pytest
from timm.utils import ModelEmaV3
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import occamnets
from tests.helpers import as_if_trained, images, stock

BATCH = images(2, 64)


def wrapped(name="resnet14t", trained=True, batch=BATCH, **options):
    plain = as_if_trained(stock(name), batch) if trained else stock(name)
    return occamnets.wrap(plain, example_input=batch, **options).eval()


def strides(model):
    return [head.conv1.stride[0] for head in model.exits[:-1]]


def assert_same_exits(model, other):
    assert strides(model) == strides(other)
    assert_close(*(each.eval().forward_exits(BATCH).exit_logits for each in (model, other)))


@pytest.fixture(scope="module")
def model():
    model = wrapped()
    assert strides(model) == [2, 2, 2]
    return model


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"name": "resnet50"}, [2, 2, 2]),
        ({"keep_head": True}, [2, 2, 2]),
        ({"batch": images(2, 48)}, [2, 2, 1]),  # the third map is 3 cells a side
        ({"max_head_width": 32}, [2, 1, 1]),
        ({"name": "resnet18"}, [1, 1, 1]),
        ({"keep_head": False}, [1, 1, 1]),
        ({"trained": False}, [1, 1, 1]),
        ({"trained": False, "keep_head": True}, [1, 1, 1]),
    ],
)
def test_only_costly_heads_beside_a_trained_classifier_have_it(options, expected):
    assert strides(wrapped(**options)) == expected


def test_the_papers_model_has_none():
    assert strides(occamnets.occam_resnet18(5)) == [1, 1, 1]


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_brings_it_into_a_model_with_random_weights(model, assign):
    fresh = wrapped(trained=False)
    fresh.load_state_dict(copy.deepcopy(model.state_dict()), assign=assign)
    assert_same_exits(fresh, model)


def test_folders_and_copies_keep_it(model, tmp_path):
    occamnets.save(model, tmp_path / "model")
    assert_same_exits(occamnets.load(tmp_path / "model"), model)
    assert_same_exits(copy.deepcopy(model), model)
    assert_same_exits(pickle.loads(pickle.dumps(model)), model)


def test_averages_and_their_state_dicts_keep_it(model):
    ema, swa, fresh = (
        ModelEmaV3(model),
        AveragedModel(model, use_buffers=True),
        wrapped(trained=False),
    )
    for _ in range(2):
        ema.update(model)
        swa.update_parameters(model)
    for average in (ema.module, swa.module):
        assert_same_exits(average, model)
        fresh.load_state_dict(average.state_dict())
        assert_same_exits(fresh, model)


def test_older_state_dicts_and_pickles_have_none(model):
    old, new = copy.deepcopy(model), copy.deepcopy(model)
    for head in old.exits[:-1]:
        head.conv1.stride = (1, 1)
        del head.strided
    new.load_state_dict(old.state_dict())
    assert_same_exits(new, old)
    unpickled = pickle.loads(pickle.dumps(old))
    assert_same_exits(unpickled, old)
    new.load_state_dict(unpickled.state_dict())
    assert_same_exits(new, old)


def test_other_heads_have_the_keys_that_an_earlier_adapter_holds():
    assert not [key for key in wrapped("resnet18").state_dict() if "strided" in key]
