"""Running ONNX models on torch tensors."""

import re

from exporter.isolation.telemetry import disable_telemetry

PROVIDER = re.compile(r"auto|cpu|cuda(:(?P<gpu>[0-9]{1,2}))?")  # here, where the command can read it without torch

disable_telemetry()
