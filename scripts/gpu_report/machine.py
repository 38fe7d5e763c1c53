"""The device and the versions that a report is of."""

from __future__ import annotations

import importlib.metadata
import platform
import sys

import onnxruntime
import torch

from exporter.runtime.providers import cuda_obstacle


def describe_machine(provider: str) -> dict[str, str]:
    """Exits with the cause if CUDA is wanted and does not work."""
    if provider == "cuda" and (obstacle := cuda_obstacle()):
        sys.exit(f"cannot start the CUDA provider: {obstacle}\n--provider cpu rehearses the report.")
    device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if provider == "cuda" else "the CPU"
    return {
        "device": device,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "onnxruntime": onnxruntime.__version__,
        **{name: importlib.metadata.version(name) for name in ("onnx", "onnx-ir", "onnxscript", "transformers")},
    }
