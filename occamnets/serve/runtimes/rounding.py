"""Choose the integers for a layer's weights and inputs. Needs the `onnx` extra."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx
import torch
import torch.nn.functional as F
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from occamnets.serve.runtimes.onnx import Session

# Weights have 7 bits, from -64 to 64. With 8, sums saturate on an x86 CPU that has no VNNI, and a
# saved cascade may be served on one.
_WEIGHT_LEVELS = 64
_BIAS_LEVELS = 2**30
_TINY = 1e-12


class Grid(NamedTuple):
    """256 values. They are unsigned, which is twice as fast on x86."""

    step: float
    zero: int

    @classmethod
    def spanning(cls, values: list[float]) -> Grid:
        low, high = min(0, *values), max(0, *values)
        step = (high - low) / 255 or 1.0
        return cls(step, round(-low / step))


def measure(
    model: onnx.ModelProto, names: Iterable[str], images: Tensor
) -> tuple[dict[str, Grid], dict[str, Tensor]]:
    """For each of these tensors, a grid and its mean over the images."""
    extremes: dict[str, list[float]] = {name: [] for name in names}
    outputs = map(helper.make_empty_tensor_value_info, extremes)
    # Serialised messages merge, so this needs no copy of the model.
    probe = onnx.ModelProto(graph=onnx.GraphProto(output=outputs))
    session = Session(model.SerializeToString() + probe.SerializeToString())
    means: dict[str, Tensor] = {}
    for image in images:
        tensors = session.run(image[None])[len(model.graph.output) :]
        for name, values in zip(extremes, tensors, strict=True):
            extremes[name] += map(float, values.aminmax())
            if name not in means:
                means[name] = torch.zeros_like(values)
            means[name].add_(values, alpha=1 / len(images))
    return {name: Grid.spanning(each) for name, each in extremes.items()}, means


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
