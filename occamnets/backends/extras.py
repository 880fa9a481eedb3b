"""Ways to run a step: torch, compiled, CUDA graphs, and ONNX Runtime in float or int8."""

import os
from importlib.util import find_spec

# ONNX Runtime reads this as it loads, and otherwise reports its use and writes a device id.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

ONNX_REMEDY = 'pip install "occamnets[onnx]"'


def has_onnx() -> bool:
    return all(map(find_spec, ("onnx", "onnxruntime", "onnxscript")))


def require_onnx(purpose: str) -> None:
    if not has_onnx():
        raise ImportError(f"{purpose} needs the onnx extra: {ONNX_REMEDY}")
