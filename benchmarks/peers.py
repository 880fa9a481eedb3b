"""What we are compared with, and our own export. Needs the `benchmarks` extra."""

import copy
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn
from workload import Run, over

import occamnets

# From a batch of images to its logits.
Classify = Callable[[Tensor], np.ndarray]


def onnx_plain(plain: nn.Module, batches: Sequence[Tensor]) -> Run:
    return over(batches, plain_session(plain, batches[0]))


def plain_session(plain: nn.Module, images: Tensor) -> Classify:
    with tempfile.TemporaryDirectory() as folder:
        return onnx_runtime(export_plain(plain, images, Path(folder)))


def onnx_routed(model: occamnets.OccamNet, batches: Sequence[Tensor]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        occamnets.export_onnx(model, file := Path(folder, "model.onnx"))
        return over(batches, onnx_runtime(file))


def export_plain(plain: nn.Module, images: Tensor, folder: Path) -> Path:
    """For any number of these images, as torch's own guide does it."""
    file = folder / f"float-{images.shape[-1]}.onnx"
    torch.onnx.export(
        plain.eval(),
        (images[[0, -1]],),
        file,
        input_names=["images"],
        dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
        external_data=False,
        verbose=False,
    )
    return file


def onnx_runtime(file: Path) -> Classify:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would take time from the variant that comes next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options)
    return lambda images: session.run(None, {"images": images.numpy()})[0]


def onnx_int8(file: Path, photos: Tensor, transformer: bool = False) -> Classify:
    """As ONNX Runtime advises: static for a CNN, dynamic for a transformer, u8 by s8 on x86."""

    class Photos(quantization.CalibrationDataReader):
        feeds = ({"images": batch.numpy()} for batch in photos.split(8))

        def get_next(self) -> object:
            return next(self.feeds, None)

    out, options = file.with_suffix(".int8.onnx"), {"per_channel": True, "reduce_range": True}
    if transformer:
        quantization.quantize_dynamic(file, out, op_types_to_quantize=["MatMul"], **options)
    else:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(file, out, Photos(), activation_type=unsigned, **options)
    return onnx_runtime(out)


def openvino_int8(file: Path, photos: Tensor, transformer: bool = False) -> Classify:
    # Both report to their makers through this package, unless it cannot be imported.
    sys.modules["openvino_telemetry"] = None
    import nncf
    import openvino

    kind = nncf.ModelType.TRANSFORMER if transformer else None
    dataset = nncf.Dataset([photo.numpy() for photo in photos.split(1)])
    model = nncf.quantize(
        openvino.Core().read_model(file), dataset, model_type=kind, subset_size=len(photos)
    )
    compiled = openvino.compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    return lambda images: compiled(images.numpy(), share_inputs=True)[0]


def earlyon(
    plain: nn.Module, names: Sequence[str], batches: Sequence[Tensor], exits: Sequence[Tensor]
) -> Run:
    """With the same images ready to leave at the same places. A batch waits for its last one."""
    from earlyon.models import custom_ee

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
