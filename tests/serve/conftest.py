from unittest.mock import Mock

import pytest

import occamnets
from occamnets.risk.control import RiskController
from tests.clocks import PricedStages, PricedSteps, using
from tests.helpers import as_if_trained, spread_over_exits
from tests.serve import BATCH
from tests.serve.patterns import PatternNet, batched, patterns


@pytest.fixture
def model(model):
    """Four of BATCH's rows leave at each exit."""
    spread_over_exits(as_if_trained(model, BATCH), BATCH)
    return model


@pytest.fixture
def clock():
    """Made-up times for the stages of `calibrate`."""
    with using(PricedStages()) as clock:
        yield clock


@pytest.fixture(scope="session")
def fast():
    """Shared: a test that changes it must work on a copy."""
    with using(PricedSteps()):
        return occamnets.speed_up(PatternNet(), batched(*patterns(400)[:2]), sizes=[16])


@pytest.fixture
def tested(monkeypatch):
    """A call that gives the positions of the images that the latest `speed_up` counted."""
    controller = Mock(wraps=RiskController)
    monkeypatch.setattr("occamnets.tune.speed_up.RiskController", controller)
    return lambda: controller.call_args.args[0].positions
