import pytest

from tests.cli import QUICK, figures
from tests.helpers import write_class_folders


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_class_folders(root / "train", 12)
    write_class_folders(root / "test", 2, ["green", "red"])
    return root


@pytest.fixture(scope="session")
def run(data, tmp_path_factory):
    """Shared: a test that changes it must work on a copy."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    figures("train", data, "--out", folder, "--epochs", 12, *QUICK)
    return folder
