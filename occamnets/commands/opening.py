"""Open the run that a command is given, on its device."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import nn

from occamnets.serve.cascade import Cascade
from occamnets.serve.passes import TORCH
from occamnets.store.run import Run, load_run
from occamnets.training.devices import parse_device


def open_run(folder: Path, device: str | None) -> Run:
    target, run = parse_device(device), load_run(folder)
    move(run.model, target)
    return run


def move(model: nn.Module, device: torch.device) -> None:
    """A cascade with a step for ONNX Runtime stays on the CPU."""
    steps = model.steps if isinstance(model, Cascade) else ()
    if device.type != "cpu" and all(step.runtime == TORCH for step in steps):
        model.to(device)
