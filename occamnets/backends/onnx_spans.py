"""Cut the graph of a model with several exits into spans. Needs the `onnx` extra.

The spans of an int8 graph hand on its integers, so a chain of them gives the whole graph's logits.
"""

from collections.abc import Collection, Iterable

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper
from torch import Tensor

from occamnets.backends.onnx_graph import NotExportableError, revealing, rows_of


def span(model: ModelProto, start: int, stop: int, images: Tensor) -> ModelProto:
    """The part of the graph that follows its first `start` outputs, and gives output `stop - 1`.

    It takes what the span before hands on, or the images. After the logits, it gives the features
    that the later outputs need. `images` are three or more that the graph takes.
    """
    graph = model.graph
    takes, gives = _handed_on(graph, start), _handed_on(graph, stop)
    features = _described(model, [*takes, *gives], images)
    inputs = features[: len(takes)] or graph.input
    outputs = [graph.output[stop - 1], *features[len(takes) :]]
    nodes = nodes_for(graph, (each.name for each in outputs), known=takes)
    read = {name for node in nodes for name in node.input}
    weights = [each for each in graph.initializer if each.name in read]
    part = helper.make_model(
        helper.make_graph(nodes, graph.name, inputs, outputs, weights),
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
    )
    for node in part.graph.node:
        if _reads_batch_size(node, graph):
            node.input[0] = inputs[0].name
    return part


def nodes_for(
    graph: GraphProto, names: Iterable[str], known: Collection[str] = ()
) -> list[NodeProto]:
    """The nodes that compute these tensors from the `known` ones, in the order of the graph."""
    needed, nodes = set(names).difference(known), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed.update(name for name in _inputs(node) if name not in known)
    return nodes[::-1]


def _handed_on(graph: GraphProto, count: int) -> list[str]:
    """The tensors that are made on the way to the first `count` outputs, and that the rest read."""
    outputs = [each.name for each in graph.output]
    if count == 0:
        return []
    # Not weights or sizes, which any span can make, nor floats that stand for integers.
    from_images = {graph.input[0].name}
    made = set(from_images)
    for node in nodes_for(graph, outputs[:count]):
        if node.op_type != "Shape" and from_images.intersection(node.input):
            from_images.update(node.output)
            made.update(node.output if node.op_type != "DequantizeLinear" else ())
    later = (n for n in nodes_for(graph, outputs[count:], made) if not _reads_batch_size(n, graph))
    return sorted(made.intersection(name for node in later for name in _inputs(node)))


def _described(model: ModelProto, names: list[str], images: Tensor) -> list[onnx.ValueInfoProto]:
    if not names:
        return []
    tensors = revealing(model, names)(images[:3])
    if any(tensor.shape[:1] != (3,) for tensor in tensors):
        raise NotExportableError("Its features at an exit do not have a row for each image.")
    return [
        rows_of(name, *each.shape[1:], kind=helper.np_dtype_to_tensor_dtype(each.numpy().dtype))
        for name, each in zip(names, tensors, strict=True)
    ]


def _reads_batch_size(node: NodeProto, graph: GraphProto) -> bool:
    is_shape = node.op_type == "Shape" and node.input[0] == graph.input[0].name
    return is_shape and any(each.name == "end" and each.i == 1 for each in node.attribute)


def _inputs(node: NodeProto) -> list[str]:
    """With those that its branches read, if it has any."""
    branches = (inner for each in node.attribute for inner in each.g.node)
    return [*node.input, *(name for inner in branches for name in _inputs(inner))]
