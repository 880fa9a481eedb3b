"""How many operations the default loss issues, each of which a GPU pays for with a launch."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import occamnets
from tests.helpers import images, labels, stock


class Operations(TorchDispatchMode):
    """Counts every operation but the views."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("keep_head", "most"), [(None, 270), (True, 250)])
def test_the_default_loss_stays_within_its_operations(keep_head, most):
    model = occamnets.wrap(stock("resnet18"), keep_head=keep_head, example_input=images(1))
    criterion, output, target = occamnets.OccamLoss(), model(images()), labels()
    with Operations() as operations:
        criterion(output, target)
    assert operations.count <= most
