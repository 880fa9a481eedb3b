"""The whole job on each device at hand."""

import pytest
import torch
from torch.testing import assert_close

import occamnets
from tests.helpers import as_if_trained, images, labels, spread_over_exits, stock

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])
def test_wrap_train_save_route_and_measure(device, tmp_path):
    batch, target = images(9).to(device), labels(9).to(device)
    model = occamnets.wrap(stock("test_resnet").to(device))
    for index in (None, torch.arange(9)):
        with torch.autocast(device, torch.bfloat16):
            loss = occamnets.OccamLoss()(model(batch), target, index=index)
        loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())

    occamnets.save(as_if_trained(model, batch), tmp_path)
    loaded = occamnets.load(tmp_path).double()  # which a GPU does not round to TF32
    exits = spread_over_exits(loaded, images(9).double())
    expected = loaded(images(9).double())
    prediction = occamnets.EarlyExit(loaded.to(device))(images(9))
    assert_close((prediction.exit.cpu(), prediction.logits.cpu()), (exits, expected))
    assert occamnets.benchmark(loaded, batch, repeats=1).exit_rates == (0, 1 / 3, 1 / 3, 1 / 3)
