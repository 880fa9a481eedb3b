"""What we are compared with, and our own export. Needs the `benchmarks` extra."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import onnxruntime
import torch
from earlyon.models import custom_ee
from torch import Tensor, nn
from workload import Run, over

import occamnets


def onnx_plain(plain: nn.Module, batches: Sequence[Tensor]) -> Run:
    def export(file: Path) -> None:
        torch.onnx.export(plain, (batches[0],), file, input_names=["images"], verbose=False)

    return _onnx_runtime(export, batches)


def onnx_routed(model: occamnets.OccamNet, batches: Sequence[Tensor]) -> Run:
    return _onnx_runtime(lambda file: occamnets.export_onnx(model, file), batches)


def _onnx_runtime(export: Callable[[Path], None], batches: Sequence[Tensor]) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would take time from the variant that comes next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        export(file := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(file, options)
    return over(batches, lambda batch: session.run(None, {"images": batch.numpy()}))


def earlyon(
    plain: nn.Module, names: Sequence[str], batches: Sequence[Tensor], exits: Sequence[Tensor]
) -> Run:
    """With the same images ready to leave at the same places. A batch waits for its last one."""
    model = custom_ee(copy.deepcopy(plain).float(), names[1:-1], plain.num_classes)
    _ = model.flops_estimate  # like the probe above, it works in float32 only
    model.to(batches[0]).eval()
    deepest = [int(each.max()) for each in exits]

    def run() -> None:
        for batch, exit in zip(batches, deepest, strict=True):
            model.config.confidence_thresholds = [float(j < exit) for j in range(1, len(names) - 1)]
            taken = model.forward_inference_batched(batch).exit_taken
            if taken != (exit - 1 if exit < len(names) - 1 else -1):
                raise RuntimeError(f"earlyon left at its exit {taken}, not at our exit {exit}")

    return run
