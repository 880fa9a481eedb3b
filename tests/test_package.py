import configparser
import json
import subprocess
import sys
from pathlib import Path

import torch
from torch.testing import assert_close

import occamnets
from tests.cli import invoke
from tests.helpers import stock


def test_a_new_process_loads_models_with_no_extra_and_gets_subpackages_on_first_use(tmp_path):
    names, expected = ["test_resnet", "torchvision/squeezenet1_1"], []
    for i, name in enumerate(names):
        model = occamnets.wrap(stock(name)).eval()
        occamnets.save(model, tmp_path / str(i))
        expected.append(model(torch.ones(1, 3, 64, 64)).tolist())
    script = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
import occamnets, torch
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
print([occamnets.load(i)(torch.ones(1, 3, 64, 64)).tolist() for i in "01"])
extras = {"accelerate", "h5py", "matplotlib", "onnxruntime", "torchmetrics", "typer"}
assert not extras & sys.modules.keys(), extras & sys.modules.keys()
assert callable(occamnets.evaluation.evaluate) and callable(occamnets.data.biased_mnist)
assert not hasattr(occamnets, "datum")
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert_close(json.loads(printed), expected, rtol=1e-5, atol=1e-6)


def test_the_wheel_takes_every_file_that_is_no_code():
    package, setup = Path(occamnets.__file__).parent, configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    listed = {package / name for name in setup["options.package_data"]["occamnets"].split(", ")}
    files = {path for path in package.rglob("*.*") if path.suffix not in (".py", ".pyc")}
    assert files == listed


def test_the_version():
    assert invoke("--version").stdout == f"occamnets {occamnets.__version__}\n"
