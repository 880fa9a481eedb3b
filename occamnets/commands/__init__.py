"""The `occamnets` command: the options and the text of each of its commands."""

import importlib
import io
import sys

_CLI_EXTRA = ("typer", "accelerate", "jinja2", "matplotlib", "torchmetrics")


def main() -> None:
    for package in _CLI_EXTRA:
        try:
            importlib.import_module(package)
        except ImportError as error:
            if isinstance(error, ModuleNotFoundError) and error.name in _CLI_EXTRA:
                sys.exit('The occamnets command needs the cli extra: pip install "occamnets[cli]"')
            sys.exit(f"{package} is installed, but cannot be imported: {error}. Reinstall it.")
    from occamnets.commands.app import app

    if isinstance(sys.stdout, io.TextIOWrapper):  # escape what its encoding lacks, and do not fail
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="occamnets")
