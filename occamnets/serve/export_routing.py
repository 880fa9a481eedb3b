"""Join the ONNX graphs of steps: into one that routes, or as a chain that the caller routes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from occamnets.backends.onnx_graph import Scope, rows_of
from occamnets.backends.step import Step


def divide_logits(step: onnx.ModelProto, temperature: float) -> None:
    if temperature != 1:
        logits = step.graph.output[0]
        step.graph.initializer.append(
            numpy_helper.from_array(np.asarray(temperature, np.float32), "temperature")
        )
        step.graph.node.append(helper.make_node("Div", [logits.name, "temperature"], ["tempered"]))
        logits.name = "tempered"


def routed_graph(
    steps: Mapping[int, Step],
    graphs: Mapping[int, onnx.ModelProto],
    image_shape: Sequence[int],
    num_classes: int,
) -> onnx.ModelProto:
    """Each later step sits in an `If`, and gets only the rows that are left."""
    scope = Scope("occamnet")
    results = _route(scope, [(i, step, graphs[i]) for i, step in steps.items()], ["images"])
    outputs = [
        rows_of("logits", num_classes),
        rows_of("exit", kind=TensorProto.INT64),
        rows_of("gate_probability"),
    ]
    # Steps that were saved as graphs may be older than those that are exported now.
    newest = max(graphs.values(), key=lambda one: max(each.version for each in one.opset_import))
    return scope.model([rows_of("images", *image_shape)], results, outputs, newest)


def step_graphs(
    steps: Mapping[int, onnx.ModelProto], image_shape: Sequence[int], num_classes: int
) -> dict[int, onnx.ModelProto]:
    """A graph for each step alone, which takes what the one before handed on, or the images."""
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
    """Their names, dtypes and shapes, for a manifest. The batch axis is -1."""
    return [
        {
            "name": value.name,
            "dtype": helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            "shape": [-1, *_sides(value)],
        }
        for value in values
    ]


def _sides(value: onnx.ValueInfoProto) -> list[int]:
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim[1:]]


def _route(
    scope: Scope, steps: Sequence[tuple[int, Step, onnx.ModelProto]], inputs: list[str]
) -> list[str]:
    """Every row gets the first step's answer, and those that go on overwrite it."""
    (exit, step, graph), *later = steps
    logits, gate_logit, *carried = scope.inline(graph, inputs)
    carried = carried if step.size is None else inputs
    probability = scope.add("Sigmoid", gate_logit)
    exits = scope.add("Expand", scope.constant(exit), scope.add("Shape", gate_logit))
    answers = [logits, exits, probability]
    if not later:
        return answers

    leaves = scope.add("GreaterOrEqual", probability, scope.constant(step.threshold, np.float32))
    survivors = scope.add("NonZero", scope.add("Not", leaves))  # (1, count)
    going_on, all_left = Scope(f"past_exit_{exit}"), Scope(f"done_at_exit_{exit}")
    rows = going_on.add("Squeeze", survivors, going_on.constant([0]))
    taken = [going_on.add("Gather", tensor, rows, axis=0) for tensor in carried]
    places = going_on.add("Transpose", survivors)
    later_answers = _route(going_on, later, taken)
    merged = [
        going_on.add("ScatterND", here, places, deeper)
        for here, deeper in zip(answers, later_answers, strict=True)
    ]
    anyone = scope.add("Greater", scope.add("Size", survivors), scope.constant(0))
    return scope.branch(anyone, going_on.subgraph(merged), all_left.subgraph(answers))
