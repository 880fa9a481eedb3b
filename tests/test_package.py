import subprocess
import sys

import occamnets
from tests.cli import invoke


def test_importing_needs_no_extra_and_the_subpackages_come_on_first_use():
    script = """
import sys, occamnets
extras = {"accelerate", "h5py", "matplotlib", "onnxruntime", "torchmetrics", "typer"}
assert not extras & sys.modules.keys(), extras & sys.modules.keys()
assert callable(occamnets.evaluation.evaluate) and callable(occamnets.data.biased_mnist)
assert not hasattr(occamnets, "datum")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_version():
    assert invoke("--version").stdout == f"occamnets {occamnets.__version__}\n"
