import pytest

from tests.helpers import as_if_trained, spread_over_exits
from tests.inference import BATCH


@pytest.fixture
def model(model):
    """Four of BATCH's rows leave at each exit."""
    spread_over_exits(as_if_trained(model, BATCH), BATCH)
    return model
