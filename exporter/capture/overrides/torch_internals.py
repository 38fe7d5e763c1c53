"""The private names of PyTorch behind TorchScript, symbolic functions, quantized ops and the mirror of NumPy."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import torch

Script: TypeAlias = Any  # a method or a function; PyTorch's stubs lack their attributes
SCRIPTS = torch._C.ScriptMethod, torch._C.ScriptFunction
parse_schema = torch._C.parse_schema
_SYMBOLIC_REGISTRY = "torch.onnx._internal.torchscript_exporter.registration"


def script_method(owner: Any, name: str) -> Script:
    return owner._get_method(name)


def script_tensor_type(dtype: torch.dtype, sizes: Sequence[int | None]) -> torch.JitType:
    return torch._C.TensorType.get().with_dtype(dtype).with_sizes(list(sizes))


def registered_symbolics() -> Iterator[tuple[str, Callable[..., object]]]:
    """What `torch.onnx.register_custom_op_symbolic` was given for each op, for the latest opset."""
    module = sys.modules.get(_SYMBOLIC_REGISTRY)
    for name, group in module.registry._registry.items() if module else ():
        if by_opset := group._functions._overrides:
            yield name, by_opset[max(by_opset)]


def numpy_mirror() -> ModuleType:
    return importlib.import_module("torch._numpy")


def quantized_decomposed() -> ModuleType:
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    return torch.ops.quantized_decomposed


def index_by_tensors() -> torch.overrides.TorchFunctionMode:
    """A mode in which `table[i]` does not read a 0-d `i` as a number, which `vmap` cannot."""
    return importlib.import_module("torch._dynamo._trace_wrapped_higher_order_op").TransformGetItemToIndex()
