"""The `occamnets` command: parse, call, print."""

from __future__ import annotations

import importlib
import sys


def main() -> None:
    try:
        for package in ("typer", "accelerate", "matplotlib", "torchmetrics"):
            importlib.import_module(package)
    except ImportError:
        sys.exit('The occamnets command needs the cli extra: pip install "occamnets[cli]"')
    from occamnets.cli.app import app

    app(prog_name="occamnets")
