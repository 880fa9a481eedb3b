"""Export a module to ONNX, check the result, and run it as a step. Needs the `onnx` extra."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from occamnets.backbone.dataflow import tensors_in
from occamnets.backbone.probe import agree
from occamnets.serve.batch import Batch, Readings

OPSET = 18
_SILENT = 4  # whatever it would log as an error, it also raises


class NotExportableError(ValueError):
    """Its message is the cause, as a sentence."""


class Session:
    """A graph in ONNX Runtime, on as many threads as torch has."""

    def __init__(self, graph: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = _SILENT
        # Each session has its own threads. Left spinning, they would slow the next step's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]

    def run(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        feed = {name: each.numpy() for name, each in zip(self._inputs, tensors, strict=True)}
        return tuple(map(torch.from_numpy, self._session.run(None, feed)))

    def __call__(self, batch: Batch) -> tuple[Readings, Batch]:
        """For the graph of a pass."""
        return self.run(batch.carried[0].float()), batch.emptied()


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
