import copy
import re

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.parallel import scatter_gather
from torch.testing import assert_close

import occamnets
from occamnets._common.answers import choose_exits
from occamnets.model.policy import POLICY_KEY
from tests.helpers import CLASSES, images, labels, spread_over_exits, stock, tiny_occamnet


def test_training_gives_every_exit_and_eval_gives_the_routed_logits(model):
    output = model(images())
    assert isinstance(output, occamnets.OccamOutput)
    assert output[0] is output.logits
    assert (output.exit_logits.shape, output.gate_logits.shape) == ((8, 4, CLASSES), (8, 4))

    exits = spread_over_exits(model, images())
    assert exits.unique().tolist() == [1, 2, 3]
    assert_close(model(images()), model.forward_exits(images()).exit_logits[range(8), exits])


@given(st.integers(2, 6), st.data())
def test_a_row_leaves_at_the_first_gate_after_exit_0_that_meets_its_threshold(count, data):
    def row_of(values):
        return data.draw(st.lists(st.sampled_from(values), min_size=count, max_size=count))

    gates = torch.tensor(row_of([-50.0, -1.0, 0.0, 1.0, 50.0, torch.nan]))
    thresholds = torch.tensor(row_of([0.0, 0.5, 0.9, 1.0, 2.0]))
    passed = [j for j in range(1, count - 1) if gates[j].sigmoid() >= thresholds[j]]
    assert choose_exits(gates[None], thresholds).item() == min(passed, default=count - 1)


def test_thresholds_are_kept_and_compared_in_float32(model):
    model.thresholds.fill_(0.9995)
    model.bfloat16()
    assert_close(model.thresholds, torch.full((4,), 0.9995), rtol=0, atol=0)
    gates = torch.full((1, 4), 7.0, dtype=torch.bfloat16)  # 0.9991, which bfloat16 rounds to 1
    assert choose_exits(gates, model.thresholds).item() == 3


def test_class_maps_average_to_the_logits_even_after_an_optimiser_step(model):
    output = model(images())
    occamnets.OccamLoss()(output, labels()).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    for j in range(4):
        assert_close(output.cam(j).mean((2, 3)), output.exit_logits[:, j])
        assert_close(output.cam(j, labels()), output.cam(j)[range(8), labels()])
        assert_close(output.cam(j, 2), output.cam(j)[:, 2])


def test_an_output_survives_being_gathered_from_replicas(model):
    parts = [model.eval().forward_exits(batch) for batch in images().split(4)]
    gathered = torch.utils._pytree.tree_map(lambda *tensors: torch.cat(tensors), *parts)
    assert_close(gathered.cam(1), model.forward_exits(images()).cam(1))


def test_the_loss_finds_the_model_behind_data_parallels_replicas(model, monkeypatch):
    monkeypatch.setattr(scatter_gather.Gather, "apply", lambda _, dim, *parts: torch.cat(parts))
    replicas = [model._replicate_for_data_parallel() for _ in range(2)]
    parts = [each(batch) for each, batch in zip(replicas, images().split(4), strict=True)]
    occamnets.OccamLoss()(scatter_gather.gather(parts, 0), labels())
    assert model.exit_policy.recent[0, 1].sum() == 8


@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("name", ["resnest14d", "convnext_zepto_rms"])
def test_batches_of_zero_and_one(name, rows):
    # ResNeSt fails on an empty batch; ConvNeXt at 32 px leaves a head one cell of one image.
    model, batch = occamnets.wrap(stock(name), example_input=images(1, 64)), images(rows, 32)
    assert model.eval()(batch).shape == (rows, CLASSES)
    assert occamnets.EarlyExit(model)(batch).logits.shape == (rows, CLASSES)
    if (name, rows) != ("resnest14d", 1):  # its own BatchNorm cannot train on one image
        loss = occamnets.OccamLoss()(model.train()(batch), labels(rows))
        loss.backward()
        assert (loss > 0) == bool(rows)
        assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_batch_that_overflows_and_is_skipped_leaves_no_trace_in_the_heads(frozen):
    model = occamnets.wrap(stock("test_convnext"), example_input=images(1, 64))
    model.freeze_backbone(frozen)(images(8, 64))
    before, batch = copy.deepcopy(model.exits.state_dict()), images(8, 64)
    batch[0, :, 5, 5] = torch.inf
    assert occamnets.OccamLoss()(model(batch), labels()).isnan()
    statistics = [key for key in before if "running" in key]
    assert_close(
        [model.exits.state_dict()[key] for key in statistics], [*map(before.get, statistics)]
    )
    assert before["1.norm.running_mean"].any()
    assert all(buffer.isfinite().all() for buffer in model.buffers())


def test_it_knows_the_size_that_it_was_trained_at_and_so_do_its_copies(model):
    ema = timm.utils.ModelEmaV3(model, decay=0.9)
    assert model.served_shape is None
    occamnets.OccamLoss()(model(images(8, 40, 56)), labels()).backward()
    ema.update(model)
    model(images(2, 64))  # which no loss trains on
    resumed = tiny_occamnet()
    resumed.load_state_dict(model.state_dict())
    for each in (model, resumed, ema.module, copy.deepcopy(model).bfloat16()):
        assert each.served_shape == (3, 40, 56)


@pytest.mark.parametrize(
    ("name", "arguments", "rate"),
    [
        ("test_resnet", {"drop_rate": 0.5}, 0.5),
        ("test_resnet", {}, 0),
        ("test_convnext", {"drop_rate": 0.3}, 0.3),
        ("test_vit", {"drop_rate": 0.1, "img_size": 64}, 0.1),
        ("torchvision/squeezenet1_1", {}, 0.5),
    ],
)
def test_a_new_last_head_has_the_classifiers_dropout(name, arguments, rate, tmp_path):
    model = occamnets.wrap(stock(name, **arguments), example_input=images(1, 64))
    occamnets.save(model, tmp_path)
    for each in (model, occamnets.load(tmp_path)):
        assert [head.dropout.p for head in each.exits] == [0, 0, 0, rate]
        each.eval().exits.train()
        first, second = (each.forward_exits(images(4, 64)).exit_logits[:, -1] for _ in range(2))
        assert first.equal(second) == (rate == 0)


def test_bad_images(model):
    with pytest.raises(ValueError, match=r"pass image\[None\]"):
        model(images()[0])
    with pytest.raises(TypeError, match="floating-point"):
        model(images().byte())


def test_a_frozen_backbone_keeps_its_weights_and_statistics_until_it_is_freed(model):
    def step_changes():
        before = {key: value.clone() for key, value in model.state_dict().items()}
        occamnets.OccamLoss(tau_0=0.5)(model.eval().train()(images()), labels()).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return {key for key in weights if not model.state_dict()[key].equal(before[key])}

    routing = f"{POLICY_KEY}|threshold|margin|temperatures|image_size|strided"
    weights = {key for key in model.state_dict() if not re.search(routing, key)}
    of_exits = {key for key in weights if key.startswith("exits.")}
    assert model.freeze_backbone() is model
    assert step_changes() == of_exits
    model.freeze_backbone(False)
    assert step_changes() == weights
    model.freeze_backbone()  # with that step's gradients still in place
    assert step_changes() == of_exits
