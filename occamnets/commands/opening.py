"""Open the run that a command is given, on its device."""

from __future__ import annotations

from pathlib import Path

from torch import nn

from occamnets.serve.cascade import Cascade
from occamnets.serve.passes import TORCH
from occamnets.store.run import Run, load_run
from occamnets.training.devices import parse_device


def open_run(folder: Path, device: str | None) -> Run:
    move((run := load_run(folder)).model, device)
    return run


def move(model: nn.Module, device: str | None) -> None:
    """A cascade with a step for ONNX Runtime stays on the CPU, and refuses any other by name."""
    target, steps = parse_device(device), model.steps if isinstance(model, Cascade) else ()
    if target.type != "cpu" and (device or all(step.runtime == TORCH for step in steps)):
        model.to(target)
