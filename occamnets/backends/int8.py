"""Quantise a classifier's graph to int8, from a few images. Needs the `onnx` extra.

A rounded tensor goes through `QuantizeLinear` and `DequantizeLinear`. A runtime computes in
integers whatever reads only such tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from occamnets._common.answers import class_logits
from occamnets.backends.onnx_graph import Session, revealing
from occamnets.backends.onnx_spans import nodes_for

_JOINS = ("Add", "AveragePool", "Concat", "MaxPool")  # stay in int8 between two convolutions
_CLAMPS = ("Relu", "Clip")  # rounding does their work
_RANGE_SHARES = (1, 0.85, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)  # of a tensor's range, to try as its grid's
_BINS = 256
_TRIED_IMAGES = 16
_SENSITIVE = 0.15  # the share of the logits' squared error that goes if such a layer stays in float
_NEGLIGIBLE = 1e-3  # a squared error, as a share of the logits' variance
# With a mean of 0.5, every grey level would lie halfway between two steps of the image's grid, and
# each runtime breaks such ties in its own way.
_OFF_TIES = 1 - 2**-10

# Weights have 7 bits, from -64 to 64. With 8, sums saturate on an x86 CPU that has no VNNI, and a
# saved cascade may be served on one.
_WEIGHT_LEVELS = 64
_BIAS_LEVELS = 2**30
_TINY = 1e-12

_EXPANDED = "expanded_to_own_shape"


class Quantizer:
    """Static quantisation, so that an image's logits do not depend on the rest of its batch.

    Each output's last layer stays in float: rounded logits would leave a gate only a few values.
    """

    def __init__(self, model: onnx.ModelProto, images: Tensor) -> None:
        self._model, self._images = model, images
        graph, self._readers = model.graph, defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        weights = {weight.name: weight for weight in graph.initializer}
        nodes = [node for node in graph.node if Layer.fits(node, weights)]
        for output in graph.output:
            last = [n for n in nodes_for(graph, [output.name]) if Layer.fits(n, weights)][-1:]
            nodes = [node for node in nodes if node not in last]
        ends = (name for node in nodes for name in self._ends(node))
        self._grids, means = measure(model, ends, images)
        if grid := self._grids.get(graph.input[0].name):
            self._grids[graph.input[0].name] = grid._replace(step=grid.step * _OFF_TIES)
        for node in graph.node:
            if node.op_type == "MaxPool" and node.input[0] in self._grids:
                self._grids[node.output[0]] = self._grids[node.input[0]]
        self._layers = [
            Layer(
                node,
                weights,
                self._bias_reader(node, weights),
                self._grids[node.input[0]],
                means[node.input[0]],
            )
            for node in nodes
        ]

    def sensitive_layers(self) -> list[int]:
        """The positions of the few layers, if any, that cause much of the error in the logits.

        It tries a run of layers in float, and only if that helps, each half of the run.
        """

        def logits(model: onnx.ModelProto) -> Tensor:
            session = Session(model.SerializeToString())
            rows = [session.run(x[None])[-1] for x in self._images[-_TRIED_IMAGES:]]
            return class_logits(torch.cat(rows))

        @cache
        def error(in_float: frozenset[int]) -> float:
            errors = logits(self.quantized(in_float)) - exact
            return float(errors.var(dim=1).mean() / exact.var(dim=1).mean())

        def helps(run: range, found: frozenset[int]) -> bool:
            worth_it = error(found) > _NEGLIGIBLE and len(found) < len(self._layers) // 4
            return worth_it and error(found.union(run)) < (1 - _SENSITIVE) * error(found)

        def search(run: range, found: frozenset[int]) -> frozenset[int]:
            if len(run) > 1 and helps(run, found):
                # They overlap, since a tensor between two layers is rounded unless both are float.
                middle = len(run) // 2
                found = search(run[middle:], search(run[: middle + (len(run) > 2)], found))
            return found.union(run) if len(run) <= 2 and helps(run, found) else found

        exact = logits(self._model)
        return sorted(search(range(len(self._layers)), frozenset()))

    def quantized(self, in_float: Collection[int] = ()) -> onnx.ModelProto:
        """The int8 graph, with the layers at the positions `in_float` left as they were."""
        graph = self._model.graph
        layers = [layer for i, layer in enumerate(self._layers) if i not in in_float]
        rounded = {name for layer in layers for name in self._ends(layer.node)}
        from_integers = {name for layer in layers for name in self._ends(layer.node)[1:]}
        added, changed = _Additions(), dict[str, list[str]]()
        for layer in layers:
            changed |= added.layer(layer)

        def round_any(names: Iterable[str]) -> None:
            for name in filter(rounded.__contains__, names):
                added.rounding(name, self._grids[name])

        round_any(each.name for each in graph.input)
        for node in graph.node:
            joins = node.op_type in _JOINS and rounded >= {*node.input, self._result(node)}
            from_integers.update([self._result(node)] * joins)
            added.nodes.append(twin := NodeProto())
            twin.CopyFrom(node)
            twin.input[:] = changed.get(node.output[0]) or [
                _rounded(name) if joins or name in from_integers else name for name in node.input
            ]
            round_any(node.output)

        unread = self._readers.keys() - {name for node in added.nodes for name in node.input}
        weights = [each for each in graph.initializer if each.name not in unread] + added.weights
        return helper.make_model(
            helper.make_graph(added.nodes, graph.name, graph.input, graph.output, weights),
            ir_version=self._model.ir_version,
            opset_imports=self._model.opset_import,
        )

    def _ends(self, node: NodeProto) -> list[str]:
        """The tensors to round for it. Only a convolution must also write integers."""
        return [node.input[0], *[self._result(node)] * (node.op_type == "Conv")]

    def _result(self, node: NodeProto) -> str:
        return (self._only_reader(node, _CLAMPS) or node).output[0]

    def _bias_reader(self, node: NodeProto, weights: dict[str, Any]) -> NodeProto:
        """A `MatMul` has its bias in the `Add` after it."""
        add = self._only_reader(node, ("Add",)) if node.op_type == "MatMul" else None
        return add if add and add.input[1] in weights else node

    def _only_reader(self, node: NodeProto, operators: Sequence[str]) -> NodeProto | None:
        readers = self._readers[node.output[0]]
        return readers[0] if len(readers) == 1 and readers[0].op_type in operators else None


def _rounded(name: str) -> str:
    return f"{name}/rounded"


class _Additions:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def rounding(self, name: str, grid: Grid) -> None:
        scale = self._store(f"{name}/grid", np.float32(grid.step), np.uint8(grid.zero))
        self._add("QuantizeLinear", [name, *scale], integers := f"{name}/integers")
        self._add("DequantizeLinear", [integers, *scale], _rounded(name))

    def layer(self, layer: Layer) -> dict[str, list[str]]:
        """Returns the new inputs of the nodes that it changes, by each one's first output."""
        name, summed = layer.node.output[0], layer.bias_reader.output[0]
        inputs = [
            _rounded(layer.node.input[0]),
            self._integers(f"{name}/weight", layer.weight, layer.steps, layer.axis),
        ]
        if layer.node.op_type != "MatMul":
            steps = layer.steps * np.float32(layer.input_step)
            bias = (layer.bias / steps).round().astype(np.int32)
            return {name: [*inputs, self._integers(f"{name}/bias", bias, steps, 0)]}
        if summed == name:
            return {name: inputs}
        return {name: inputs, summed: [name, *self._store(f"{name}/bias", layer.bias)]}

    def _integers(self, name: str, values: np.ndarray, steps: np.ndarray, axis: int) -> str:
        stored = self._store(name, values, steps, np.zeros_like(steps, values.dtype))
        self._add("DequantizeLinear", stored, name, axis=axis)
        return name

    def _add(self, operator: str, inputs: list[str], output: str, **attributes: Any) -> None:
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))

    def _store(self, stem: str, *arrays: Any) -> list[str]:
        names = [f"{stem}/{i}" for i in range(len(arrays))]
        self.weights += map(numpy_helper.from_array, map(np.asarray, arrays), names)
        return names


class Grid(NamedTuple):
    """A scale and a zero point for uint8, which is twice as fast as int8 on x86."""

    step: float
    zero: int

    @classmethod
    def fitting(cls, values: Tensor, counts: Tensor) -> Grid:
        """With the least squared error on a histogram, for which it may clip rare large values."""
        low, high = min(float(values.min()), 0), max(float(values.max()), 0)
        widest = (high - low) / 255 or 1.0
        zero, steps = round(-low / widest), widest * values.new_tensor(_RANGE_SHARES)[:, None]
        clipped = (values - values.clamp(-zero * steps, (255 - zero) * steps)).abs()
        errors = (clipped**2 + steps**2 / 12) @ counts  # the second is the mean from rounding
        return cls(float(steps[errors.argmin()]), zero)


def measure(
    model: onnx.ModelProto, names: Iterable[str], images: Tensor
) -> tuple[dict[str, Grid], dict[str, Tensor]]:
    """For each of these tensors, a grid and its mean over the images."""
    histograms: dict[str, list[Tensor]] = {name: [] for name in names}
    run, means = revealing(model, list(histograms)), dict[str, Tensor]()
    for image in images:
        for name, values in zip(histograms, run(image[None]), strict=True):
            histograms[name].append(_histogram(values))
            if name not in means:
                means[name] = torch.zeros_like(values)
            means[name].add_(values, alpha=1 / len(images))
    return {name: Grid.fitting(*torch.cat(h, dim=1)) for name, h in histograms.items()}, means


def _histogram(values: Tensor) -> Tensor:
    """`(2, bins)`: values from the least to the greatest, and their counts, less the zeros."""
    low, high = map(float, values.aminmax())
    centres = torch.linspace(low, high, _BINS, dtype=torch.float64, device="cpu")
    counts = values.histc(_BINS, low, high).double()
    nearest = centres.abs().argmin()
    counts[nearest] = (counts[nearest] - (values.numel() - values.count_nonzero())).clamp(min=0)
    return torch.stack([centres, counts])


class Layer:
    """A convolution or a linear layer, with its weights rounded.

    Attributes:
        weight: integers, with one of `steps` for each output channel, along `axis`.
        bias: with what rounding takes away on average. After a ReLU no input is negative, so the
            errors shift a channel and do not cancel.
    """

    def __init__(
        self,
        node: NodeProto,
        weights: Mapping[str, TensorProto],
        bias_reader: NodeProto,
        grid: Grid,
        mean_input: Tensor,
    ) -> None:
        self.node, self.bias_reader, self.input_step = node, bias_reader, grid.step
        self._options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self.axis = int(node.op_type != "Conv" and not self._options.get("transB"))
        weight = _tensor(weights[node.input[1]]).transpose(0, self.axis)
        stored = node.input[2:] if bias_reader is node else bias_reader.input[1:]
        bias = _tensor(weights[stored[0]]) if stored else weight.new_zeros(len(weight))

        steps = weight.flatten(1).abs().amax(dim=1) / _WEIGHT_LEVELS
        if node.op_type != "MatMul":  # whose bias is not an integer
            steps = steps.maximum(bias.abs() / (grid.step * _BIAS_LEVELS))
        steps = steps.clamp(min=_TINY).view(-1, *[1] * (weight.ndim - 1))
        integers = (weight / steps).round()
        self.weight = integers.to(torch.int8).transpose(0, self.axis).numpy()
        self.steps = steps.flatten().numpy()
        self.bias = (bias + self._mean_output(weight - integers * steps, mean_input)).numpy()

    @staticmethod
    def fits(node: NodeProto, weights: Mapping[str, TensorProto]) -> bool:
        return (
            node.op_type in ("Conv", "Gemm", "MatMul")
            and all(name in weights for name in node.input[1:])
            and (node.op_type == "Conv" or len(weights[node.input[1]].dims) == 2)
        )

    def _mean_output(self, weight: Tensor, inputs: Tensor) -> Tensor:
        """Of each channel, if the layer had this weight and no bias."""
        if self.node.op_type != "Conv":
            return weight @ inputs.reshape(-1, weight.shape[1]).mean(dim=0)
        axes, option = weight.ndim - 2, self._options.get
        pads = option("pads", [0] * 2 * axes)
        padded = F.pad(inputs, [pads[i + end] for i in reversed(range(axes)) for end in (0, axes)])
        strides, dilations = option("strides", 1), option("dilations", 1)
        convolve = (F.conv1d, F.conv2d, F.conv3d)[axes - 1]
        outputs = convolve(padded, weight, None, strides, 0, dilations, option("group", 1))
        return outputs.transpose(0, 1).flatten(1).mean(dim=1)


def _tensor(weight: TensorProto) -> Tensor:
    return torch.from_numpy(numpy_helper.to_array(weight).copy())


def portable(model: onnx.ModelProto) -> onnx.ModelProto:
    """Rewrite an int8 graph in place so that OpenVINO runs it as ONNX Runtime does.

    Neither rewrite changes what the graph means, or which of ONNX Runtime's kernels run it. A float
    graph, or one that was rewritten before, stays as it is.
    """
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
