"""The one graph of a cascade, an OccamNet or a plain classifier. Needs the `onnx` extra."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import onnx
import torch
from onnx import ModelProto
from torch import Tensor, nn

from occamnets.backbone.probe import Shape, model_name, noise, probing, record_example
from occamnets.inference.batch import Batch, Flat
from occamnets.inference.cascade import Cascade
from occamnets.inference.early_exit import EarlyExit
from occamnets.inference.export.graph import routed_graph
from occamnets.inference.export.pass_graphs import PassGraphs
from occamnets.inference.passes import ONNX_RUNTIME, Classifier, Pass, PassModules, bare_copy
from occamnets.inference.runtimes.onnx import NotExportableError, export_module
from occamnets.inference.stages import Segment, open_exits
from occamnets.model.net import OccamNet


def whole_graph(
    model: nn.Module, example_input: Tensor | None, metadata: Mapping[str, Any]
) -> bytes:
    if isinstance(model, EarlyExit):
        raise TypeError("export_onnx takes an OccamNet, not its EarlyExit. Pass the model itself.")
    shape = None if example_input is None else tuple(example_input.shape[1:])
    if isinstance(model, Cascade):
        graph, properties = _cascade_graph(model, shape)
    elif isinstance(model := _on_cpu(model), OccamNet):
        graph, properties = _occamnet_graph(model, shape)
    else:
        graph, properties = _plain_graph(model, example_input), {}
    properties |= metadata
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in properties.items()}
    onnx.helper.set_model_props(graph, texts)
    onnx.checker.check_model(graph)
    return graph.SerializeToString()


def _on_cpu(model: nn.Module) -> nn.Module:
    return bare_copy(model).to("cpu", torch.float32)


def _occamnet_graph(model: OccamNet, shape: Shape | None) -> tuple[ModelProto, dict[str, Any]]:
    shape = shape or model.served_shape or model.cut.image_shape
    thresholds = model.thresholds.tolist()
    steps, start = {}, 0
    with probing(model):
        batch = Batch.of(noise(model, shape, rows=3))
        for exit in open_exits(thresholds):
            segment = Segment(model.backbone, model.cut.eval[start : exit + 1], model.exits[exit])
            try:
                steps[exit] = export_module(Flat(segment, batch), batch.tensors())
            except NotExportableError as error:
                raise ValueError(
                    f"The stages up to {model.exit_names[exit]!r} cannot be exported: {error} "
                    "Serve this model with EarlyExit, or replace the layer that ONNX lacks."
                ) from error
            batch, start = segment(batch)[1], exit + 1
    graph = routed_graph(steps, thresholds, shape, model.num_classes, hand_on_images=False)
    return graph, {"thresholds": thresholds, "exit_names": model.exit_names}


def _cascade_graph(cascade: Cascade, shape: Shape | None) -> tuple[ModelProto, dict[str, Any]]:
    if shape not in (None, cascade.image_shape):
        raise ValueError(
            f"This cascade was made for images of shape {cascade.image_shape}, not {shape}. Leave "
            "out example_input, or run speed_up on images of that size."
        )
    shape, num_classes, graphs = cascade.image_shape, cascade.num_classes, dict(cascade._graphs)
    if cascade._model is not None:
        in_torch = {i: step for i, step in enumerate(cascade.steps) if i not in graphs}
        exported = _pass_graphs(_on_cpu(cascade._model), in_torch.values(), shape, num_classes)
        graphs.update(zip(in_torch, exported, strict=True))
    graph = _joined([graphs[i] for i in sorted(graphs)], cascade.thresholds, shape, num_classes)
    steps = [asdict(step) for step in cascade.steps]
    return graph, {"thresholds": cascade.thresholds, "steps": steps, **cascade.metadata}


def _plain_graph(model: nn.Module, example_input: Tensor | None) -> ModelProto:
    shape = record_example(model, example_input).image_shape
    with probing(model):
        num_classes = Classifier(model)(noise(model, shape)).shape[1]
    whole = Pass(min(shape[1:]), "float32", ONNX_RUNTIME)
    return _joined(_pass_graphs(model, [whole], shape, num_classes), [0.0], shape, num_classes)


def _pass_graphs(
    model: nn.Module, steps: Iterable[Pass], shape: Shape, num_classes: int
) -> list[bytes]:
    graphs = PassGraphs(PassModules(model, shape), noise(model, shape, rows=3), num_classes)
    try:
        return [graphs.graph(step) for step in steps]
    except NotExportableError as error:
        raise ValueError(
            f"{model_name(model)} cannot be exported: {error} Serve it in torch, or replace the "
            "layer that ONNX lacks."
        ) from error


def _joined(
    passes: Sequence[bytes], thresholds: Sequence[float], shape: Shape, num_classes: int
) -> ModelProto:
    steps = dict(enumerate(map(onnx.load_from_string, passes)))
    return routed_graph(steps, thresholds, shape, num_classes, hand_on_images=True)
