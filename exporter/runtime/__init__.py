"""Running ONNX models on torch tensors."""

from exporter.isolation.telemetry import disable_telemetry

disable_telemetry()
