"""The op library's only door to PyTorch's private names, and to what differs between its versions."""

import functools
from collections.abc import Callable

import torch
from torch._ops import OpOverload, OpOverloadPacket

__all__ = ["OpOverload", "OpOverloadPacket", "is_decomposable", "is_dispatched", "schema_of", "torchlib_functions"]

MINUS_ZERO_HAS_AN_ANGLE = bool(torch.tensor(-0.0, device="cpu").angle())  # in newer versions
# Newer versions find a quantile's rank in float64, where 0.3 of 15 lies just above 4.5.
RANKS_IN_DOUBLE = bool(torch.arange(16, dtype=torch.float32, device="cpu").quantile(0.3, interpolation="nearest") == 5)


def schema_of(target: OpOverload) -> torch.FunctionSchema:
    return target._schema


def is_dispatched(target: OpOverload) -> bool:
    """False for the overloads that only TorchScript has, such as `aten.exp.int`."""
    return torch._C._dispatch_has_kernel(target.name())


def is_decomposable(target: OpOverload) -> bool:
    """Whether PyTorch can rewrite an op in terms of others."""
    from torch._decomp import decomposition_table

    return target in decomposition_table or target._can_decompose()


@functools.cache
def torchlib_functions(opset: int) -> dict[str, Callable[..., object] | None]:
    """What `torch.onnx.export` itself uses for each op, by qualified name; None if it takes only complex tensors."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return {
        str(name): next((entry.onnx_function for entry in entries if not entry.is_complex), None)
        for name, entries in ONNXRegistry.from_torchlib(opset).functions.items()
    }
