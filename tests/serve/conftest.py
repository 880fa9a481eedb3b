import pytest

import occamnets
from tests.helpers import as_if_trained, spread_over_exits
from tests.serve import BATCH
from tests.serve.patterns import PatternNet, batched, fix_times, patterns


@pytest.fixture
def model(model):
    """Four of BATCH's rows leave at each exit."""
    spread_over_exits(as_if_trained(model, BATCH), BATCH)
    return model


@pytest.fixture
def times(monkeypatch):
    fix_times(monkeypatch)


@pytest.fixture(scope="session")
def fast():
    """Shared: a test that changes it must work on a copy."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        fix_times(monkeypatch)
        return occamnets.speed_up(PatternNet(), batched(*patterns(400)[:2]), sizes=[16])
