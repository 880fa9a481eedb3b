"""The steps of a cascade, an OccamNet or a plain classifier in ONNX. Needs the `onnx` extra."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import onnx
import torch
from onnx import ModelProto
from torch import Tensor, nn

from occamnets._common.probe import (
    Shape,
    check_single_label,
    model_name,
    noise,
    probing,
    record_example,
)
from occamnets.backends.batch import Batch, Flat
from occamnets.backends.int8 import portable
from occamnets.backends.onnx_graph import describe, routed_graph, step_graphs, tempered
from occamnets.backends.onnx_photos import photo_graph
from occamnets.backends.onnx_runtime import NotExportableError, export_module
from occamnets.backends.pass_graphs import PassGraphs
from occamnets.model.net import OccamNet
from occamnets.serve.passes import ONNX_RUNTIME, Classifier, Pass, PassModules, bare_copy
from occamnets.serve.routers import Cascade, EarlyExit, contents_of
from occamnets.serve.stages import Segment, open_exits

if TYPE_CHECKING:
    from occamnets.data.preprocessing import Preprocessing


@dataclass(frozen=True)
class Steps:
    graphs: Mapping[int, ModelProto]  # by exit: to logits, a gate's logit and what is carried
    thresholds: Sequence[float]
    image_shape: Shape
    num_classes: int
    hand_on_images: bool
    properties: Mapping[str, Any]

    def as_one_file(
        self, metadata: Mapping[str, Any], preprocessing: Preprocessing | None
    ) -> bytes:
        graph = routed_graph(
            self.graphs, self.thresholds, self.image_shape, self.num_classes, self.hand_on_images
        )
        properties = {**self.properties, **metadata}
        if preprocessing is not None:
            if len(classes := properties.get("classes", ())) != self.num_classes:
                raise ValueError(
                    f"A file that gives labels needs a name for each of the {self.num_classes:,} "
                    'classes. Pass metadata={"classes": [...]}.'
                )
            graph = photo_graph(graph, preprocessing, list(map(str, classes)))
            properties["preprocessing"] = asdict(preprocessing)
        texts = {name: json.dumps(value, ensure_ascii=False) for name, value in properties.items()}
        onnx.helper.set_model_props(graph, texts)
        return _checked(graph)

    def as_files(self, metadata: Mapping[str, Any]) -> tuple[dict[str, bytes], dict[str, Any]]:
        """A graph for each step, by its file's name, and the manifest."""
        graphs = step_graphs(self.graphs, self.image_shape, self.num_classes)
        files = {f"step-{exit}.onnx": _checked(graph) for exit, graph in graphs.items()}
        steps = [
            {
                "file": file,
                "exit": exit,
                "threshold": None if exit == max(graphs) else self.thresholds[exit],
                "inputs": describe(graph.graph.input),
                "outputs": describe(graph.graph.output),
            }
            for file, (exit, graph) in zip(files, graphs.items(), strict=True)
        ]
        return files, {"steps": steps, "metadata": {**self.properties, **metadata}}


def exported_steps(model: nn.Module, example_input: Tensor | None) -> Steps:
    if isinstance(model, EarlyExit):
        raise TypeError("export_onnx takes an OccamNet, not its EarlyExit. Pass the model itself.")
    shape = None if example_input is None else tuple(example_input.shape[1:])
    if isinstance(model, Cascade):
        return _cascade_steps(model, shape)
    if isinstance(model := _on_cpu(model), OccamNet):
        return _occamnet_steps(model, shape)
    return _plain_steps(model, example_input)


def _checked(graph: ModelProto) -> bytes:
    onnx.checker.check_model(graph)
    return graph.SerializeToString()


def _on_cpu(model: nn.Module) -> nn.Module:
    return bare_copy(model).to("cpu", torch.float32)


def _occamnet_steps(model: OccamNet, shape: Shape | None) -> Steps:
    shape = shape or model.served_shape or model.cut.image_shape
    thresholds = model.thresholds.tolist()
    steps, start = {}, 0
    with probing(model):
        batch = Batch.of(noise(model, shape, rows=3))
        for exit in open_exits(thresholds):
            segment = Segment(model.backbone, model.cut.eval[start : exit + 1], model.exits[exit])
            try:
                graph = export_module(Flat(segment, batch), batch.tensors())
            except NotExportableError as error:
                raise ValueError(
                    f"The stages up to {model.exit_names[exit]!r} cannot be exported: {error} "
                    "Serve this model with EarlyExit, or replace the layer that ONNX lacks."
                ) from error
            steps[exit] = tempered(graph, float(model.temperatures[exit]))
            batch, start = segment(batch)[1], exit + 1
    properties = {"thresholds": thresholds, "exit_names": model.exit_names}
    return Steps(steps, thresholds, shape, model.num_classes, False, properties)


def _cascade_steps(cascade: Cascade, shape: Shape | None) -> Steps:
    if shape not in (None, cascade.image_shape):
        raise ValueError(
            f"This cascade was made for images of shape {cascade.image_shape}, not {shape}. Leave "
            "out example_input and any other preprocessing, or run speed_up at that size."
        )
    shape, num_classes, contents = cascade.image_shape, cascade.num_classes, contents_of(cascade)
    graphs = dict(contents.graphs)
    if contents.model is not None:
        in_torch = {i: step for i, step in enumerate(cascade.steps) if i not in graphs}
        modules = PassModules(_on_cpu(contents.model), shape, contents.taught)
        exported = _pass_graphs(modules, in_torch.values(), num_classes)
        graphs.update(zip(in_torch, exported, strict=True))
    passes = {  # steps that version 0.3.0 saved are not yet portable
        i: tempered(portable(onnx.load_from_string(graphs[i])), step.temperature)
        for i, step in enumerate(cascade.steps)
    }
    steps = [asdict(step) for step in cascade.steps]
    properties = {"thresholds": cascade.thresholds, "steps": steps, **cascade.metadata}
    return Steps(passes, cascade.thresholds, shape, num_classes, True, properties)


def _plain_steps(model: nn.Module, example_input: Tensor | None) -> Steps:
    check_single_label(model)
    shape = record_example(model, example_input).image_shape
    with probing(model):
        num_classes = Classifier(model)(noise(model, shape)).shape[1]
    whole = Pass(min(shape[1:]), "float32", ONNX_RUNTIME)
    (graph,) = _pass_graphs(PassModules(model, shape), [whole], num_classes)
    return Steps({0: onnx.load_from_string(graph)}, [0.0], shape, num_classes, True, {})


def _pass_graphs(modules: PassModules, steps: Iterable[Pass], num_classes: int) -> list[bytes]:
    model = modules.model
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError(
            "A TorchScript model cannot be exported. Use the one that it was made from."
        )
    graphs = PassGraphs(modules, noise(model, modules.image_shape, rows=3), num_classes)
    try:
        return [graphs.graph(step) for step in steps]
    except NotExportableError as error:
        raise ValueError(
            f"{model_name(model)} cannot be exported: {error} Serve it in torch, or replace the "
            "layer that ONNX lacks."
        ) from error
