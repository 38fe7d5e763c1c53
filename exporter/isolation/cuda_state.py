"""What using a GPU changes in the process: the current device, the loaded libraries and PyTorch's reserve."""

import contextlib
import ctypes

import torch


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """ONNX Runtime makes its GPU the thread's current one and leaves it so. This puts the user's back."""
    is_gpu = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.device(device) if is_gpu else contextlib.nullcontext()


def load_library(name: str) -> ctypes.CDLL | None:
    """It stays loaded for the rest of the process."""
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def preload_cuda_libraries() -> None:
    """CUDA and cuDNN from their wheels, for the rest of the process."""
    import onnxruntime  # only once its telemetry is off

    onnxruntime.preload_dlls()


def release_reserved_memory() -> None:
    """ONNX Runtime cannot use what PyTorch keeps in reserve. PyTorch takes it again as it needs it."""
    torch.cuda.empty_cache()
