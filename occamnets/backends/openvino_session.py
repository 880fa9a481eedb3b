"""Run an ONNX graph in OpenVINO. Needs the `openvino` extra."""

import sys
import threading
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from occamnets.backends.onnx_graph import Session


def import_openvino() -> Any:
    """Import it without its telemetry, which would otherwise report the import to its makers."""
    if blocks := "openvino_telemetry" not in sys.modules:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        if blocks:
            del sys.modules["openvino_telemetry"]


class OpenVinoSession(Session):
    def _start(self) -> Any:
        core, self._requests = import_openvino().Core(), threading.local()
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self._threads,
            # Or it takes bfloat16 where the CPU has it, and the answers depend on the machine.
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,
        }
        return core.compile_model(core.read_model(self._graph), "CPU", settings)

    def _shapes(self) -> list[list[Any]]:
        ends = self._session.inputs, self._session.outputs
        return [[[axis.max_length for axis in each.partial_shape] for each in end] for end in ends]

    def _run(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if not hasattr(self._requests, "own"):  # a request serves one thread at a time
            self._requests.own = self._session.create_infer_request()
        return self._requests.own.infer(list(arrays), share_inputs=True).to_tuple()
