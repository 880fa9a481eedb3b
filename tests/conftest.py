import os

import pytest
import torch
from hypothesis import settings

from tests import helpers

# Each pytest worker, and each process that a test starts, gets one core and no network.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def model(_seed):
    return helpers.tiny_occamnet()
