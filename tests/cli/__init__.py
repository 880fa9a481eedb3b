import inspect
import json

from typer.testing import CliRunner

from occamnets.commands.app import app
from occamnets.commands.train import train
from occamnets.training.options import train_options

QUICK = [
    "--model",
    "test_resnet",
    "--size",
    "32",
    "--batch-size",
    "8",
    "--lr",
    "0.01",
    "--workers",
    "0",
]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def figures(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def error(*arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr.rpartition("Error: ")[2]


def options_for(**arguments):
    """The options that `occamnets train` would run with, given these arguments."""
    defaults = {name: each.default for name, each in inspect.signature(train).parameters.items()}
    return train_options(defaults | arguments)
