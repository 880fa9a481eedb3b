"""The libraries that run steps. To add one, write a `Backend` and list it in `BACKENDS`."""

from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from occamnets.backends.onnx_runtime import OnnxRuntime
from occamnets.backends.openvino import OpenVino
from occamnets.backends.pytorch import Setup, Torch
from occamnets.backends.step import ONNX_RUNTIME, OPENVINO, TORCH, Runner, Step


class Backend(Protocol):
    """Builds, runs, saves and loads one model's steps. What a built step is, only it knows."""

    title: str
    """Its name in messages."""
    precisions: tuple[str, ...]
    devices: tuple[str, ...] | None
    """The types of device that it runs on, or None for all."""
    needs_model: bool
    """Whether its steps run on the torch model, which a cascade must then keep and save."""
    by_default: bool
    """Whether `speed_up` may use it without being asked to."""

    def __init__(self, setup: Setup) -> None: ...

    @staticmethod
    def how_to_install() -> str | None:
        """The command that installs it, or None if it is installed."""

    def build(self, step: Step, images: Tensor) -> Any:
        """Make the step from the model. `images`, three or more, calibrate its quantisation."""

    def count_sensitive_layers(self, step: Step, images: Tensor) -> int:
        """Find the layers that int8 harms most. `float_layers` then keeps those in float."""

    def runners(self, step: Step, built: Any, first: bool) -> list[Runner]:
        """What runs the built step, one after another. The `first` step gets whole batches."""

    @staticmethod
    def save(built: Any, folder: Path, stem: str) -> str:
        """Write a file named `stem-checksum.suffix`, and return that name."""

    @staticmethod
    def load(file: Path, stem: str) -> Any:
        """Read what `save` wrote, or raise ValueError if it is damaged."""

    @staticmethod
    def onnx_graph(built: Any) -> bytes | None:
        """The built step as an ONNX graph. With None, an export makes one from the model."""


# In the order of preference. torch runs any model, so it comes last.
BACKENDS: dict[str, type[Backend]] = {
    ONNX_RUNTIME: OnnxRuntime,
    OPENVINO: OpenVino,
    TORCH: Torch,
}
