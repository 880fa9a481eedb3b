"""Make a model's passes as ONNX graphs. Needs the `onnx` extra."""

from __future__ import annotations

from dataclasses import replace

import onnx
from torch import Tensor

from occamnets.backbone.probe import probing
from occamnets.serve.export.graph import pass_graph
from occamnets.serve.passes import Pass, PassModules, Resize
from occamnets.serve.runtimes.int8 import quantize
from occamnets.serve.runtimes.onnx import export_module, reproduces


class PassGraphs:
    """`modules` is of a model on the CPU. `images`, three or more, set the ranges of int8."""

    def __init__(self, modules: PassModules, images: Tensor, num_classes: int) -> None:
        self._modules = modules
        self._images = images.float()
        self._num_classes = num_classes
        self._exported: dict[tuple[int | None, int], onnx.ModelProto] = {}  # by exit and size
        self._quantized: dict[Pass, onnx.ModelProto] = {}

    def graph(self, step: Pass) -> bytes:
        """Any precision but int8 gives float32."""
        shape = self._modules.image_shape
        resize = Resize.of(shape, step)
        images = self._images if resize is None else resize(self._images)
        if step.precision == "int8" and step not in self._quantized:
            self._quantized[step] = quantize(self._classifier(step, images), images)
        classifier = self._quantized.get(step) or self._classifier(step, images)
        return pass_graph(classifier, resize, shape, self._num_classes).SerializeToString()

    def _classifier(self, step: Pass, images: Tensor) -> onnx.ModelProto:
        """Exporting is slow, and a CNN's graph for one size usually holds for any other."""
        key = (step.exit, step.size)
        if key not in self._exported:
            module = self._modules.classifier(replace(step, precision="float32"))
            graph = next((g for (exit, _), g in self._exported.items() if exit == step.exit), None)
            with probing(module):
                if graph is None or not reproduces(_sized_for(graph, images), module, [images]):
                    graph = export_module(module, [images])
            self._exported[key] = graph
        return _sized_for(self._exported[key], images)


def _sized_for(graph: onnx.ModelProto, images: Tensor) -> onnx.ModelProto:
    """Changes it in place: a copy for each size would hold all the weights again."""
    del graph.graph.value_info[:]
    axes = graph.graph.input[0].type.tensor_type.shape.dim
    axes[2].dim_value, axes[3].dim_value = images.shape[2:]
    return graph
