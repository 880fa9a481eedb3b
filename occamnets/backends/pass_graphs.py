"""Make a model's passes as ONNX graphs."""

from __future__ import annotations

from dataclasses import replace

import onnx
from torch import Tensor

from occamnets._common.probe import probing
from occamnets.backends.int8 import Quantizer
from occamnets.backends.onnx_graph import pass_graph
from occamnets.backends.onnx_runtime import (
    export_module,
    reproduces,
)
from occamnets.serve.passes import Pass, PassModules, Resize


class PassGraphs:
    """`modules` is of a model on the CPU. `images`, three or more, set the ranges of int8."""

    def __init__(self, modules: PassModules, images: Tensor, num_classes: int) -> None:
        self._modules = modules
        self._images = images.float()
        self._num_classes = num_classes
        self._exported: dict[Pass, onnx.ModelProto] = {}
        self._quantized: dict[Pass, bytes] = {}
        self._latest: dict[Pass, Quantizer] = {}  # only one, since it holds the weights again
        self._sensitive: list[int] = []

    def graph(self, step: Pass) -> bytes:
        """Any precision but int8 gives float32."""
        if step.precision != "int8":
            return self._whole(step, self._classifier(step))
        if step not in self._quantized:
            in_float = self._sensitive[: step.float_layers]
            self._quantized[step] = self._whole(step, self._quantizer(step).quantized(in_float))
        return self._quantized[step]

    def count_sensitive_layers(self, step: Pass) -> int:
        """Finds them in this pass. They are then the `float_layers` of any pass."""
        self._sensitive = self._quantizer(step).sensitive_layers()
        return len(self._sensitive)

    def _whole(self, step: Pass, classifier: onnx.ModelProto) -> bytes:
        shape = self._modules.image_shape
        graph = pass_graph(classifier, Resize.of(shape, step), shape, self._num_classes)
        return graph.SerializeToString()

    def _quantizer(self, step: Pass) -> Quantizer:
        if (step := _in_float(step)) not in self._latest:
            self._latest = {step: Quantizer(self._classifier(step), self._images_for(step))}
        return self._latest[step]

    def _images_for(self, step: Pass) -> Tensor:
        resize = Resize.of(self._modules.image_shape, step)
        return self._images if resize is None else resize(self._images)

    def _classifier(self, step: Pass) -> onnx.ModelProto:
        """Exporting is slow, and a CNN's graph for one size usually holds for any other."""
        step, images = _in_float(step), self._images_for(step)
        if step not in self._exported:
            module = self._modules.classifier(step)
            alike = (g for other, g in self._exported.items() if other.exit == step.exit)
            graph = None if step.taught else next(alike, None)
            with probing(module):
                if graph is None or not reproduces(_sized_for(graph, images), module, [images]):
                    graph = export_module(module, [images])
            self._exported[step] = graph
        return _sized_for(self._exported[step], images)


def _in_float(step: Pass) -> Pass:
    return replace(step, precision="float32", float_layers=0)


def _sized_for(graph: onnx.ModelProto, images: Tensor) -> onnx.ModelProto:
    """Changes it in place: a copy for each size would hold all the weights again."""
    del graph.graph.value_info[:]
    axes = graph.graph.input[0].type.tensor_type.shape.dim
    axes[2].dim_value, axes[3].dim_value = images.shape[2:]
    return graph
