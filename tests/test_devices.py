"""The whole job on each device at hand."""

import pytest
import torch
from held_batches import HeldBatches
from torch.testing import assert_close

import occamnets
from occamnets import debias
from tests.debias.test_contract import GROUPS, METHODS, TARGET
from tests.helpers import as_if_trained, images, labels, spread_over_exits, stock, tiny_occamnet

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])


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


@pytest.mark.parametrize("name", METHODS)
def test_each_method_trains_on_held_images(device, name):
    model = tiny_occamnet().to(device)
    method = METHODS[name](model).to(device)
    pixels = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
    for batch, target, rows in HeldBatches(pixels, TARGET, 4, torch.device(device)).of_epoch(0):
        assert target.cpu().equal(TARGET[rows])
        with torch.autocast(device, torch.bfloat16):
            loss = method(model(batch), target, GROUPS[rows], index=rows)
        loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_committee_learns_where_its_features_are(device):
    target = torch.arange(60) % 3
    features = (torch.eye(128)[target] + 0.02 * torch.randn(60, 128)).to(device)
    lwbc = debias.LWBC(features, target, members=3, epochs=8, lr=0.003, batch_size=16).fit()
    assert lwbc.classifier(features).argmax(dim=1).cpu().equal(target)
    assert lwbc.consensus.weights.device.type == "cpu"
