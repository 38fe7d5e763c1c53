"""Reading a storage by address, as `as_strided` does. Only here does a tensor's layout decide any value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from exporter.lowering import geometry
from exporter.lowering.memory.aliases import Alias, View, on_parts
from onnx_ops.core import Complex, Size, Tensor, Unsupported, Value, flatten, full, op, permute, reshape
from onnx_ops.core.dtypes import from_torch
from onnx_ops.ops.bitcast import view_dtype
from onnx_ops.ops.strided import strided_addresses
from onnx_ops.ops.view_scatter import put_elements

Number = Callable[[Any], Size]  # a size of the program as a size of the graph


def strided_view(source: Alias, fake: torch.Tensor, number: Number) -> Alias:
    """The alias of a storage that has the sizes, strides and offset of `fake`."""
    root = source.root
    root.storage.is_addressed = True
    _check_reach(root.fake, fake)
    memory = _in_memory_order(root, number) if geometry.is_dense(root.fake) else _with_gaps(root)
    memory = _read_as(memory, fake)
    start = number(root.fake.storage_offset()) * root.fake.element_size() // fake.element_size()
    sizes, strides = [number(size) for size in fake.shape], [number(stride) for stride in fake.stride()]
    places = strided_addresses(sizes, strides, number(fake.storage_offset()) - start)

    def get(flat: Tensor) -> Tensor:
        return on_parts(lambda part: op.Gather(part, places).shaped(sizes), flat)

    return memory.viewed(fake, View(get))


def _check_reach(root: torch.Tensor, view: torch.Tensor) -> None:
    (first, last), (start, stop) = geometry.extent(root), geometry.extent(view)
    inside = start == stop or (first <= start and stop <= last and first % view.element_size() == 0)
    if inside and start != stop and not geometry.is_dense(root):
        inside = geometry.is_static(root) and geometry.is_static(view) and root.dtype == view.dtype
        inside = inside and bool(torch.isin(_addresses(view), _addresses(root)).all())
    if not inside:
        raise Unsupported("it reads memory that lies outside the elements of the tensor that was passed or computed")


def _addresses(fake: torch.Tensor) -> torch.Tensor:
    (offset,) = geometry.at_example([fake.storage_offset()])
    return geometry.addresses(geometry.at_example(fake.shape), geometry.at_example(fake.stride()), offset)


def _in_memory_order(root: Alias, number: Number) -> Alias:
    order = geometry.memory_order(root.fake)
    sizes = [number(root.fake.shape[axis]) for axis in order]

    def put(_: Value, flat: Value) -> Value:
        return permute(reshape(flat, sizes), sorted(range(len(order)), key=order.__getitem__))

    get = functools.partial(on_parts, lambda whole: flatten(permute(whole, order)))
    return root.viewed(root.fake, View(get, functools.partial(on_parts, put)))


def _with_gaps(root: Alias) -> Alias:
    """The memory of a tensor that skips or repeats places; what lies in the gaps is never read."""
    first, last = geometry.extent(root.fake)
    length = (last - first) // root.fake.element_size()
    places = strided_addresses(geometry.at_example(root.fake.shape), geometry.at_example(root.fake.stride()), 0)
    get = functools.partial(on_parts, lambda whole: put_elements(full([length], 0, whole.dtype), places, whole))
    put = functools.partial(on_parts, lambda _, flat: op.Gather(flat, places))
    return root.viewed(root.fake, View(get, put))


def _read_as(memory: Alias, fake: torch.Tensor) -> Alias:
    """Flat memory with the dtype, and the lazy conjugation or negation, of another tensor."""
    stored = memory.fake
    if geometry.same_reading(stored, fake):
        return memory

    def convert(flat: Tensor, source: torch.Tensor, destination: torch.Tensor) -> Tensor:
        return _signed(view_dtype(_signed(flat, source), from_torch(destination.dtype)), destination)

    view = View(lambda flat: convert(flat, stored, fake), lambda _, flat: convert(flat, fake, stored), True)
    return memory.viewed(fake, view)


def _signed(flat: Tensor, fake: torch.Tensor) -> Tensor:
    flat = flat.conj() if fake.is_conj() and isinstance(flat, Complex) else flat
    return -flat if fake.is_neg() else flat
