"""The CUDA tests, in a process of their own whose "cuda" is simulated."""

import os
import re
import subprocess
import sys

from tests.helpers import ROOT

# Inductor needs the driver. The next two are slow, and test only a real GPU's rounding and streams.
CHOSEN = "not (compile or deep_model or other_routers or cpu)"


def test_the_cuda_tests_pass_on_a_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", "tests.simulated_cuda", "-k", CHOSEN]
    command += ["tests/test_gpu.py", "tests/test_devices.py"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"^\d+ passed, \d+ deselected in", run.stdout, re.MULTILINE), run.stdout
