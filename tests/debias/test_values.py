"""Each method against numbers worked out from its formula, without torch."""

from math import exp, log, sqrt

import pytest
import torch
from pytest import approx  # noqa: PT013
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from occamnets import OccamLoss, debias
from tests.helpers import gradient_holders, images, tiny_occamnet, tiny_resnet
from tests.loss.outputs import output_of

# With the label 0, these have the softmax scores 1/2, 3/4, 1/4 and 1/5.
LOGITS = torch.tensor([[0, 0], [log(3), 0], [0, log(3)], [0, log(4)]], requires_grad=True)
TARGET, GROUPS = torch.zeros(4, dtype=torch.long), torch.tensor([0, 0, 0, 1])
LOSSES = [log(2), log(4 / 3), log(4), log(5)]


def test_spectral_decoupling():
    squares = [0, log(3) ** 2, log(3) ** 2, log(4) ** 2]
    loss = debias.SpectralDecoupling(0.2)(LOGITS, TARGET)
    assert loss.item() == approx((sum(LOSSES) + 0.1 * sum(squares)) / 4)
    loss = debias.SpectralDecoupling([0.2, 1.0])(LOGITS, TARGET, GROUPS)
    assert loss.item() == approx((sum(LOSSES) + 0.1 * sum(squares[:3]) + 0.5 * squares[3]) / 4)


def test_upweighting():
    # 1/81 and 1/9 average to 1/27 over 9 + 3 samples.
    loss = debias.Upweighting([9, 3], gamma=2)(LOGITS, TARGET, GROUPS)
    assert loss.item() == approx((sum(LOSSES[:3]) / 3 + 3 * LOSSES[3]) / 4)
    assert debias.Upweighting([0, 7]).weights.tolist() == [0, 1]


def test_group_dro_over_steps_with_an_absent_group():
    method = debias.GroupDRO([100, 4, 9], step_size=0.5, adjustment=2)
    many, few = sum(LOSSES[:3]) / 3, LOSSES[3]
    gains = exp(0.5 * (many + 2 / sqrt(100))), exp(0.5 * (few + 2 / sqrt(4)))
    for steps in (1, 2):
        a, b = (gain**steps for gain in gains)
        assert method(LOGITS, TARGET, GROUPS).item() == approx((a * many + b * few) / (a + b))
    a, c = gains[0] ** 3, exp(0.5 * (few + 2 / sqrt(9)))
    assert method(LOGITS, TARGET, 2 * GROUPS).item() == approx((a * many + c * few) / (a + c))


def test_group_dro_survives_an_overflow():
    method, fresh = debias.GroupDRO([3, 1]), debias.GroupDRO([3, 1])
    assert method(LOGITS * torch.inf, TARGET, GROUPS).isnan()
    assert_close(method(LOGITS, TARGET, GROUPS), fresh(LOGITS, TARGET, GROUPS))


@pytest.mark.parametrize(
    "build",
    [debias.SpectralDecoupling, debias.Upweighting, debias.GroupDRO],
    ids=lambda method: method.__name__,
)
def test_each_exit_gets_the_method_in_place_of_its_cross_entropy(build):
    exits = [LOGITS, 2 * LOGITS.flip(0)]
    output = output_of([each[..., None, None] for each in exits], torch.zeros(4, 2))
    even = OccamLoss(gamma=0, weight_offset=0, weight_eps=0, tau_0=0.5)  # every weight is 1
    terms, base = build([3, 1], loss=even).terms(output, TARGET, GROUPS), even.terms(output, TARGET)
    assert_close(terms["output"], sum(build([3, 1])(each, TARGET, GROUPS) for each in exits))
    assert_close((terms["cam"], terms["gate"]), (base["cam"], base["gate"]))


def test_pgi_and_its_ramp():
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    method = debias.PGI(model, total_steps=3, weight=10)
    # Class 0's majority has a mean score of 1/2 and its minority 1/5. Class 1 has no majority.
    logits = torch.cat([LOGITS, LOGITS[:1]])
    target, groups = torch.tensor([0, 0, 0, 0, 1]), [0, 0, 0, 7, 1]
    divergence = 0.2 * log(0.2 / 0.5) + 0.8 * log(0.8 / 0.5)
    penalties = [method.terms(model(logits), target, groups)["penalty"].item() for _ in range(4)]
    assert penalties == approx([weight * divergence for weight in (0, 5, 10, 10)])


@pytest.mark.parametrize("plain", [True, False])
def test_pgi_trains_the_backbone_alone_and_moves_no_statistics(model, plain):
    model = tiny_resnet() if plain else model
    method, target = debias.PGI(model, total_steps=1), torch.arange(8) // 4
    method.steps += 1
    output = model(images())
    norms = nn.ModuleList(each for each in model.modules() if isinstance(each, nn.BatchNorm2d))
    statistics = [buffer.clone() for buffer in norms.buffers()]
    method.terms(output, target, torch.arange(8) % 2)["penalty"].backward()
    names = dict(model.named_parameters())
    assert gradient_holders(model) == {n for n in names if not n.startswith(("fc.", "exits."))}
    assert_close(list(norms.buffers()), statistics)
    assert plain or model.exit_policy.steps == 1
    with pytest.raises(ValueError, match="once after each forward pass"):
        method(output, target, torch.arange(8) % 2)


def test_jtt_takes_the_highest_losses():
    dataset = TensorDataset(LOGITS.detach()[:, :, None, None], TARGET)
    loader, model = DataLoader(dataset, 3), nn.Flatten()
    assert debias.jtt_groups(model, loader, share=0.5).tolist() == [0, 0, 1, 1]
    assert debias.jtt_groups(model, loader).tolist() == [0, 0, 0, 1]
    no_hard_set = debias.jtt_groups(model, loader, share=0.1)
    loss = debias.GroupDRO(no_hard_set.bincount(minlength=2))(LOGITS, TARGET, no_hard_set)
    assert loss.item() == approx(sum(LOSSES) / 4)
    with pytest.raises(ValueError, match="no shuffle"):
        debias.jtt_groups(model, DataLoader(dataset, 3, shuffle=True))


def test_bad_settings():
    with pytest.raises(ValueError, match="group 1 is unknown"):
        debias.Upweighting([4, 0])(LOGITS, TARGET, GROUPS)
    with pytest.raises(ValueError, match="group 1 is unknown"):
        debias.GroupDRO([4])(LOGITS, TARGET, GROUPS)
    with pytest.raises(ValueError, match=r"torch\.bincount"):
        debias.Upweighting([0.9, 0.1])
    with pytest.raises(ValueError, match="step_size must be 0 or more"):
        debias.GroupDRO([4], step_size=-1)
    with pytest.raises(TypeError, match="must be an OccamLoss"):
        debias.SpectralDecoupling(loss=nn.CrossEntropyLoss())


def test_pgi_warns_of_a_frozen_backbone():
    with pytest.warns(UserWarning, match="frozen"):
        debias.PGI(tiny_occamnet().freeze_backbone(), 10)


def test_pgi_refuses_an_occamnet_within_another_module():
    with pytest.raises(TypeError, match="nothing around it"):
        debias.PGI(torch.nn.Sequential(tiny_occamnet()), 10)
