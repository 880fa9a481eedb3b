"""Export one segment, and see that ONNX Runtime agrees with it."""

from __future__ import annotations

import warnings
from typing import Any

import onnx
import onnxruntime
import torch

from occamnets.backbone.probe import agree
from occamnets.inference.batch import Batch
from occamnets.inference.segment import FlatSegment, Segment

OPSET = 18


def export_part(segment: Segment, batch: Batch, name: str) -> tuple[onnx.ModelProto, Batch]:
    """From a batch's tensors to the logits, the gate's logit and the next batch's tensors.

    Also returns that next batch. `batch` needs three rows: it is traced on two, checked on others.
    """
    flat = FlatSegment(segment, batch)
    try:
        part = _trace(flat, batch.take(torch.arange(2)))
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(
            f"The stages up to {name!r} cannot be exported: {cause} Serve this model with "
            "EarlyExit, or replace the layer that ONNX lacks."
        ) from error
    session = onnxruntime.InferenceSession(
        part.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    for rows in (1, batch.rows):
        tensors = batch.resized(rows).tensors()
        feed = {i.name: t.numpy() for i, t in zip(part.graph.input, tensors, strict=True)}
        try:
            outputs = [torch.from_numpy(output) for output in session.run(None, feed)]
        except Exception:  # each of its errors is a class of its own
            outputs = []
        if not outputs or not all(map(agree, outputs, flat(*tensors))):
            raise ValueError(
                f"Exported, the stages up to {name!r} do not give the model's result on {rows} "
                "image(s), as happens when a forward keeps state or fixes the batch size. Serve "
                "this model with EarlyExit."
            )
    return part, segment(batch)[1]


def _trace(flat: FlatSegment, example: Batch) -> onnx.ModelProto:
    tensors = tuple(tensor.contiguous() for tensor in example.tensors())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they concern the exporter's own code
        program: Any = torch.onnx.export(
            flat,
            tensors,
            dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in tensors),),
            opset_version=OPSET,
            verbose=False,
        )
    return program.model_proto
