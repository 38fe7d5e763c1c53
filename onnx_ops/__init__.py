"""What PyTorch's ATen and prims ops mean in ONNX."""

from collections.abc import Callable
from typing import Any

__all__ = ["translation_table"]


def translation_table() -> dict[Callable[..., Any], Callable[..., Any]]:
    """This library's ops, for `torch.onnx.export(..., custom_translation_table=...)`. Entries may be changed."""
    from onnx_ops.table.translation import build_table  # here, so that importing the package does not wait for torch

    return build_table()
