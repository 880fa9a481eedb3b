import gc
import os

import pytest
import torch
from hypothesis import settings

# Each pytest worker, and each process that a test starts, gets one core and no network.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
# Inductor would import torch again for each compiler process, and for each vector width it probes.
os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="1")
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Spare the garbage collector from going over all that the imports made, again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def model(_seed):
    from tests.helpers import tiny_occamnet  # after the settings above, since it imports Inductor

    return tiny_occamnet()


@pytest.fixture
def times():
    """Made-up times for the steps of `speed_up`."""
    from tests.clocks import PricedSteps, using

    with using(PricedSteps()):
        yield
