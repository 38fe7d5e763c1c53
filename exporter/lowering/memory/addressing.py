"""Reading a storage by address, as `as_strided` does. Only here does a tensor's layout decide any value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from exporter.lowering import geometry
from exporter.lowering.memory.aliases import Alias, View
from exporter.program.tensors import TensorType, Variable
from onnx_ops.core import Complex, Size, Tensor, Unsupported, Value, flatten, full, op, partwise, permute, reshape
from onnx_ops.core.dtypes import from_torch
from onnx_ops.ops.bitcast import view_dtype
from onnx_ops.ops.strided import strided_addresses
from onnx_ops.ops.view_scatter import put_elements

Number = Callable[[Any], Size]  # a size of the program as a size of the graph


def strided_view(source: Alias, variable: Variable, number: Number) -> Alias:
    """The alias of a storage that has the sizes, strides and offset of a variable."""
    root, wanted = source.root, variable.type
    root.storage.is_addressed = True
    _check_reach(root.type, wanted)
    memory = _in_memory_order(root, number) if root.type.is_dense() else _with_gaps(root)
    memory = _read_as(memory, variable)
    start = number(root.type.offset) * root.type.dtype.itemsize // wanted.dtype.itemsize
    sizes, strides = [number(size) for size in wanted.shape], [number(stride) for stride in wanted.strides]
    places = strided_addresses(sizes, strides, number(wanted.offset) - start)

    def get(flat: Tensor) -> Tensor:
        return partwise(lambda part: op.Gather(part, places).shaped(sizes), flat)

    return memory.viewed(variable, View(get))


def _check_reach(root: TensorType, view: TensorType) -> None:
    (first, last), (start, stop) = geometry.extent(root), geometry.extent(view)
    inside = start == stop or (first <= start and stop <= last and first % view.dtype.itemsize == 0)
    if inside and start != stop and not root.is_dense():
        inside = root.is_static and view.is_static and root.dtype == view.dtype
        inside = inside and bool(torch.isin(geometry.addresses(view), geometry.addresses(root)).all())
    if not inside:
        raise Unsupported("it reads memory that lies outside the elements of the tensor that was passed or computed")


def _in_memory_order(root: Alias, number: Number) -> Alias:
    order = root.type.memory_order()
    sizes = [number(root.type.shape[axis]) for axis in order]

    def put(_: Value, flat: Value) -> Value:
        return permute(reshape(flat, sizes), sorted(range(len(order)), key=order.__getitem__))

    get = functools.partial(partwise, lambda whole: flatten(permute(whole, order)))
    return root.viewed(root.variable, View(get, functools.partial(partwise, put)))


def _with_gaps(root: Alias) -> Alias:
    """The memory of a tensor that skips or repeats places; what lies in the gaps is never read."""
    first, last = geometry.extent(root.type)
    length = (last - first) // root.type.dtype.itemsize
    places = strided_addresses(geometry.at_sample(root.type.shape), geometry.at_sample(root.type.strides), 0)
    get = functools.partial(partwise, lambda whole: put_elements(full([length], 0, whole.dtype), places, whole))
    put = functools.partial(partwise, lambda _, flat: op.Gather(flat, places))
    return root.viewed(root.variable, View(get, put))


def _read_as(memory: Alias, variable: Variable) -> Alias:
    """Flat memory with the dtype, and the lazy conjugation or negation, of another tensor."""
    stored, wanted = memory.type, variable.type
    if geometry.same_reading(stored, wanted):
        return memory

    def convert(flat: Tensor, source: TensorType, destination: TensorType) -> Tensor:
        return _signed(view_dtype(_signed(flat, source), from_torch(destination.dtype)), destination)

    view = View(lambda flat: convert(flat, stored, wanted), lambda _, flat: convert(flat, wanted, stored), True)
    return memory.viewed(variable, view)


def _signed(flat: Tensor, tensor: TensorType) -> Tensor:
    flat = flat.conj() if tensor.is_conj and isinstance(flat, Complex) else flat
    return -flat if tensor.is_neg else flat
