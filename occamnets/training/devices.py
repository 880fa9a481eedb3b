"""Choose where a command runs."""

from __future__ import annotations

import os

import torch
from accelerate import Accelerator


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def parse_device(name: str | None) -> torch.device:
    if name is None:
        return best_device()
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"There is no device {name!r} here. Try --device cpu.") from error


def default_workers() -> int:
    """On a small machine the cores are better spent on the model."""
    return min(8, _cores() // 4)


def decoding_workers() -> int:
    """For serving, where a fast model waits for its images. An idle worker costs nothing."""
    return min(8, _cores())


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def make_accelerator(precision: str | None = None) -> Accelerator:
    """By default, the precision that `accelerate launch` was given, else 16 bits on CUDA."""
    device = best_device()
    if (
        precision is None
        and "ACCELERATE_MIXED_PRECISION" not in os.environ
        and device.type == "cuda"
    ):
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return Accelerator(mixed_precision=precision, cpu=device.type == "cpu")
