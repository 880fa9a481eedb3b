from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import occamnets
from occamnets import EarlyExit
from occamnets.backends import step
from tests.helpers import CLASSES, LAYERS, as_if_trained
from tests.serve import BATCH

SOME_LEAVE, ALL_LEAVE, NONE_LEAVE = [0.5] * 4, [0.0] * 4, [2.0] * 4


@pytest.mark.parametrize(
    ("thresholds", "counts"),
    [
        (SOME_LEAVE, [0, 4, 4, 4]),
        (ALL_LEAVE, [0, 12, 0, 0]),
        (NONE_LEAVE, [0, 0, 0, 12]),
        ([0.0, 2.0, 0.0, 2.0], [0, 0, 12, 0]),
    ],
)
@pytest.mark.parametrize("chunk_bytes", [1, 2**30])
def test_equals_eval_forward_and_one_row_at_a_time(
    model, thresholds, counts, chunk_bytes, monkeypatch
):
    monkeypatch.setattr(step, "_CHUNK_BYTES", chunk_bytes)
    model.thresholds.copy_(torch.tensor(thresholds))
    router = EarlyExit(model)
    prediction = router(BATCH)
    assert prediction.exit.bincount(minlength=4).tolist() == counts
    assert_close(prediction.logits, model(BATCH))
    gates = model.forward_exits(BATCH).gate_logits[range(12), prediction.exit].sigmoid()
    assert_close(prediction.gate_probability, gates, rtol=0, atol=1e-3)
    alone = occamnets.Prediction(*map(torch.cat, zip(*map(router, BATCH.split(1)), strict=True)))
    assert_close(alone[:2], prediction[:2])


@pytest.mark.parametrize(
    ("thresholds", "layer_rows", "head_rows"),
    [
        (SOME_LEAVE, [[12], [12], [8], [4]], [[], [12], [8], [4]]),
        (ALL_LEAVE, [[12], [12], [], []], [[], [12], [], []]),
        (NONE_LEAVE, [[12]] * 4, [[], [], [], [12]]),
    ],
)
def test_each_part_sees_only_the_rows_that_need_it(model, thresholds, layer_rows, head_rows):
    rows = defaultdict(list)
    names = [f"backbone.{name}" for name in LAYERS] + [f"exits.{j}.conv2" for j in range(4)]
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(
            lambda module, args, name=name: rows[name].append(len(args[0]))
        )
    router = EarlyExit(model, thresholds=thresholds)
    rows.clear()
    router(BATCH)
    assert [rows[name] for name in names] == layer_rows + head_rows


def test_it_folds_batch_norm_uses_channels_last_and_builds_no_class_maps(model):
    router = EarlyExit(model)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in router.modules())
    convolutions = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.conv2d:
                convolutions.append((args[0].stride(1), result.shape[1]))
            return result

    with Spy():
        router(BATCH)
    assert {channel_stride for channel_stride, _ in convolutions} == {1}
    assert CLASSES not in {channels for _, channels in convolutions}


class ReadsConvolutionTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)

    def forward(self, x):
        x = self.conv(x)
        return self.norm(x) + x


class ReadsWeights(ReadsConvolutionTwice):
    def forward(self, x):
        return self.norm(self.conv(x)) * self.norm.weight.sum()


class NeedsContiguous(ReadsConvolutionTwice):
    def forward(self, x):
        return self.norm(self.conv(x)).view(len(x), -1).tanh().view(x.shape)


@pytest.mark.parametrize("block", [ReadsConvolutionTwice, ReadsWeights, NeedsContiguous])
def test_an_optimisation_that_would_change_the_answer_is_left_out(block):
    backbone = nn.Sequential(block(), block(), block())
    model = occamnets.wrap(backbone, ["0", "1", "2"], num_classes=CLASSES, example_input=BATCH)
    assert_close(EarlyExit(as_if_trained(model, BATCH))(BATCH).logits, model(BATCH))


def test_it_is_a_snapshot_and_leaves_the_model_alone(model):
    expected, keys = model(BATCH), list(model.state_dict())
    router = EarlyExit(model.train()).train()
    assert model.training
    assert list(model.state_dict()) == keys
    assert all(p.requires_grad for p in model.parameters())
    nn.init.zeros_(model.backbone.conv1.weight)
    model.thresholds.fill_(2)
    assert_close(router(BATCH).logits, expected)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.float16, 5e-3), (torch.bfloat16, 5e-2)]
)
def test_other_dtypes(model, dtype, tolerance):
    model.thresholds.fill_(2)
    expected = model(BATCH)
    routers = [
        EarlyExit(model).to(dtype),
        EarlyExit(model, dtype=dtype),
        EarlyExit(model.to(dtype)),
    ]
    for router in routers:
        prediction = router(BATCH)
        assert [part.dtype for part in prediction] == [dtype, torch.long, torch.float32]
        assert_close(prediction.logits.float(), expected, rtol=0, atol=tolerance)


def test_its_state_holds_the_thresholds(model):
    router = EarlyExit(model, thresholds=2.0)
    router.load_state_dict(EarlyExit(model).state_dict())
    assert_close(router(BATCH).logits, model(BATCH))


def test_it_can_be_built_and_called_in_inference_mode(model):
    with torch.inference_mode():
        logits = EarlyExit(model)(BATCH).logits
    assert_close(logits, model(BATCH))


def test_a_nan_row_goes_to_the_last_exit_and_changes_no_other(model):
    router, spoiled = EarlyExit(model), BATCH.clone()
    clean = router(BATCH)
    row = int((clean.exit == 1).nonzero()[0])
    spoiled[row, 0, 5, 5] = torch.nan
    others = torch.arange(12) != row
    prediction = router(spoiled)
    assert prediction.exit[row] == 3
    assert_close(prediction.logits[others], clean.logits[others])
    assert_close(model(spoiled)[others], clean.logits[others])


def test_threads_may_share_it_and_results_are_the_callers_own(model):
    router, batches = EarlyExit(model), [BATCH.roll(i, 0)[: 12 - i] for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(router, batches))
    for batch, result in zip(batches, results, strict=True):
        assert_close(result.logits.mul_(2), 2 * model(batch))


def test_bad_arguments(model):
    with pytest.raises(ValueError, match="one for each of the 4 exits"):
        EarlyExit(model, thresholds=[0.5, 0.5])
    with pytest.raises(TypeError, match="takes an OccamNet"):
        EarlyExit(model.backbone)
