"""ONNX Runtime's telemetry, off unless the user's environment says otherwise."""

import os


def disable_telemetry() -> None:
    """For the rest of the process and its children. ONNX Runtime reads this when it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
