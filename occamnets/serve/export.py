"""`export_onnx`, which needs no ONNX package until it is called."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.files import replacing, writing
from occamnets._common.inputs import check_images
from occamnets.backends.onnx_runtime import OnnxRuntime
from occamnets.data.preprocessing import Preprocessing
from occamnets.model.metadata import as_metadata
from occamnets.store.formats import Format, check_replaces_only_ours

_MANIFEST_FILE = "manifest.json"
_MANIFEST_VERSION = 1
_STEP_FILES = ("step-[0-9].onnx", "step-[0-9][0-9].onnx")


def export_onnx(
    model: nn.Module,
    file: str | os.PathLike[str],
    *,
    example_input: Tensor | None = None,
    metadata: Mapping[str, Any] | None = None,
    classes: Sequence[str] | None = None,
    preprocessing: Any = None,
    separate_steps: bool = False,
) -> None:
    """Export a `Cascade`, an `OccamNet` or a plain classifier to ONNX, with its routing.

    ```python
    occamnets.export_onnx(model, "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    logits, exit, gate_probability = session.run(None, {"images": images})
    ```

    The file takes any batch size, and skips the same work as `EarlyExit` or the cascade does. For a
    cascade, the output `exit` is the step. The image size and the thresholds are fixed, so
    calibrate an OccamNet first. Every step that is not int8 is exported in float32.

    Args:
        model: The model to export. It is not changed.
        file: The file to write, or to replace.
        example_input: A batch of the image size to serve. By default, the size at which the model
            was last trained, calibrated or sped up, and otherwise its own.
        metadata: More entries for the file's metadata. Each value is stored as JSON.
        classes: The class names, for the metadata. By default, the model's own.
        preprocessing: Include this preprocessing in the graph: `True` for the model's own, or
            anything that `Preprocessing.of` takes. The file then takes `(B, H, W, 3)` uint8 photos
            of any size, and gives `label` and `probabilities`.
        separate_steps: Write a folder instead, with a graph for each step and a `manifest.json`,
            and leave the routing to the caller. This is for TensorRT and Triton.
    """
    inside = None if preprocessing in (None, False, True) else Preprocessing.of(preprocessing)
    if preprocessing and separate_steps:
        raise ValueError("Only a single file can hold the preprocessing, not separate steps.")
    if inside is not None:
        example_input = torch.empty(1, *inside.shape)
    if example_input is not None:
        check_images(example_input)
    if command := OnnxRuntime.how_to_install():
        raise ImportError(f"Export needs the onnx extra: {command}")
    from occamnets.serve.export_steps import exported_steps

    path = Path(file)
    if separate_steps:
        _check_is_for_steps(path)
    steps = exported_steps(model, example_input)
    metadata = {**(metadata or {}), **as_metadata(steps.num_classes, classes, inside)}
    if not separate_steps:
        with replacing(path) as partial:
            partial.write_bytes(steps.as_one_file(metadata, bool(preprocessing)))
        return
    graphs, manifest = steps.as_files(metadata)
    with writing(path, outdated=_STEP_FILES) as draft:
        for name, graph in graphs.items():
            (draft / name).write_bytes(graph)
        Format(_MANIFEST_FILE, _MANIFEST_VERSION).write(draft, manifest)


def _check_is_for_steps(folder: Path) -> None:
    if folder.is_file() or folder.suffix.lower() == ".onnx":
        raise ValueError(f"Separate steps go into a folder, such as steps/, not into {folder}.")
    check_replaces_only_ours(folder, [_MANIFEST_FILE, *_STEP_FILES])
