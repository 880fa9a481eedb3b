"""What version 0.1.0 pickled. These name our modules, so moving a class could break them."""

from pathlib import Path

import torch
from torch.testing import assert_close

import occamnets


def test_pickled_models_routers_and_results_still_open():
    saved = torch.load(Path(__file__).with_name("saved") / "pickles-0.1.0.pt", weights_only=False)
    model, router, batch, expected = (saved[k] for k in ("model", "router", "images", "prediction"))
    assert expected.exit.bincount().tolist() == [0, 2, 2, 2]
    assert_close(router(batch), expected)
    assert_close(model(batch), expected.logits)
    assert model.served_shape is None

    rebuilt = occamnets.EarlyExit(model, thresholds=2.0)
    rebuilt.load_state_dict(saved["router_state"])
    assert_close(rebuilt(batch), expected)
    assert "Agreement with the last exit" in str(saved["point"])
    assert "Speed-up over" in str(saved["benchmark"])
