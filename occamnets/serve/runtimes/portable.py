"""Rewrite an int8 graph so that OpenVINO computes it as ONNX Runtime does. Needs the `onnx` extra.

Neither rewrite changes what the graph means, or which of ONNX Runtime's int8 kernels run it.
"""

from __future__ import annotations

import onnx
from onnx import GraphProto, NodeProto, helper

_EXPANDED = "expanded_to_own_shape"


def portable(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes it in place. A float graph, or one that was rewritten before, stays as it is."""
    graph = model.graph
    is_int8 = any(node.op_type == "QuantizeLinear" for node in graph.node)
    if is_int8 and not any(node.output[0].endswith(_EXPANDED) for node in graph.node):
        _round_summands_twice(graph)
        _read_batch_size_first(graph)
    return model


def _read_batch_size_first(graph: GraphProto) -> None:
    """Expand the input to its own shape, so that the shape is read before any layer runs.

    Otherwise OpenVINO 2026.5 takes the batch size, wherever a graph uses it, from the first
    convolution's output. It then fails to fuse that layer's bias, treats every channel as if it
    were the first, and changes up to half of the answers. A `Reshape` would be optimised away.
    """
    images, shape = graph.input[0].name, f"{_EXPANDED}/shape"
    for node in graph.node:
        node.input[:] = [_EXPANDED if name == images else name for name in node.input]
    graph.node.insert(0, helper.make_node("Shape", [images], [shape]))
    graph.node.insert(1, helper.make_node("Expand", [images, shape], [_EXPANDED]))


def _round_summands_twice(graph: GraphProto) -> None:
    """OpenVINO skips the first rounding between a convolution and a residual `Add`.

    ONNX Runtime merges the two roundings into one.
    """
    summands = {name for node in graph.node if node.op_type == "Add" for name in node.input}
    outputs = {node.output[0] for node in graph.node if node.op_type == "Conv"}
    rounded = {node.output[0] for node in graph.node if _reads(node, "QuantizeLinear", outputs)}
    for i, node in reversed(list(enumerate(graph.node))):
        if _reads(node, "DequantizeLinear", rounded) and node.output[0] in summands:
            integers, *grid = node.input
            once, again = f"{integers}/once", f"{integers}/again"
            node.input[0] = again
            graph.node.insert(i, helper.make_node("QuantizeLinear", [once, *grid], [again]))
            graph.node.insert(i, helper.make_node("DequantizeLinear", [integers, *grid], [once]))


def _reads(node: NodeProto, operator: str, names: set[str]) -> bool:
    return node.op_type == operator and node.input[0] in names
