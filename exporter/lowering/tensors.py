"""Torch tensors as ONNX values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch

from onnx_ops.core import Complex, Tensor, Unsupported, Value
from onnx_ops.core.dtypes import PART_OF, DType, from_torch
from onnx_ops.core.recorder import active

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def elements_of(tensor: torch.Tensor) -> ir.Tensor:
    """A view of the tensor's own memory where that is on the CPU. A complex tensor gains a last axis of 2."""
    if tensor.is_meta or hasattr(tensor, "fake_mode"):
        raise Unsupported("a weight has no data; load the model's real weights first")
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain
    dtype = from_torch(plain.dtype)
    # `Tensor.numpy` would mark the user's storage as not resizable.
    return ir.Tensor(np.from_dlpack(plain.view(_INTEGER_OF_WIDTH[plain.element_size()])).view(dtype.numpy()), dtype)


def constant_of(tensor: torch.Tensor, name: str | None = None) -> Tensor:
    elements = elements_of(tensor)
    if not tensor.is_complex():
        return _constant(elements, name)
    parts = {part: ir.Tensor(elements.numpy()[..., index]) for index, part in enumerate(("real", "imag"))}
    return Complex(*(_constant(content, name and f"{name}.{part}") for part, content in parts.items()))


def _constant(elements: ir.Tensor, name: str | None) -> Value:
    value = active().new_value(elements.dtype, ir.Shape(elements.shape), const_value=elements)
    value.name = name or value.name
    return value


def port(name: str, dtype: DType, shape: Sequence[int | str | None]) -> tuple[Value, Tensor]:
    """A value that comes from outside a graph, and the tensor that it stands for."""
    if dtype not in PART_OF:
        value = Value(dtype, ir.Shape(shape), name=name)
        return value, value
    pairs = Value(PART_OF[dtype], ir.Shape([*shape, 2]), name=name)
    return pairs, Complex.from_pairs(pairs).map(lambda part: part.shaped(shape))


def as_real(tensor: Tensor) -> Value:
    return tensor.to_pairs().shaped([*tensor.dims, 2]) if isinstance(tensor, Complex) else tensor
