import json
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from occamnets import OccamLoss
from occamnets.model import output as output_module
from tests.helpers import CLASSES, SHARED, HostReads, images, labels, needs, spread_over_exits
from tests.loss.outputs import output_of, random_output, rows_of

TARGET = torch.tensor([0, 1, 2, 1, 0, 2, 2, 1])


@needs("loss-cases.json")
def test_terms_match_the_authors_code():
    cases = json.loads((SHARED / "loss-cases.json").read_text())
    assert len(cases) == 2
    for case in cases:
        output = output_of(
            [torch.tensor(c) for c in case["cams"]], torch.tensor(case["gate_logits"])
        )
        target = torch.tensor(case["target"])
        terms = OccamLoss().terms(output, target, index=range(len(target)))
        assert {k: v.item() for k, v in terms.items()} == pytest.approx(case["terms"], abs=1e-4)


def by_the_formulas(output, soft_target, gamma, offset, cam_weight, beta, tau_0):
    """One exit at a time, in the plainest way."""
    terms = {"output": 0, "cam": 0, "gate": 0}
    for j, cam in enumerate(output.features):
        logits, gate = cam.mean((2, 3)), output.gate_logits[:, j]
        p = (logits.softmax(1) * soft_target).sum(1).detach()
        w = 1 - output.gate_logits[:, j - 1].sigmoid().detach() if j else p**gamma
        losses = F.cross_entropy(logits, soft_target, reduction="none")
        terms["output"] += ((w / (w.max() + 1e-5) + offset) * losses).mean()

        own = torch.einsum("bchw,bc->bhw", cam, soft_target)
        uniform = torch.full_like(cam, 1 / cam.shape[1])
        divergence = F.kl_div(cam.log_softmax(1), uniform, reduction="none").sum(1)
        terms["cam"] += cam_weight * ((own <= own.mean((1, 2), keepdim=True)) * divergence).mean()

        quantile = p.double().quantile(1 - min(tau_0 + 0.1 * j, 0.99))
        t = (logits.argmax(1) == soft_target.argmax(1)) & (p >= quantile - 1e-12)
        counts = torch.bincount(t.long(), minlength=2)
        losses = F.binary_cross_entropy(gate.sigmoid(), t.float(), reduction="none")
        terms["gate"] += ((counts.max() / counts[t.long()]) ** beta * losses).mean()
    return terms


@given(
    rows=st.integers(1, 21),
    exits=st.integers(2, 7),
    soft=st.booleans(),
    constants=st.sampled_from([(3, 0.1, 0.1, 0.5, 0.5), (1, 0.3, 2.0, 1.0, 0.1)]),
    seed=st.integers(0, 99),
)
def test_terms_and_gradients_follow_the_formulas(rows, exits, soft, constants, seed):
    output = random_output(rows, exits=exits, seed=seed)
    mixture = torch.randn(rows, 3, generator=torch.Generator().manual_seed(seed)).softmax(1)
    target = mixture if soft else mixture.argmax(1)
    names = ("gamma", "weight_offset", "cam_weight", "beta", "tau_0")
    criterion = OccamLoss(**dict(zip(names, constants, strict=True)))
    expected = by_the_formulas(output, target if soft else F.one_hot(target, 3).float(), *constants)
    assert_close(criterion.terms(output, target), expected)
    inputs = (*output.features, output.gate_logits)
    assert_close(
        torch.autograd.grad(criterion(output, target), inputs),
        torch.autograd.grad(sum(expected.values()), inputs),
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"weight": torch.arange(1.0, 6), "label_smoothing": 0.1}])
def test_the_value_is_the_validation_loss_and_the_gradient_the_objectives(
    model, options, reduction
):
    spread_over_exits(model, images())
    output, target = model.forward_exits(images()), labels().where(torch.arange(8) > 0, -100)
    criterion = OccamLoss(reduction=reduction, **options)
    loss, objective = criterion(output, target), criterion.objective(output, target)
    assert_close(loss, F.cross_entropy(model(images()), target, reduction=reduction, **options))
    assert_close(objective, sum(criterion.terms(output, target).values()))
    assert objective.sum() > 2 * loss.sum()
    loss *= 1024 / 3  # in place, as loops scale it
    ours, expected = (
        torch.autograd.grad(each.sum(), list(model.parameters()), retain_graph=True)
        for each in (loss, objective * (1024 / 3))
    )
    assert_close(ours, expected, rtol=0, atol=0)


def test_an_overflow_at_an_exit_that_answers_nothing_shows_in_the_value():
    output = random_output(8)
    output.exit_logits[0, 0, 0] = torch.inf
    assert not OccamLoss()(output, TARGET).isfinite()


def test_index_alone_selects_the_papers_tau():
    def gate_term_at_a_second_visit(**options):
        criterion = OccamLoss(**options)
        for seed in (0, 1):
            output = random_output(40, seed=seed)
            target = output.exit_logits[:, 0].argmax(1).where(torch.arange(40) % 2 > 0, 0)
            terms = criterion.terms(output, target, index=range(40))
        return terms["gate"]

    assert gate_term_at_a_second_visit() == gate_term_at_a_second_visit(tau_0=0.5)
    assert gate_term_at_a_second_visit() != gate_term_at_a_second_visit(tau_0=0.85)


@pytest.mark.parametrize("index", [None, torch.arange(8)])
@pytest.mark.parametrize("options", [{}, {"weight": torch.tensor([1.0, 2.0, 5.0])}])
def test_ignored_rows_count_in_no_term(options, index):
    output, kept = random_output(8), TARGET != 1
    assert_close(
        OccamLoss(ignore_index=1, **options).terms(output, TARGET, index=index),
        OccamLoss(**options).terms(
            rows_of(output, kept), TARGET[kept], index=None if index is None else index[kept]
        ),
    )


@pytest.mark.parametrize("index", [None, torch.arange(4)])
@pytest.mark.parametrize("options", [{}, {"weight": torch.ones(3), "label_smoothing": 0.1}])
def test_a_wholly_ignored_batch_gives_zero_and_zero_gradients(options, index):
    output = random_output(4)
    loss = OccamLoss(**options)(output, torch.full((4,), -100), index=index)
    gradients = torch.autograd.grad(loss, (*output.features, output.gate_logits))
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.filterwarnings("ignore:A row of labels sums to")
@pytest.mark.parametrize("target", [TARGET, TARGET.where(TARGET != 0, -100), torch.rand(8, 3)])
@pytest.mark.parametrize(
    "options", [{}, {"weight": torch.tensor([1.0, 2.0, 5.0]), "label_smoothing": 0.2}]
)
def test_cross_entropy_is_torchs(options, target):
    output, reference = random_output(8), nn.CrossEntropyLoss(**options)
    logits = output.exit_logits.detach()
    assert_close(OccamLoss(**options)(logits[:, 0], target), reference(logits[:, 0], target))
    unweighted = OccamLoss(weight_eps=math.inf, weight_offset=1, **options)
    assert_close(
        unweighted.terms(output, target)["output"],
        sum(reference(each, target) for each in logits.unbind(1)),
    )


def test_plain_logits_that_need_gradients_warn_once():
    criterion, logits = OccamLoss(), torch.randn(8, 3, requires_grad=True)
    with pytest.warns(UserWarning, match="trains no gates") as caught:
        criterion(logits, TARGET), criterion(logits, TARGET)
    assert len(caught) == 1


def test_sample_weights_scale_only_each_samples_classification_loss():
    output, criterion = random_output(8), OccamLoss()
    plain = criterion.terms(output, TARGET)
    doubled = criterion.terms(output, TARGET, sample_weight=torch.full((8,), 2.0))
    assert_close(doubled, plain | {"output": 2 * plain["output"]})
    only_third = criterion.terms(output, TARGET, sample_weight=torch.eye(8)[2])["output"]
    (gradient,) = torch.autograd.grad(only_third, output.features[1])
    assert gradient.flatten(1).any(1).nonzero().tolist() == [[2]]


def test_the_criterion_can_be_replaced():
    output, smoothed = random_output(8), nn.CrossEntropyLoss(reduction="none", label_smoothing=0.3)
    assert_close(
        OccamLoss(criterion=smoothed)(output, TARGET),
        OccamLoss(label_smoothing=0.3)(output, TARGET),
    )
    for reducing in (nn.CrossEntropyLoss(torch.ones(3)), nn.CrossEntropyLoss(reduction="sum")):
        with pytest.raises(ValueError, match="reduction='none'"):
            OccamLoss(criterion=reducing)(output, TARGET)


def test_large_class_maps_are_built_in_chunks_with_the_same_result(monkeypatch):
    def loss_and_gradients():
        output = random_output(8)
        loss = OccamLoss()(output, TARGET)
        return loss, torch.autograd.grad(loss, output.features)

    whole, sizes, class_maps = loss_and_gradients(), [], output_module.class_maps
    monkeypatch.setattr(output_module, "_CHUNK_SIZE", 3 * 24)
    monkeypatch.setattr(
        output_module, "class_maps", lambda f, *r: sizes.append(len(f)) or class_maps(f, *r)
    )
    assert_close(loss_and_gradients(), whole)
    assert max(sizes) == 4


@pytest.mark.parametrize(
    ("target", "arguments", "message"),
    [
        (TARGET + 1, {}, "label 3 is out of range: the model has 3 classes"),
        (TARGET - 1, {}, "label -1 is out of range"),
        (TARGET[:, None], {}, r"integer classes of shape \(8,\)"),
        (TARGET.float(), {}, r"integer classes of shape \(8,\)"),
        (TARGET, {"sample_weight": torch.ones(8, 1)}, "one weight for each sample"),
        (TARGET, {"index": torch.arange(7)}, "position in the data set"),
        (TARGET, {"index": torch.arange(8) - 1}, "position in the data set"),
    ],
)
def test_bad_arguments(target, arguments, message):
    with pytest.raises(ValueError, match=message):
        OccamLoss()(random_output(8), target, **arguments)


@pytest.mark.parametrize("soft", [False, True])
def test_a_training_step_never_reads_a_value_from_the_device(model, soft):
    """On the meta device there is none to read, so any such step would raise."""
    model, batch = model.to("meta"), images().to("meta")
    target = (torch.eye(CLASSES)[labels()] if soft else labels()).to("meta")
    criterion = OccamLoss(weight=torch.ones(CLASSES), label_smoothing=0.1).to("meta")
    with HostReads() as reads:
        criterion(model(batch), target, sample_weight=torch.ones(8, device="meta")).backward()
    assert reads.operators == []
