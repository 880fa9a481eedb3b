"""Build ONNX graphs around exported modules: a pass, a step alone, and the routing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper

from occamnets.serve.passes import Resize

_RESULTS = {
    "logits": TensorProto.FLOAT,
    "exit": TensorProto.INT64,
    "gate_probability": TensorProto.FLOAT,
}


def pass_graph(
    classifier: onnx.ModelProto, resize: Resize | None, image_shape: Sequence[int], num_classes: int
) -> onnx.ModelProto:
    """From images to the logits and the gate's logit, as `TorchPass` computes them."""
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


def tempered(step: onnx.ModelProto, temperature: float) -> onnx.ModelProto:
    """Divides its logits, in place."""
    if temperature != 1:
        logits = step.graph.output[0]
        step.graph.initializer.append(
            numpy_helper.from_array(np.asarray(temperature, np.float32), "temperature")
        )
        step.graph.node.append(helper.make_node("Div", [logits.name, "temperature"], ["tempered"]))
        logits.name = "tempered"
    return step


def routed_graph(
    steps: Mapping[int, onnx.ModelProto],
    thresholds: Sequence[float],
    image_shape: Sequence[int],
    num_classes: int,
    hand_on_images: bool,
) -> onnx.ModelProto:
    """Each later step sits in an `If`, and gets only the rows that are left."""
    scope = Scope("occamnet")
    results = _route(scope, list(steps.items()), thresholds, ["images"], hand_on_images)
    outputs = [
        rows_of("logits", num_classes),
        rows_of("exit", kind=TensorProto.INT64),
        rows_of("gate_probability"),
    ]
    # Steps that were saved as graphs may be older than those that are exported now.
    newest = max(steps.values(), key=lambda step: max(each.version for each in step.opset_import))
    return scope.model([rows_of("images", *image_shape)], results, outputs, newest)


def step_graphs(
    steps: Mapping[int, onnx.ModelProto], image_shape: Sequence[int], num_classes: int
) -> dict[int, onnx.ModelProto]:
    """With no routing. Each takes what the step before carried, or else the images."""
    graphs, inputs = {}, [rows_of("images", *image_shape)]
    for exit, step in steps.items():
        scope = Scope(f"step_{exit}")
        logits, gate_logit, *carried = scope.inline(step, [each.name for each in inputs])
        handed_on = [
            rows_of(f"after_{exit}_{i}", *_sides(each), kind=each.type.tensor_type.elem_type)
            for i, each in enumerate(step.graph.output[2:] if exit < max(steps) else ())
        ]
        results = [logits, scope.add("Sigmoid", gate_logit), *carried[: len(handed_on)]]
        outputs = [rows_of("logits", num_classes), rows_of("gate_probability"), *handed_on]
        graphs[exit] = scope.model(inputs, results, outputs, step)
        inputs = handed_on or inputs
    return graphs


def describe(values: Iterable[onnx.ValueInfoProto]) -> list[dict[str, Any]]:
    """For a manifest. The batch axis is -1."""
    return [
        {
            "name": value.name,
            "dtype": helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            "shape": [-1, *_sides(value)],
        }
        for value in values
    ]


def rows_of(name: str, *sides: int | str, kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, ["batch", *sides])


def _sides(value: onnx.ValueInfoProto) -> list[int]:
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim[1:]]


def _route(
    scope: Scope,
    steps: Sequence[tuple[int, onnx.ModelProto]],
    thresholds: Sequence[float],
    inputs: list[str],
    hand_on_images: bool,
) -> list[str]:
    """Every row gets the first step's answer, and those that go on overwrite it."""
    (exit, step), *later = steps
    logits, gate_logit, *carried = scope.inline(step, inputs)
    carried = inputs if hand_on_images else carried
    probability = scope.add("Sigmoid", gate_logit)
    exits = scope.add("Expand", scope.constant(exit), scope.add("Shape", gate_logit))
    answers = [logits, exits, probability]
    if not later:
        return answers

    leaves = scope.add("GreaterOrEqual", probability, scope.constant(thresholds[exit], np.float32))
    survivors = scope.add("NonZero", scope.add("Not", leaves))  # (1, count)
    going_on, all_left = Scope(f"past_exit_{exit}"), Scope(f"done_at_exit_{exit}")
    rows = going_on.add("Squeeze", survivors, going_on.constant([0]))
    taken = [going_on.add("Gather", tensor, rows, axis=0) for tensor in carried]
    places = going_on.add("Transpose", survivors)
    later_answers = _route(going_on, later, thresholds, taken, hand_on_images)
    merged = [
        going_on.add("ScatterND", here, places, deeper)
        for here, deeper in zip(answers, later_answers, strict=True)
    ]
    anyone = scope.add("Greater", scope.add("Size", survivors), scope.constant(0))
    return scope.branch(anyone, going_on.subgraph(merged), all_left.subgraph(answers))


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
