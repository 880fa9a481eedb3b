"""How a trainer's images are read and validated."""

import os
import random
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from occamnets._common import devices
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import DataSource
from occamnets.training.loop import LoadedBatches
from occamnets.training.supervised import SupervisedJob
from tests.cli import options_for
from tests.helpers import tiny_occamnet, tiny_resnet, write_class_folders


class Draws:
    """Each image is two random numbers, and its label the process that made it."""

    def __len__(self):
        return 9

    def __getitem__(self, position):
        return torch.tensor([torch.rand(()), random.random()]), os.getpid()


def epoch(batches, number):
    """With what the trainer would draw next, as for dropout."""
    torch.manual_seed(number)
    images, makers, positions = map(torch.cat, zip(*batches.of_epoch(number), strict=True))
    return (images, positions, torch.rand(())), set(makers.tolist())


def test_workers_last_and_a_resumed_epoch_draws_what_an_unbroken_one_does():
    unbroken, resumed = (
        LoadedBatches(Draws(), 2, 0, devices.make_accelerator(), workers) for workers in (2, 1)
    )
    (first, makers), (second, later_makers) = epoch(unbroken, 0), epoch(unbroken, 1)
    assert makers == later_makers != {os.getpid()}
    assert len(unbroken) == 4
    assert len(torch.cat([first[0], second[0]]).unique()) == 2 * 8 * 2
    assert_close(epoch(resumed, 1)[0], second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("device", "cores", "processes", "workers"),
    [("cpu", 16, 1, 4), ("cuda", 16, 1, 15), ("cuda", 64, 8, 7), ("cuda", 2, 4, 0)],
)
def test_workers_suit_the_machine(device, cores, processes, workers, monkeypatch):
    monkeypatch.setattr(devices, "best_device", lambda: torch.device(device))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert devices.default_workers() == workers


@pytest.mark.parametrize("build", [tiny_resnet, tiny_occamnet])
def test_any_model_is_validated_in_the_precision_of_training(build, tmp_path, monkeypatch):
    write_class_folders(tmp_path / "data")
    accelerator, model, dtypes = devices.make_accelerator(), build(), set()
    monkeypatch.setattr(accelerator, "autocast", partial(torch.autocast, "cpu", torch.bfloat16))
    first = next(each for each in model.modules() if isinstance(each, torch.nn.Conv2d))
    first.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
    options = options_for(model="test_resnet")
    job = SupervisedJob(options, DataSource(tmp_path / "data"), tmp_path / "run", accelerator, 0)
    job.start(model, Preprocessing(32), blueprint=None)
    job.validate(1)
    assert dtypes == {torch.bfloat16}
