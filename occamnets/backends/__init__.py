"""The ways to build, run and store a step: torch and ONNX Runtime."""
