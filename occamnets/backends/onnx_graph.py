"""Export modules to ONNX graphs, join those, and run them. Needs the `onnx` extra."""

import ctypes
import os
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, compose, helper, numpy_helper
from torch import Tensor, nn

from occamnets._common.probe import agree, tensors_in
from occamnets.backends.pytorch import Resize
from occamnets.backends.step import Batch, Readings

_RESULTS = {
    "logits": TensorProto.FLOAT,
    "exit": TensorProto.INT64,
    "gate_probability": TensorProto.FLOAT,
}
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
        """Run a graph that `step_graph` made."""
        return self.run(batch.carried[0].float()), batch.emptied()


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
    """Export for any batch size. `tensors` need three rows: two to trace, and more to check."""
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
    """Whether the graph gives the module's outputs, on one row and on three."""
    try:
        session = Session(graph.SerializeToString())
        found = {rows: session.run(*(tensor[:rows] for tensor in tensors)) for rows in (1, 3)}
    except Exception:  # each of its errors is a class of its own
        return False
    return all(
        all(map(agree, outputs, tensors_in(module(*(each[:rows].clone() for each in tensors)))))
        for rows, outputs in found.items()
    )


def sized_for(graph: onnx.ModelProto, images: Tensor) -> onnx.ModelProto:
    """Set the graph's image size in place, since a copy would hold all the weights again."""
    del graph.graph.value_info[:]
    axes = graph.graph.input[0].type.tensor_type.shape.dim
    axes[2].dim_value, axes[3].dim_value = images.shape[2:]
    return graph


def step_graph(
    classifier: onnx.ModelProto, resize: Resize | None, image_shape: Sequence[int], num_classes: int
) -> onnx.ModelProto:
    """Put a classifier between the resize and a gate that reads the margin, as torch's steps do."""
    scope, images = Scope("pass"), "images"
    if resize is not None:
        bounds = [each.start for each in resize.window], [each.stop for each in resize.window]
        images = scope.add("Slice", images, *(scope.constant(x) for x in (*bounds, [2, 3])))
        images = scope.add("MatMul", images, scope.constant(resize.columns.numpy(), np.float32))
        images = scope.add("MatMul", scope.constant(resize.rows.numpy(), np.float32), images)
    (logits,) = scope.inline(classifier, [images])
    # Quantising would turn a pixel that is not finite into a number. This sum is 0, or else NaN.
    total = scope.add("ReduceSum", scope.add("Flatten", images), scope.constant([1]))
    logits = scope.add("Add", logits, scope.add("Sub", total, total))
    top_two = scope.add("TopK", logits, scope.constant([2]), outputs=2)
    first, second = (scope.add("Gather", top_two, scope.constant(i), axis=1) for i in (0, 1))
    gate_logit = scope.add("Log", scope.add("Sub", first, second))
    outputs = [rows_of("logits", num_classes), rows_of("gate_logit")]
    return scope.model([rows_of("images", *image_shape)], [logits, gate_logit], outputs, classifier)


def rows_of(name: str, *sides: int | str, kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, ["batch", *sides])


class Scope:
    """A graph in the making. All its names start with its own, as nested graphs share theirs."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
        """Returns the name of the node's first output."""
        output = f"{self._name}/{operator}_{len(self._nodes)}"
        names = [output, *(f"{output}/{i}" for i in range(1, outputs))]
        self._nodes.append(helper.make_node(operator, inputs, names, output, **attributes))
        return output

    def constant(self, value: Any, dtype: type = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def inline(self, module: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        graph = compose.add_prefix_graph(module.graph, f"{self._name}/model/")
        for source, target in zip(inputs, graph.input, strict=True):
            self._nodes.append(helper.make_node("Identity", [source], [target.name]))
        for node in graph.node:
            del node.metadata_props[:]  # stack traces, with paths of the exporting machine
        self._nodes += graph.node
        self._weights += graph.initializer
        return [output.name for output in graph.output]

    def branch(
        self, condition: str, then: onnx.GraphProto, otherwise: onnx.GraphProto
    ) -> list[str]:
        outputs = [f"{self._name}/routed_{name}" for name in _RESULTS]
        self._nodes.append(
            helper.make_node("If", [condition], outputs, then_branch=then, else_branch=otherwise)
        )
        return outputs

    def subgraph(self, results: Sequence[str]) -> onnx.GraphProto:
        outputs = [
            helper.make_tensor_value_info(f"{self._name}/{name}", kind, None)
            for name, kind in _RESULTS.items()
        ]
        return self._graph([], results, outputs)

    def model(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        results: Sequence[str],
        outputs: Sequence[onnx.ValueInfoProto],
        like: onnx.ModelProto,
    ) -> onnx.ModelProto:
        """The `results` become the `outputs`. It has the versions of `like`."""
        return helper.make_model(
            self._graph(inputs, results, outputs),
            ir_version=like.ir_version,
            opset_imports=[opset for opset in like.opset_import if not opset.domain],
            producer_name="occamnets",
        )

    def _graph(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        results: Sequence[str],
        outputs: Sequence[onnx.ValueInfoProto],
    ) -> onnx.GraphProto:
        renamed = [
            helper.make_node("Identity", [result], [output.name])
            for result, output in zip(results, outputs, strict=True)
        ]
        return helper.make_graph(self._nodes + renamed, self._name, inputs, outputs, self._weights)
