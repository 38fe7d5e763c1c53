"""Which GPU a session runs on, and what to say when its memory runs out."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch

from exporter.errors import ProviderError

_ALLOCATION_FAILURE = re.compile(
    r"out of memory|Failed to allocate memory|STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation"
)


class OutOfGpuMemoryError(ProviderError):
    """It says nothing about whether a file is right."""

    def __init__(self, who: str) -> None:
        super().__init__(
            f"{who} ran out of GPU memory. Free some, use a smaller example, or keep the model on the CPU, "
            "so that only ONNX Runtime needs the GPU. With provider='cpu' it needs none."
        )


def is_allocation_failure(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_ALLOCATION_FAILURE.search(str(error)))


def gpu_of(tensors: Iterable[object]) -> int | None:
    """The index of the first GPU that holds one of them."""
    return next(
        (tensor.device.index for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.is_cuda), None
    )


def current_gpu() -> int:
    return torch.cuda.current_device() if torch.cuda.is_available() else 0
