"""The entry point, which needs no ONNX package until it is called."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from occamnets._common.batches import check_images
from occamnets._common.files import replacing
from occamnets.inference.runtimes import require_onnx


def export_onnx(
    model: nn.Module,
    file: str | os.PathLike[str],
    *,
    example_input: Tensor | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write a `Cascade`, an `OccamNet` or a plain classifier as one ONNX file, routing included.

    ```python
    occamnets.export_onnx(model, "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    logits, exit, gate_probability = session.run(None, {"images": images})
    ```

    It takes any batch size, and skips the same work as the model's router. The image size and the
    thresholds are fixed, so calibrate an OccamNet first. All but int8 steps are float32.

    Args:
        model: left as it is.
        file: replaced if it exists.
        example_input: a batch of the image size to serve. By default, the size of the images that
            `speed_up`, `calibrate` or `distill` was given, and else the model's own.
        metadata: to store in the file, each value as JSON.
    """
    if example_input is not None:
        check_images(example_input)
    require_onnx("Export")
    from occamnets.inference.export.whole_graph import whole_graph

    graph = whole_graph(model, example_input, metadata or {})
    with replacing(Path(file)) as partial:
        partial.write_bytes(graph)
