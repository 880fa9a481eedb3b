"""Join the ONNX graphs of steps: into one that routes, or as a chain that the caller routes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from occamnets.backends.onnx_graph import Scope, like, rows_of, sides_of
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
    results = _route(scope, [(i, step, graphs[i]) for i, step in steps.items()], ["images"], None)
    outputs = [
        rows_of("logits", num_classes),
        rows_of("exit", kind=TensorProto.INT64),
        rows_of("gate_probability"),
    ]
    # Steps that were saved as graphs may be older than those that are exported now.
    newest = max(graphs.values(), key=lambda one: max(each.version for each in one.opset_import))
    return scope.model([rows_of("images", *image_shape)], results, outputs, newest)


def step_graphs(
    steps: Mapping[int, Step],
    graphs: Mapping[int, onnx.ModelProto],
    image_shape: Sequence[int],
    num_classes: int,
) -> dict[int, onnx.ModelProto]:
    """A graph for each step alone, which takes what the one before handed on, or the images."""
    alone, handed_on = {}, list[onnx.ValueInfoProto]()
    for (exit, graph), following in zip_longest(graphs.items(), [*steps.values()][1:]):
        scope, inputs = Scope(f"step_{exit}"), handed_on or [rows_of("images", *image_shape)]
        logits, gate_logit, *features = scope.inline(graph, [each.name for each in inputs])
        is_continued = following is not None and following.after is not None
        handed_on = like(graph.graph.output[2:], f"after_{exit}") if is_continued else []
        results = [logits, scope.add("Sigmoid", gate_logit), *features[: len(handed_on)]]
        outputs = [rows_of("logits", num_classes), rows_of("gate_probability"), *handed_on]
        alone[exit] = scope.model(inputs, results, outputs, graph)
    return alone


def describe(values: Iterable[onnx.ValueInfoProto]) -> list[dict[str, Any]]:
    """Their names, dtypes and shapes, for a manifest. The batch axis is -1."""
    return [
        {
            "name": value.name,
            "dtype": helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            "shape": [-1, *sides_of(value)],
        }
        for value in values
    ]


def _route(
    scope: Scope,
    steps: Sequence[tuple[int, Step, onnx.ModelProto]],
    inputs: list[str],
    origins: str | None,
) -> list[str]:
    """Every row gets the first step's answer, and those that go on overwrite it.

    `origins` holds each row's position among the images, unless the rows are all of them.
    """
    (exit, step, graph), *later = steps
    logits, gate_logit, *features = scope.inline(graph, inputs)
    probability = scope.add("Sigmoid", gate_logit)
    exits = scope.add("Expand", scope.constant(exit), scope.add("Shape", gate_logit))
    answers = [logits, exits, probability]
    if not later:
        return answers

    leaves = scope.add("GreaterOrEqual", probability, scope.constant(step.threshold, np.float32))
    survivors = scope.add("NonZero", scope.add("Not", leaves))  # (1, count)
    going_on, all_left = Scope(f"past_exit_{exit}"), Scope(f"done_at_exit_{exit}")
    rows = going_on.add("Squeeze", survivors, going_on.constant([0]))
    origins = rows if origins is None else going_on.add("Gather", origins, rows)
    if later[0][1].after is None:
        taken = [going_on.add("Gather", "images", origins)]
    else:
        taken = [going_on.add("Gather", tensor, rows) for tensor in features]
    places = going_on.add("Transpose", survivors)
    later_answers = _route(going_on, later, taken, origins)
    merged = [
        going_on.add("ScatterND", here, places, deeper)
        for here, deeper in zip(answers, later_answers, strict=True)
    ]
    anyone = scope.add("Greater", scope.add("Size", survivors), scope.constant(0))
    return scope.branch(anyone, going_on.subgraph(merged), all_left.subgraph(answers))
