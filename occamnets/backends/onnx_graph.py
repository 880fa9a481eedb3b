"""Export modules to ONNX graphs, join those, and run them. Needs the `onnx` extra."""

from __future__ import annotations

import ctypes
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, compose, helper, numpy_helper
from torch import Tensor, nn

from occamnets._common.answers import class_logits
from occamnets._common.probe import agree, tensors_in
from occamnets.backends.views import Resize

_RESULTS = {
    "logits": TensorProto.FLOAT,
    "exit": TensorProto.INT64,
    "gate_probability": TensorProto.FLOAT,
}
OPSET = 20  # the first with Gelu, which ONNX Runtime then fuses
_BAND = 16  # pixels
_SILENT = 4  # whatever it would log as an error, it also raises


class NotExportableError(ValueError):
    """Its message is the cause, as a sentence."""


class Session:
    """A graph in ONNX Runtime, on as many threads as torch has."""

    def __init__(self, graph: bytes) -> None:
        self._graph, self._threads = graph, torch.get_num_threads()
        self._session = self._start()
        self.input_shapes, self.output_shapes = self._shapes()
        _SESSIONS.add(self)

    def run(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        self._session = self._session or self._start()
        return tuple(map(torch.from_numpy, self._run([each.numpy() for each in tensors])))

    def _start(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = _SILENT
        # Each session has its own threads. Left spinning, they would slow the next step's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(self._graph, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in session.get_inputs()]
        return session

    def _shapes(self) -> list[list[Any]]:
        ends = self._session.get_inputs(), self._session.get_outputs()
        return [[each.shape for each in end] for end in ends]

    def _run(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return self._session.run(None, dict(zip(self._inputs, arrays, strict=True)))


_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


def _abandon_sessions() -> None:
    """Leak the sessions after a fork, since freeing one waits for threads that the child lacks."""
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
            "The exported graph does not reproduce the model's output, as happens when a forward "
            "keeps state or fixes the batch size."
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


def revealing(model: onnx.ModelProto, names: Sequence[str]) -> Callable[[Tensor], list[Tensor]]:
    """A function from images to these tensors of the graph."""
    extra = list(dict.fromkeys(names))
    probe = onnx.GraphProto(output=map(helper.make_empty_tensor_value_info, extra))
    # Serialised messages merge, so this needs no copy of the model.
    session = Session(model.SerializeToString() + onnx.ModelProto(graph=probe).SerializeToString())

    def run(images: Tensor) -> list[Tensor]:
        found = dict(zip(extra, session.run(images)[len(model.graph.output) :], strict=True))
        return [found[name] for name in names]

    return run


def sized_for(graph: onnx.ModelProto, images: Tensor) -> onnx.ModelProto:
    """Set the graph's image size in place, since a copy would hold all the weights again."""
    del graph.graph.value_info[:]
    axes = graph.graph.input[0].type.tensor_type.shape.dim
    axes[2].dim_value, axes[3].dim_value = images.shape[2:]
    return graph


def step_graph(
    span: onnx.ModelProto,
    image_shape: Sequence[int] | None,
    resize: Resize | None,
    num_classes: int,
) -> onnx.ModelProto:
    """Put a span between the resize and a gate that reads the margin, as torch's steps do.

    It gives the logits, the gate's logit, and whatever the next span needs.

    Args:
        image_shape: None if the span takes features.
    """
    scope = Scope("pass")
    if image_shape is None:
        inputs = [*like(span.graph.input, "before"), rows_of("before_spoilt", 1)]
        *given, spoilt = (each.name for each in inputs)
    else:
        inputs, given = [rows_of("images", *image_shape)], [_resized(scope, resize)]
        # Quantising would turn a pixel that is not finite into a number. This is 0, or else NaN.
        total = scope.add("ReduceSum", scope.add("Flatten", *given), scope.constant([1]))
        spoilt = scope.add("Sub", total, total)
    logits, *features = scope.inline(span, given)
    logits = scope.add("Add", logits, spoilt)
    by_class = scope.class_logits(logits, num_classes)
    top_two = scope.add("TopK", by_class, scope.constant([2]), outputs=2)
    first, second = (scope.add("Gather", top_two, scope.constant(i), axis=1) for i in (0, 1))
    results = [logits, scope.add("Log", scope.add("Sub", first, second))]
    outputs = [rows_of("logits", num_classes), rows_of("gate_logit")]
    if features:
        results += [*features, spoilt]
        outputs += [*like(span.graph.output[1:], "after"), rows_of("after_spoilt", 1)]
    return scope.model(inputs, results, outputs, span)


def _resized(scope: Scope, resize: Resize | None) -> str:
    """Add the resize as matrix products, in bands, so that each reads only the pixels it needs."""
    images = "images"
    if resize is None:
        return images
    for axis, offset, weights in ((2, resize.top, resize.rows), (3, resize.left, resize.columns.T)):
        bands = []
        for band in weights.split(_BAND):
            first, last = band.any(dim=0).nonzero()[[0, -1], 0].tolist()
            bounds = [offset + first], [offset + last + 1], [axis]
            read = scope.add("Slice", images, *map(scope.constant, bounds))
            band = band[:, first : last + 1]
            matrix = scope.constant(band if axis == 2 else band.T, np.float32)
            bands.append(scope.add("MatMul", *((matrix, read) if axis == 2 else (read, matrix))))
        images = scope.add("Concat", *bands, axis=axis)
    return images


def like(values: Sequence[onnx.ValueInfoProto], stem: str) -> list[onnx.ValueInfoProto]:
    """Tensors of the same types and shapes, named `stem_0`, `stem_1` and so on."""
    return [
        rows_of(f"{stem}_{i}", *sides_of(each), kind=each.type.tensor_type.elem_type)
        for i, each in enumerate(values)
    ]


def sides_of(value: onnx.ValueInfoProto) -> list[int]:
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim[1:]]


def rows_of(name: str, *sides: int | str, kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, ["batch", *sides])


class Scope:
    """Builds a graph. It prefixes every name, since nested graphs share one namespace."""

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

    def class_logits(self, logits: str, width: int) -> str:
        """As `answers.class_logits`, which is linear."""
        factors = class_logits(torch.ones(1, device="cpu"))
        return logits if width > 1 else self.add("Mul", logits, self.constant(factors, np.float32))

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
        source: onnx.ModelProto,
    ) -> onnx.ModelProto:
        """The `results` become the `outputs`. It has the versions of `source`."""
        return helper.make_model(
            self._graph(inputs, results, outputs),
            ir_version=source.ir_version,
            opset_imports=[opset for opset in source.opset_import if not opset.domain],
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
