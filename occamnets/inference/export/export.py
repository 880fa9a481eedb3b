"""The entry point, which needs no ONNX package until it is called."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from occamnets.backbone.probe import noise, probing
from occamnets.inference.batch import Batch
from occamnets.inference.rules import open_exits
from occamnets.inference.segment import Segment
from occamnets.inference.tuning import inference_copy
from occamnets.model.files import replacing
from occamnets.model.net import OccamNet, check_images, check_occamnet


def export_onnx(
    model: OccamNet,
    file: str | os.PathLike[str],
    *,
    example_input: Tensor | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write one float32 ONNX graph that routes as `EarlyExit` does, and skips the same work.

    ```python
    occamnets.export_onnx(model, "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    logits, exit, gate_probability = session.run(None, {"images": images})
    ```

    It takes any batch size. The image size and the thresholds are fixed, so calibrate first.

    Args:
        model: left as it is.
        file: replaced if it exists.
        example_input: a batch of the image size to serve. By default, the size that `wrap` used.
        metadata: to store in the file, each value as JSON.
    """
    check_occamnet(model, "export_onnx")
    if example_input is not None:
        check_images(example_input)
    _check_packages()
    from occamnets.inference.export.parts import export_part
    from occamnets.inference.export.routing import routed_graph

    model = inference_copy(model).to("cpu", torch.float32)
    shape = model._cut.image_shape if example_input is None else tuple(example_input.shape[1:])
    thresholds = model.thresholds.tolist()
    properties = {"thresholds": thresholds, "exit_names": model.exit_names, **(metadata or {})}
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in properties.items()}
    parts, start = {}, 0
    with probing(model):
        batch = Batch.of(noise(model, shape, rows=3))
        for exit in open_exits(thresholds):
            segment = Segment(model.backbone, model._cut.eval[start : exit + 1], model.exits[exit])
            parts[exit], batch = export_part(segment, batch, model.exit_names[exit])
            start = exit + 1
    graph = routed_graph(parts, thresholds, shape, model.num_classes, texts)
    with replacing(Path(file)) as partial:
        partial.write_bytes(graph.SerializeToString())


def _check_packages() -> None:
    try:
        for package in ("onnx", "onnxruntime", "onnxscript"):
            importlib.import_module(package)
    except ImportError as error:
        raise ImportError('Export needs the onnx extra: pip install "occamnets[onnx]"') from error
