"""The steps of a cascade, an OccamNet or a plain classifier in ONNX. Needs the `onnx` extra."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, cast

import onnx
import torch
from onnx import ModelProto
from torch import Tensor, nn

from occamnets._common.answers import class_count
from occamnets._common.probe import (
    Shape,
    check_one_logit,
    check_single_label,
    model_name,
    noise,
    probing,
    record_example,
)
from occamnets.backends import BACKENDS
from occamnets.backends.compiled import Flat
from occamnets.backends.int8 import portable
from occamnets.backends.modules import Classifier, StepModules, bare_copy
from occamnets.backends.onnx_graph import NotExportableError, export_module
from occamnets.backends.onnx_runtime import OnnxRuntime
from occamnets.backends.pytorch import Setup
from occamnets.backends.segments import Segment
from occamnets.backends.step import ONNX_RUNTIME, OPENVINO, Batch, Step
from occamnets.data.preprocessing import Preprocessing
from occamnets.model.metadata import metadata_of, serving_shape
from occamnets.model.net import OccamNet
from occamnets.serve.export_photos import photo_graph
from occamnets.serve.export_routing import describe, divide_logits, routed_graph, step_graphs
from occamnets.serve.routers import Cascade, EarlyExit, exit_steps


@dataclass(frozen=True)
class ExportedSteps:
    steps: Mapping[int, Step]
    graphs: Mapping[int, ModelProto]  # to logits, a gate's logit and what the step hands on
    image_shape: Shape
    num_classes: int
    properties: dict[str, Any]

    def __post_init__(self) -> None:
        for number, graph in self.graphs.items():
            divide_logits(graph, self.steps[number].temperature)

    def as_one_file(self, metadata: Mapping[str, Any], takes_photos: bool) -> bytes:
        graph = routed_graph(self.steps, self.graphs, self.image_shape, self.num_classes)
        properties = {**self.properties, **metadata}
        if takes_photos:
            if "preprocessing" not in properties:
                raise ValueError("This model has no preprocessing of its own. Pass preprocessing=.")
            count = class_count(self.num_classes)
            if len(classes := properties.get("classes", ())) != count:
                raise ValueError(
                    f"A file that gives labels needs a name for each of the {count:,} "
                    "classes. Pass classes=."
                )
            preprocessing = Preprocessing.of(properties["preprocessing"])
            graph = photo_graph(graph, preprocessing, list(map(str, classes)))
        texts = {name: json.dumps(value, ensure_ascii=False) for name, value in properties.items()}
        onnx.helper.set_model_props(graph, texts)
        return _checked(graph)

    def as_files(self, metadata: Mapping[str, Any]) -> tuple[dict[str, bytes], dict[str, Any]]:
        """A graph for each step, by its file's name, and the manifest."""
        graphs = step_graphs(self.steps, self.graphs, self.image_shape, self.num_classes)
        files = {f"step-{exit}.onnx": _checked(graph) for exit, graph in graphs.items()}
        steps = [
            {
                "file": file,
                "exit": exit,
                "threshold": None if exit == max(graphs) else self.steps[exit].threshold,
                "inputs": describe(graph.graph.input),
                "outputs": describe(graph.graph.output),
            }
            for file, (exit, graph) in zip(files, graphs.items(), strict=True)
        ]
        return files, {"steps": steps, "metadata": {**self.properties, **metadata}}


def exported_steps(model: nn.Module, example_input: Tensor | None) -> ExportedSteps:
    if isinstance(model, EarlyExit):
        raise TypeError("export_onnx takes an OccamNet, not its EarlyExit. Pass the model itself.")
    shape = None if example_input is None else tuple(example_input.shape[1:])
    if isinstance(model, Cascade):
        return _cascade_steps(model, shape)
    export: Any = _occamnet_steps if isinstance(model := _on_cpu(model), OccamNet) else _plain_steps
    steps = export(model, shape or serving_shape(model))
    steps.properties.update(metadata_of(model, steps.num_classes, steps.image_shape))
    return steps


def _checked(graph: ModelProto) -> bytes:
    onnx.checker.check_model(graph)
    return graph.SerializeToString()


def _on_cpu(model: nn.Module) -> nn.Module:
    return bare_copy(model).to("cpu", torch.float32)


def _occamnet_steps(model: OccamNet, shape: Shape) -> ExportedSteps:
    thresholds = model.thresholds.tolist()
    steps, graphs = exit_steps(model, thresholds), {}
    with probing(model):
        batch = Batch.of(noise(model, shape, rows=3))
        for exit, step in steps.items():
            segment = Segment(model, step.after, exit, model.exits[exit])
            try:
                graphs[exit] = export_module(Flat(segment, batch), batch.tensors())
            except NotExportableError as error:
                raise ValueError(
                    f"The stages up to {model.exit_names[exit]!r} cannot be exported: {error} "
                    "Serve this model with EarlyExit, or replace the layer that ONNX lacks."
                ) from error
            batch = segment(batch)[1]
    properties = {"thresholds": thresholds, "exit_names": model.exit_names}
    return ExportedSteps(steps, graphs, shape, model.num_classes, properties)


def _cascade_steps(cascade: Cascade, shape: Shape | None) -> ExportedSteps:
    if shape not in (None, cascade.image_shape):
        raise ValueError(
            f"This cascade was made for images of shape {cascade.image_shape}, not {shape}. Leave "
            "out example_input and any other preprocessing, or run speed_up at that size."
        )
    parts, steps = cascade.parts, dict(enumerate(cascade.steps))
    if any(step.runtime == OPENVINO and step.precision == "int8" for step in cascade.steps):
        warnings.warn(
            "This cascade was calibrated in OpenVINO, so run the file there. Other runtimes round "
            "int8 differently. For ONNX Runtime, run speed_up without runtimes=.",
            stacklevel=4,
        )
    built = {i: BACKENDS[step.runtime].onnx_graph(parts.built[i]) for i, step in steps.items()}
    if missing := {i: steps[i] for i, graph in built.items() if graph is None}:
        if parts.model is None:
            raise ValueError("This cascade's steps have no ONNX form. Use another runtime.")
        built |= _built(parts.modules(_on_cpu(parts.model)), missing, cascade.num_classes)
    # Steps that version 0.3.0 saved are not yet portable.
    graphs = {i: portable(onnx.load_from_string(cast(bytes, each))) for i, each in built.items()}
    properties = {"thresholds": cascade.thresholds, "steps": [*map(asdict, cascade.steps)]}
    return ExportedSteps(
        steps, graphs, cascade.image_shape, cascade.num_classes, properties | cascade.metadata
    )


def _plain_steps(model: nn.Module, shape: Shape) -> ExportedSteps:
    check_single_label(model)
    record_example(model, torch.empty(1, *shape))  # whose error names a size that it refuses
    with probing(model):
        num_classes = Classifier(model)(noise(model, shape)).shape[1]
    if num_classes == 1:
        check_one_logit(model, noise(model, shape))
    steps = {0: Step(min(shape[1:]), "float32", ONNX_RUNTIME)}
    graph = onnx.load_from_string(_built(StepModules(model, shape), steps, num_classes)[0])
    return ExportedSteps(steps, {0: graph}, shape, num_classes, {})


def _built(modules: StepModules, steps: Mapping[int, Step], num_classes: int) -> dict[int, bytes]:
    model = modules.model
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError(
            "A TorchScript model cannot be exported. Use the one that it was made from."
        )
    backend = OnnxRuntime(Setup(modules, modules.image_shape, num_classes))
    images = noise(model, modules.image_shape, rows=3)
    try:
        return {i: backend.build(step, images) for i, step in steps.items()}
    except NotExportableError as error:
        raise ValueError(
            f"{model_name(model)} cannot be exported: {error} Serve it in torch, or replace the "
            "layer that ONNX lacks."
        ) from error
