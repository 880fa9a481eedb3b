"""The ONNX Runtime backend. It imports the `onnx` extra only once it builds or runs a step."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamnets._common.files import reporting_damage
from occamnets._common.probe import probing
from occamnets.backends.pytorch import Setup
from occamnets.backends.step import Batch, Readings, Runner, Step
from occamnets.backends.views import Resize

# ONNX Runtime reads this as it loads, and otherwise reports its use and writes a device id.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The largest activation of a typical classifier, for each pixel that it is given. ONNX Runtime does
# not tell, and keeps the memory of the largest chunk that it has run.
_BYTES_PER_PIXEL = 32


class OnnxRuntime:
    """Runs steps on a CPU. A built step is a serialised graph, from `step_graph`."""

    title = "ONNX Runtime"
    precisions: tuple[str, ...] = ("int8", "float32")
    devices: tuple[str, ...] | None = ("cpu",)
    needs_model = False
    by_default = True

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        # Graphs of the whole model, by `_whole` steps.
        self._exported: dict[Step, Any] = {}
        self._quantized: dict[Step, Any] = {}
        self._quantizers: dict[Step, Any] = {}  # only the latest, since it holds the weights again
        self._sensitive: list[int] = []

    @staticmethod
    def how_to_install() -> str | None:
        installed = all(map(find_spec, ("onnx", "onnxruntime", "onnxscript")))
        return None if installed else 'pip install "occamnets[onnx]"'

    def build(self, step: Step, images: Tensor) -> bytes:
        """Any precision but int8 gives float32."""
        from occamnets.backends.int8 import portable
        from occamnets.backends.onnx_graph import step_graph
        from occamnets.backends.onnx_spans import span

        _, shape, classes, _ = self._setup
        if step.precision == "int8" and _whole(step) not in self._quantized:
            in_float = self._sensitive[: step.float_layers]
            self._quantized[_whole(step)] = self._quantizer(step, images).quantized(in_float)
        graph = self._quantized.get(_whole(step)) or self._in_float(step, images)
        if step.exit is not None:
            graph = span(graph, step.after or 0, step.exit, self._views(step, images[:3]))
        takes = shape if step.after is None else None
        graph = step_graph(portable(graph), takes, Resize.of(shape, step), classes)
        return graph.SerializeToString()

    def count_sensitive_layers(self, step: Step, images: Tensor) -> int:
        self._sensitive = self._quantizer(step, images).sensitive_layers()
        return len(self._sensitive)

    def runners(self, step: Step, built: bytes, first: bool) -> list[Runner]:
        if command := self.how_to_install():
            raise ImportError(f"This cascade needs {self.title}: {command}")
        _, shape, classes, _ = self._setup
        remedy = "Restore the cascade's folder from a copy, or run speed_up again."
        try:
            session = self._session(built)
        except Exception as error:  # each of its errors is a class of its own
            raise ValueError(
                f"A step is damaged, or too new for this {self.title} ({str(error).strip()}). "
                f"{remedy}"
            ) from error
        if session.output_shapes[0][1:] != [classes]:
            raise ValueError(f"A step does not give this cascade's {classes} classes. {remedy}")
        if step.after is None and session.input_shapes[0][1:] != list(shape):
            raise ValueError(f"A step does not take this cascade's {shape} images. {remedy}")
        assert step.size is not None
        view = (step.size / min(shape[1:])) ** 2
        return [_NumpyRunner(partial(_call, session), _BYTES_PER_PIXEL * view)]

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

    def _session(self, graph: bytes) -> Any:
        from occamnets.backends.onnx_graph import Session

        return Session(graph)

    def _quantizer(self, step: Step, images: Tensor) -> Any:
        from occamnets.backends.int8 import Quantizer

        if (key := _whole(step, in_float=True)) not in self._quantizers:
            graph, views = self._in_float(step, images), self._views(step, images)
            self._quantizers = {key: Quantizer(graph, views)}
        return self._quantizers[key]

    def _views(self, step: Step, images: Tensor) -> Tensor:
        resize = Resize.of(self._setup.image_shape, step)
        return images.float() if resize is None else resize(images.float())

    def _in_float(self, step: Step, images: Tensor) -> Any:
        """The float graph from the step's resized images to its logits, or to every exit's."""
        from occamnets.backends.onnx_graph import export_module, reproduces, sized_for

        step, views = _whole(step, in_float=True), self._views(step, images[:3])
        if step not in self._exported:
            assert self._setup.modules is not None
            module = self._setup.modules.logits(step)
            # Exporting is slow, and a CNN's graph for one size usually holds for any other.
            alike = (g for s, g in self._exported.items() if s.exit == step.exit and not s.taught)
            graph = None if step.taught else next(alike, None)
            with probing(module):
                if graph is None or not reproduces(sized_for(graph, views), module, [views]):
                    graph = export_module(module, [views])
            self._exported[step] = graph
        return sized_for(self._exported[step], views)


def _call(session: Any, batch: Batch) -> tuple[Readings, Batch]:
    given = (each.float() if each.is_floating_point() else each for each in batch.carried)
    logits, gate_logit, *features = session.run(*given)
    kind: Any = ("rows",) * len(features)
    return (logits, gate_logit), batch._replace(carried=tuple(features), kind=kind)


class _NumpyRunner(Runner):
    """Copies rows with NumPy. After a copy, torch's threads would spin on the session's cores."""

    def _run(self, batch: Batch, rows: Tensor | None) -> tuple[Readings, Batch]:
        if rows is not None:
            arrays = ((x.float() if x.is_floating_point() else x).numpy() for x in batch.carried)
            batch = batch.with_tensors([torch.from_numpy(x[rows.numpy()]) for x in arrays])
        return self.work(batch)

    def _join(self, batches: Sequence[Batch]) -> Batch:
        parts = zip(*(batch.carried for batch in batches), strict=True)
        carried = tuple(torch.from_numpy(np.concatenate([x.numpy() for x in p])) for p in parts)
        return batches[0]._replace(carried=carried, rows=sum(batch.rows for batch in batches))


def _whole(step: Step, in_float: bool = False) -> Step:
    """A key that is the same for all the steps that are cut from one graph."""
    whole = replace(step.variant, exit=step.exit and 1)
    return replace(whole, precision="float32", float_layers=0) if in_float else whole


def _file_name(graph: bytes, stem: str) -> str:
    return f"{stem}-{zlib.crc32(graph):08x}.onnx"
