"""The OpenVINO backend. It runs the same graphs as ONNX Runtime, which also builds them."""

from importlib.util import find_spec
from typing import Any

from occamnets.backends.onnx_runtime import OnnxRuntime


class OpenVino(OnnxRuntime):
    title = "OpenVINO"
    # An exported file is mostly run in ONNX Runtime, whose int8 answers are not quite the same.
    by_default = False

    @staticmethod
    def how_to_install() -> str | None:
        installed = find_spec("openvino") and not OnnxRuntime.how_to_install()
        return None if installed else 'pip install "occamnets[openvino]"'

    def _session(self, graph: bytes) -> Any:
        from occamnets.backends.openvino_session import OpenVinoSession

        return OpenVinoSession(graph)
