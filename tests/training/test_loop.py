import pytest
import torch
from held_batches import HeldBatches
from torch import nn

from occamnets import OccamLoss, wrap
from occamnets.data.preprocessing import shift_and_mirror
from occamnets.data.samples import group_within_classes
from occamnets.training.job import takes_channels_last
from occamnets.training.loop import build_objective
from occamnets.training.options import RECIPES
from tests.helpers import images, labels


def rates(schedule, steps=2):
    """At the start of each epoch, with a new scheduler for each as in training."""
    optimizer = schedule.make_optimizer([torch.nn.Parameter(torch.zeros(1))], torch.device("cpu"))
    return optimizer, [
        schedule.start_epoch(optimizer, e, steps).get_last_lr()[0] for e in range(schedule.epochs)
    ]


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("biased_mnist", torch.optim.Adam, [1e-3] * 50 + [1e-4] * 20 + [1e-5] * 20),
        ("coco_on_places", torch.optim.SGD, [0.1] * 100 + [0.01] * 20 + [1e-3] * 20 + [1e-4] * 10),
        ("bar", torch.optim.Adam, [5e-4] * 150),
    ],
)
def test_the_papers_schedules(name, kind, expected):
    optimizer, found = rates(RECIPES[name].schedule)
    assert type(optimizer) is kind
    assert optimizer.defaults["weight_decay"] == 5e-4
    assert found == pytest.approx(expected)


def test_held_batches_pair_each_image_with_its_label_and_position():
    pixels = torch.arange(11, dtype=torch.uint8)[:, None, None, None].expand(-1, 3, 2, 2)
    batches = list(HeldBatches(pixels, 2 * torch.arange(11), 4, torch.device("cpu")).of_epoch(0))
    seen, targets, positions = map(torch.cat, zip(*batches, strict=True))
    assert len(positions.unique()) == 8
    assert (255 * seen[:, 0, 0, 0]).round().equal(positions.float())
    assert targets.equal(2 * positions)


@pytest.mark.parametrize("method", ["erm", "sd", "upweight", "gdro", "pgi"])
def test_a_step_with_the_papers_gate_targets_reads_nothing_from_the_device(method, model):
    """The meta device holds no values, so any read of it raises."""
    model.to("meta")
    objective = build_objective(
        RECIPES["coco_on_places"].method(method, plain=False),
        model,
        OccamLoss(),
        group_within_classes(labels(16).tolist(), [0, 1] * 8),
        total_steps=2,
        record_gate_targets=True,
    ).to("meta")
    held = HeldBatches(images(16).byte(), labels(16), 8, torch.device("meta"), shift_and_mirror)
    for batch, targets, positions in held.of_epoch(0):
        objective(model(batch), targets, positions).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


class Views(nn.Module):
    def forward(self, features):
        return features.view(len(features), -1).view(features.shape)


@pytest.mark.parametrize(("layer", "expected"), [(nn.ReLU, True), (Views, False)])
def test_only_a_model_that_runs_in_channels_last_memory_is_trained_in_it(layer, expected):
    blocks = [nn.Sequential(nn.Conv2d(channels, 8, 3, 2), layer()) for channels in (3, 8, 8)]
    plain = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    for model in (plain, wrap(plain, example_input=images(1, 32))):
        assert takes_channels_last(model, 32) == expected
        assert all(weight.is_contiguous() for weight in model.parameters())
