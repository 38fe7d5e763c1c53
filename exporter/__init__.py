"""Export PyTorch models to ONNX, and prove the result on ONNX Runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from exporter.errors import (
    CaptureError,
    InvalidInputError,
    ModelFileError,
    OnnxOpsError,
    ProviderError,
    UnsupportedError,
    ValidationError,
)

if TYPE_CHECKING:
    from exporter.api.exported import ExportedModel
    from exporter.api.exporting import export
    from exporter.api.file_validation import validate
    from exporter.api.model_coverage import coverage
    from exporter.api.profiling import profile
    from exporter.cuda.placement import placement
    from exporter.generation.generating import generate
    from exporter.runtime.runner import load

__version__ = "0.1.0"
__all__ = [
    "CaptureError",
    "ExportedModel",
    "InvalidInputError",
    "ModelFileError",
    "OnnxOpsError",
    "ProviderError",
    "UnsupportedError",
    "ValidationError",
    "coverage",
    "export",
    "generate",
    "load",
    "placement",
    "profile",
    "validate",
]

# Imported on first use, so that `onnx-ops --help` does not wait for torch.
_HOME_OF = {
    "ExportedModel": "exporter.api.exported",
    "coverage": "exporter.api.model_coverage",
    "export": "exporter.api.exporting",
    "generate": "exporter.generation.generating",
    "load": "exporter.runtime.runner",
    "placement": "exporter.cuda.placement",
    "profile": "exporter.api.profiling",
    "validate": "exporter.api.file_validation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'exporter' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
