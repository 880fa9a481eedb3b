"""Choose the device that a command runs on, and how many processes read its images."""

import os

import torch
from accelerate import Accelerator

_MOST_WORKERS = 32  # each holds two batches in shared memory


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
    """Use all cores but one to feed a GPU, and leave most to the model on a CPU."""
    if best_device().type == "cuda":
        return min(_MOST_WORKERS, _cores() - 1)
    return min(8, _cores() // 4)


def decoding_workers() -> int:
    """Use more workers to serve than to train, since a fast model waits for its images."""
    return max(min(8, _cores()), default_workers())


def _cores() -> int:
    """Count the cores, divided among the processes that a launcher started on this machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def make_accelerator(precision: str | None = None, device_name: str | None = None) -> Accelerator:
    """Set up training. The precision defaults to `accelerate launch`'s, else 16 bits on CUDA."""
    device = parse_device(device_name)
    if device.type not in ("cpu", best_device().type):
        raise ValueError(f"Training cannot run on {device_name!r}. Try --device cpu.")
    if device_name and device.type == "cuda":  # a launcher then gives each process its own
        torch.cuda.set_device(device)
    is_chosen = precision is not None or "ACCELERATE_MIXED_PRECISION" in os.environ
    if device.type == "cuda" and not is_chosen:
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return Accelerator(mixed_precision=precision, cpu=device.type == "cpu")
