"""Join the exported segments: each later one sits in an `If`, and gets only the rows left."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper

_RESULTS = {
    "logits": TensorProto.FLOAT,
    "exit": TensorProto.INT64,
    "gate_probability": TensorProto.FLOAT,
}


def routed_graph(
    parts: Mapping[int, onnx.ModelProto],
    thresholds: Sequence[float],
    image_shape: Sequence[int],
    num_classes: int,
    metadata: dict[str, str],
) -> onnx.ModelProto:
    scope = _Scope("occamnet")
    results = _route(scope, list(parts.items()), thresholds, ["images"])
    graph = scope.graph(results, output_prefix="")
    graph.input.append(
        helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", *image_shape])
    )
    for output in graph.output:
        shape: list[str | int] = ["batch", num_classes] if output.name == "logits" else ["batch"]
        output.CopyFrom(helper.make_tensor_value_info(output.name, _RESULTS[output.name], shape))
    first = next(iter(parts.values()))
    model = helper.make_model(
        graph,
        ir_version=first.ir_version,
        opset_imports=first.opset_import,
        producer_name="occamnets",
    )
    helper.set_model_props(model, metadata)
    onnx.checker.check_model(model)
    return model


def _route(
    scope: _Scope,
    parts: Sequence[tuple[int, onnx.ModelProto]],
    thresholds: Sequence[float],
    inputs: list[str],
) -> list[str]:
    """Every row gets the first part's answer, and those that go on overwrite it."""
    (exit, part), *later = parts
    logits, gate_logit, *carried = scope.inline(part, inputs)
    probability = scope.add("Sigmoid", gate_logit)
    exits = scope.add("Expand", scope.constant(exit, np.int64), scope.add("Shape", gate_logit))
    answers = [logits, exits, probability]
    if not later:
        return answers

    leaves = scope.add("GreaterOrEqual", probability, scope.constant(thresholds[exit], np.float32))
    survivors = scope.add("NonZero", scope.add("Not", leaves))  # (1, count)
    going_on, all_left = _Scope(f"past_exit_{exit}"), _Scope(f"done_at_exit_{exit}")
    rows = going_on.add("Squeeze", survivors, going_on.constant([0], np.int64))
    taken = [going_on.add("Gather", tensor, rows, axis=0) for tensor in carried]
    places = going_on.add("Transpose", survivors)
    merged = [
        going_on.add("ScatterND", here, places, deeper)
        for here, deeper in zip(answers, _route(going_on, later, thresholds, taken), strict=True)
    ]
    anyone = scope.add("Greater", scope.add("Size", survivors), scope.constant(0, np.int64))
    return scope.branch(anyone, going_on.graph(merged), all_left.graph(answers))


class _Scope:
    """A graph in the making. All its names start with its own, as nested graphs share theirs."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{self._name}/{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def constant(self, value: Any, dtype: type) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def inline(self, part: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        graph = compose.add_prefix_graph(part.graph, f"{self._name}/stages/")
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

    def graph(self, results: Sequence[str], output_prefix: str | None = None) -> onnx.GraphProto:
        prefix = f"{self._name}/" if output_prefix is None else output_prefix
        nodes, outputs = list(self._nodes), []
        for result, (name, kind) in zip(results, _RESULTS.items(), strict=True):
            nodes.append(helper.make_node("Identity", [result], [prefix + name]))
            outputs.append(helper.make_tensor_value_info(prefix + name, kind, None))
        return helper.make_graph(nodes, self._name, [], outputs, self._weights)
