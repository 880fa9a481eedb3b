"""Export a module to ONNX, check the result, and run it as a step. Needs the `onnx` extra."""

from __future__ import annotations

import ctypes
import os
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from occamnets._common.probe import agree, tensors_in
from occamnets.backends.batch import Batch, Readings
from occamnets.backends.runner import Runner

OPSET = 20  # the first with Gelu, which ONNX Runtime then fuses
_SILENT = 4  # whatever it would log as an error, it also raises


class NotExportableError(ValueError):
    """Its message is the cause, as a sentence."""


class Session:
    """A graph in ONNX Runtime, on as many threads as torch has."""

    def __init__(self, graph: bytes) -> None:
        self._graph, self._threads = graph, torch.get_num_threads()
        self._session: onnxruntime.InferenceSession | None = _start(graph, self._threads)
        self._inputs = [each.name for each in self._session.get_inputs()]
        self.input_shapes = [each.shape for each in self._session.get_inputs()]
        self.output_shapes = [each.shape for each in self._session.get_outputs()]
        _SESSIONS.add(self)

    def run(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        self._session = self._session or _start(self._graph, self._threads)
        feed = {name: each.numpy() for name, each in zip(self._inputs, tensors, strict=True)}
        return tuple(map(torch.from_numpy, self._session.run(None, feed)))

    def __call__(self, batch: Batch) -> tuple[Readings, Batch]:
        """For the graph of a pass."""
        return self.run(batch.carried[0].float()), batch.emptied()


class SessionRunner(Runner):
    """Picks rows with NumPy. After a copy, torch's threads would spin on the session's cores."""

    def _run(self, batch: Batch, rows: Tensor | None) -> tuple[Readings, Batch]:
        if rows is not None:
            batch = Batch.of(torch.from_numpy(batch.carried[0].float().numpy()[rows.numpy()]))
        return self.work(batch)


_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


def _start(graph: bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _SILENT
    # Each session has its own threads. Left spinning, they would slow the next step's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def _abandon_sessions() -> None:
    """A forked child has none of their threads, and freeing a session waits for those for ever."""
    for each in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each._session))
        each._session = None
    if _SESSIONS:
        torch.set_num_threads(1)  # torch would wait for its own lost threads too


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_abandon_sessions)


def export_module(module: nn.Module, tensors: Sequence[Tensor]) -> onnx.ModelProto:
    """For any batch size. `tensors` need three rows: it is traced on two, and checked on others."""
    traced_on = tuple(tensor[:2].clone(memory_format=torch.contiguous_format) for tensor in tensors)
    dynamic = torch.export.ShapesCollection()
    for tensor in traced_on:
        dynamic[tensor] = {0: torch.export.Dim.DYNAMIC}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they concern the exporter's own code
            program: Any = torch.onnx.export(
                module,
                traced_on,
                dynamic_shapes=dynamic.dynamic_shapes(module, traced_on),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise NotExportableError(f"{cause.rstrip('.')}.") from error
    graph = program.model_proto
    if not reproduces(graph, module, tensors):
        raise NotExportableError(
            "The graph does not give the model's result, as happens when a forward keeps state or "
            "fixes the batch size."
        )
    return graph


def reproduces(graph: onnx.ModelProto, module: nn.Module, tensors: Sequence[Tensor]) -> bool:
    """On one row and on three."""
    try:
        session = Session(graph.SerializeToString())
        found = {rows: session.run(*(tensor[:rows] for tensor in tensors)) for rows in (1, 3)}
    except Exception:  # each of its errors is a class of its own
        return False
    return all(
        all(map(agree, outputs, tensors_in(module(*(each[:rows].clone() for each in tensors)))))
        for rows, outputs in found.items()
    )
