"""The ONNX Runtime backend. It imports the `onnx` extra only once it builds or runs a step."""

import os
import zlib
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from occamnets._common.files import reporting_damage
from occamnets._common.probe import probing
from occamnets.backends.pytorch import Resize, Setup
from occamnets.backends.step import Batch, Readings, Runner, Step

# ONNX Runtime reads this as it loads, and otherwise reports its use and writes a device id.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The largest activation of a typical classifier, for each pixel that it is given. ONNX Runtime does
# not tell, and keeps the memory of the largest chunk that it has run.
_BYTES_PER_PIXEL = 32


class OnnxRuntime:
    """Runs steps on a CPU. A built step is a serialised graph from images to its readings."""

    title = "ONNX Runtime"
    precisions: tuple[str, ...] = ("int8", "float32")
    devices: tuple[str, ...] | None = ("cpu",)
    needs_model = False

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._exported: dict[Step, Any] = {}
        self._quantized: dict[Step, bytes] = {}
        self._quantizers: dict[Step, Any] = {}  # only the latest, since it holds the weights again
        self._sensitive: list[int] = []

    @staticmethod
    def how_to_install() -> str | None:
        installed = all(map(find_spec, ("onnx", "onnxruntime", "onnxscript")))
        return None if installed else 'pip install "occamnets[onnx]"'

    def build(self, step: Step, images: Tensor) -> bytes:
        """Any precision but int8 gives float32."""
        if step.precision != "int8":
            return self._with_view_and_gate(step, self._classifier(step, images))
        if step not in self._quantized:
            graph = self._quantizer(step, images).quantized(self._sensitive[: step.float_layers])
            self._quantized[step] = self._with_view_and_gate(step, graph)
        return self._quantized[step]

    def count_sensitive_layers(self, step: Step, images: Tensor) -> int:
        self._sensitive = self._quantizer(step, images).sensitive_layers()
        return len(self._sensitive)

    def runners(self, step: Step, built: bytes, before: Step | None) -> list[Runner]:
        require_onnx("This cascade")
        from occamnets.backends.onnx_graph import Session

        _, shape, classes, _ = self._setup
        remedy = "Restore the cascade's folder from a copy, or run speed_up again."
        try:
            session = Session(built)
        except Exception as error:  # each of its errors is a class of its own
            raise ValueError(
                f"A step is damaged, or too new for this ONNX Runtime ({str(error).strip()}). "
                f"{remedy}"
            ) from error
        if session.output_shapes[0][1:] != [classes]:
            raise ValueError(f"A step does not give this cascade's {classes} classes. {remedy}")
        if session.input_shapes[0][1:] != list(shape):
            raise ValueError(f"A step does not take this cascade's {shape} images. {remedy}")
        assert step.size is not None
        return [_SessionRunner(session, _BYTES_PER_PIXEL * (step.size / min(shape[1:])) ** 2)]

    @staticmethod
    def save(built: bytes, folder: Path, stem: str) -> str:
        (folder / (name := _file_name(built, stem))).write_bytes(built)
        return name

    @staticmethod
    def load(file: Path, stem: str) -> bytes:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing. Copy the whole folder, or save it again.")
        built = file.read_bytes()
        with reporting_damage(file):
            if _file_name(built, stem) != file.name:
                raise ValueError("its checksum is wrong")
        return built

    @staticmethod
    def onnx_graph(built: bytes) -> bytes | None:
        return built

    def _with_view_and_gate(self, step: Step, classifier: Any) -> bytes:
        from occamnets.backends.onnx_graph import step_graph

        _, shape, classes, _ = self._setup
        return step_graph(classifier, Resize.of(shape, step), shape, classes).SerializeToString()

    def _quantizer(self, step: Step, images: Tensor) -> Any:
        from occamnets.backends.int8 import Quantizer

        if (step := _in_float(step)) not in self._quantizers:
            graph, views = self._classifier(step, images), self._views(step, images)
            self._quantizers = {step: Quantizer(graph, views)}
        return self._quantizers[step]

    def _views(self, step: Step, images: Tensor) -> Tensor:
        resize = Resize.of(self._setup.image_shape, step)
        return images.float() if resize is None else resize(images.float())

    def _classifier(self, step: Step, images: Tensor) -> Any:
        """The float graph from the step's resized images to its logits."""
        from occamnets.backends.onnx_graph import export_module, reproduces, sized_for

        step, views = _in_float(step), self._views(step, images)
        if step not in self._exported:
            assert self._setup.modules is not None
            module = self._setup.modules.classifier(step)
            # Exporting is slow, and a CNN's graph for one size usually holds for any other.
            alike = (graph for other, graph in self._exported.items() if other.exit == step.exit)
            graph = None if step.taught else next(alike, None)
            with probing(module):
                if graph is None or not reproduces(sized_for(graph, views), module, [views]):
                    graph = export_module(module, [views])
            self._exported[step] = graph
        return sized_for(self._exported[step], views)


def require_onnx(purpose: str) -> None:
    if command := OnnxRuntime.how_to_install():
        raise ImportError(f"{purpose} needs the onnx extra: {command}")


class _SessionRunner(Runner):
    """Picks rows with NumPy. After a copy, torch's threads would spin on the session's cores."""

    def _run(self, batch: Batch, rows: Tensor | None) -> tuple[Readings, Batch]:
        if rows is not None:
            batch = Batch.of(torch.from_numpy(batch.carried[0].float().numpy()[rows.numpy()]))
        return self.work(batch)


def _in_float(step: Step) -> Step:
    return replace(step, precision="float32", float_layers=0)


def _file_name(graph: bytes, stem: str) -> str:
    return f"{stem}-{zlib.crc32(graph):08x}.onnx"
