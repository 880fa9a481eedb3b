"""Quantise a classifier's graph to int8, from a few images. Needs the `onnx` extra."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import add_pre_process_metadata
from torch import Tensor

from occamnets.serve.runtimes.onnx import Session

# Weights have 7 bits, from -64 to 64. With 8, sums saturate on an x86 CPU that has no VNNI, and a
# saved cascade may be served on one.
_WEIGHT_LEVELS = 64
_CORRECTION_IMAGES = 32
_ROWS_AT_ONCE = 4


def quantize(graph: onnx.ModelProto, images: Tensor) -> onnx.ModelProto:
    """Ranges are fixed, so that an image's logits do not depend on the rest of its batch."""
    graph = _with_corrected_biases(graph, images[:_CORRECTION_IMAGES])
    add_pre_process_metadata(graph)  # the exporter has already optimised it
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(graph, source := Path(folder, "float.onnx"))
        quantization.quantize_static(
            source,
            target := Path(folder, "int8.onnx"),
            _Images(graph.graph.input[0].name, images),
            nodes_to_quantize=_nodes_to_quantize(graph.graph),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,  # twice as fast as signed, on x86
            # Rounded logits would leave the gate only a few values.
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
        )
        return onnx.load(target)


def _nodes_to_quantize(graph: onnx.GraphProto) -> list[str]:
    """All of a CNN. Where tokens pass through linear layers, only the layers with weights.

    The sums that join a transformer's blocks have outliers that 8 bits cannot hold.
    """
    weights = {weight.name for weight in graph.initializer}
    layers = [
        node
        for node in graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in weights
    ]
    has_tokens = any(layer.op_type == "MatMul" for layer in layers)
    nodes = layers if has_tokens else graph.node
    return [node.name for node in nodes if node.op_type != "Softmax"]


def _with_corrected_biases(graph: onnx.ModelProto, images: Tensor) -> onnx.ModelProto:
    """Add to each convolution's bias what the rounding of its weights takes away on average.

    After a ReLU no input is negative, so rounding errors shift a channel and do not cancel.
    """
    graph = copy.deepcopy(graph)
    weights = {weight.name: weight for weight in graph.graph.initializer}
    convolutions = [
        node
        for node in graph.graph.node
        if node.op_type == "Conv" and weights.keys() >= set(node.input[1:])
    ]
    if not convolutions:
        return graph
    shifts = _mean_shifts(graph, convolutions, images)
    for node, shift in zip(convolutions, shifts, strict=True):
        bias = numpy_helper.to_array(weights[node.input[2]]) if len(node.input) > 2 else 0
        node.input[2:] = [name := f"{node.output[0]}/corrected_bias"]  # layers may share a bias
        graph.graph.initializer.append(numpy_helper.from_array(bias + shift, name))
    for unused in weights.keys() - {name for node in graph.graph.node for name in node.input}:
        graph.graph.initializer.remove(weights[unused])
    return graph


def _mean_shifts(
    graph: onnx.ModelProto, convolutions: list[onnx.NodeProto], images: Tensor
) -> list[np.ndarray]:
    """Convolves each layer's input with its weights' rounding errors, and averages each channel."""
    probe = copy.deepcopy(graph)
    weights = {weight.name: weight for weight in graph.graph.initializer}
    del probe.graph.output[:]
    for node in convolutions:
        weight = numpy_helper.to_array(weights[node.input[1]])
        largest = np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True)
        step = np.maximum(largest / _WEIGHT_LEVELS, np.finfo(np.float32).tiny)
        error, shift, mean = (f"{node.output[0]}/{name}" for name in ("error", "shift", "mean"))
        rounding = weight - (weight / step).round() * step
        probe.graph.initializer.append(numpy_helper.from_array(rounding, error))
        twin = helper.make_node("Conv", [node.input[0], error], [shift])
        twin.attribute.extend(node.attribute)
        probe.graph.node.extend([twin, helper.make_node("GlobalAveragePool", [shift], [mean])])
        probe.graph.output.append(helper.make_empty_tensor_value_info(mean))
    session = Session(probe.SerializeToString())
    by_layer = zip(*map(session.run, images.split(_ROWS_AT_ONCE)), strict=True)
    return [np.concatenate([m.numpy() for m in means]).mean(axis=0).ravel() for means in by_layer]


class _Images(quantization.CalibrationDataReader):
    def __init__(self, name: str, images: Tensor) -> None:
        self._feeds = ({name: rows.numpy()} for rows in images.split(_ROWS_AT_ONCE))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)
