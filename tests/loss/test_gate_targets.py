"""The default gate targets, as the gates' gradients show them."""

import pytest
import torch
from torch.testing import assert_close

from occamnets import OccamLoss
from tests.loss.outputs import output_of

ROWS = 100


def targets(wrong_at_exit_1, wrong_at_last=(), **options):
    """`(ROWS, 3)`. Every label is 0, and each exit is less sure of a row than of the one before."""
    logits = torch.zeros(3, ROWS, 2)
    logits[..., 0] = torch.linspace(5, 1, ROWS)
    logits[1, list(wrong_at_exit_1)] *= -1
    logits[2, list(wrong_at_last)] *= -1
    output = output_of([each[..., None, None] for each in logits], torch.zeros(ROWS, 3))
    gates = output.gate_logits.requires_grad_()
    loss = OccamLoss(**options).terms(output, torch.zeros(ROWS, dtype=torch.long))["gate"]
    return 0.5 - ROWS * torch.autograd.grad(loss, gates)[0]


@pytest.mark.parametrize(("wrong", "last_too"), [([50, 99], []), (range(70, 100), range(70, 98))])
def test_an_exit_that_is_nearly_as_accurate_as_the_last_takes_every_image(wrong, last_too):
    found = targets(wrong, last_too)[:, 1]
    assert_close(found[list(wrong)], torch.full((len(wrong),), 0.9))
    assert_close(found[:50], torch.ones(50))


def test_a_weaker_exit_takes_its_surest_images_while_it_loses_none_in_all():
    weak = [40, *range(60, 100)]
    assert (targets(weak)[:, 1] > 0.5).tolist() == [row < 40 for row in range(ROWS)]
    assert (targets(weak, [10])[:, 1] > 0.5).tolist() == [row < 60 for row in range(ROWS)]


def test_gate_0_and_a_given_tau_keep_the_quantile_targets():
    default, given = targets([50, 99]), targets([50, 99], tau_0=0.85)
    assert_close(default[:, 0], given[:, 0])
    assert (given[[50, 99], 1] < 0.5).all()
