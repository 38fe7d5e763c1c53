"""Traceable equivalents of the functions that would fix a dynamic size before, or instead of, being recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from exporter.capture.symbols import SYMBOLIC
from exporter.capture.torch_hooks import record_call
from exporter.torch_internals import check, example_size
from onnx_ops.core.arguments import bind, leaves, map_leaves, unbind

aten = torch.ops.aten


def _is_dynamic(arguments: Any) -> bool:
    return any(isinstance(leaf, SYMBOLIC) for leaf in leaves(arguments))


def _taking_sizes(target: Any, last_axes: Callable[..., Sequence[Any]], **defaults: Any) -> Callable[..., Any]:
    """For an op whose schema says `int` where it means a size. The lowerings take dynamic ones all the same."""

    def traceable(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not _is_dynamic([args, kwargs]) or "out" in kwargs:
            return function(*args, **kwargs)
        fixed_args, fixed_kwargs = map_leaves(lambda leaf: 2 if isinstance(leaf, SYMBOLIC) else leaf, [args, kwargs])
        sample, named = function(*fixed_args, **fixed_kwargs), bind(target, args, defaults | kwargs)
        sizes = last_axes(**named)
        return record_call(target, *unbind(target, named), sample.new_empty((*sample.shape[: -len(sizes)], *sizes)))

    return traceable


def _window(target: Any, **defaults: float) -> Callable[..., Any]:
    return _taking_sizes(target, lambda window_length, **_: [window_length], periodic=True, **defaults)


def _lower_triangle(row: Any, col: Any, offset: Any, **_: Any) -> Any:
    """The number of its elements."""

    def stairs(rows: Any) -> Any:
        rising = torch.sym_min(rows := torch.sym_max(rows, 0), col)
        return rising * (rising + 1) // 2 + (rows - rising) * col

    return stairs(row + offset) - stairs(offset)


def _adaptive_max_pool(
    target: Any, function: Callable[..., Any], input: torch.Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    rank = int(target.__name__.partition("pool")[2][0])
    given = output_size if isinstance(output_size, (list, tuple)) else [output_size] * rank
    sizes = [input.shape[axis] if size is None else size for axis, size in enumerate(given, start=-rank)]
    if not _is_dynamic(sizes):
        return function(input, output_size, return_indices=return_indices)
    results = tuple(input.new_empty((*input.shape[:-rank], *sizes), dtype=dtype) for dtype in (None, torch.int64))
    return record_call(target, (input, sizes), {}, results)[slice(None) if return_indices else 0]


def _one_hot(function: Callable[..., Any], input: torch.Tensor, num_classes: Any = -1) -> torch.Tensor:
    if not _is_dynamic(num_classes):
        return function(input, num_classes)
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


def _as_tensor(function: Callable[..., Any], data: Any, dtype: Any = None, device: Any = None) -> torch.Tensor:
    return _from_numbers(data, dtype, device) if _is_dynamic(data) else function(data, dtype=dtype, device=device)


def _new_tensor(function: Callable[..., Any], self: torch.Tensor, data: Any, **options: Any) -> torch.Tensor:
    if not _is_dynamic(data):
        return function(self, data, **options)
    return _from_numbers(data, options.get("dtype") or self.dtype, options.get("device") or self.device)


def _from_numbers(data: Any, dtype: torch.dtype | None, device: Any) -> torch.Tensor:
    if isinstance(data, (list, tuple)):
        return torch.stack([_from_numbers(item, dtype, device) for item in data])
    return (
        data.to(device, dtype) if isinstance(data, torch.Tensor) else torch.full((), data, dtype=dtype, device=device)
    )


def _unravel_index(function: Callable[..., Any], indices: torch.Tensor, shape: Any) -> tuple[torch.Tensor, ...]:
    if not _is_dynamic(shape):
        return function(indices, shape)
    coordinates, rest = [], indices.long()
    for size in reversed(list(leaves(shape))):
        coordinates.append(rest % size)
        rest = rest // size
    return tuple(reversed(coordinates))


def _fill_diagonal(function: Callable[..., Any], self: torch.Tensor, fill_value: Any, wrap: bool = False) -> Any:
    if wrap or self.ndim != 2:
        return function(self, fill_value, wrap)
    self.diagonal().fill_(fill_value)
    return self


def _with_tensor_lists(self: torch.Tensor, index: Any) -> Any:
    """A list of sizes in an index, as in `x[[0, n - 1]]`, would be read as plain numbers."""
    if isinstance(index, tuple):
        return tuple(_with_tensor_lists(self, item) for item in index)
    is_list_of_sizes = isinstance(index, list) and all(type(item) in (int, torch.SymInt) for item in index)
    return _from_numbers(index, torch.int64, self.device) if is_list_of_sizes and _is_dynamic(index) else index


def _attention(function: Callable[..., Any], *args: Any, scale: Any = None, **kwargs: Any) -> torch.Tensor:
    if _is_dynamic(scale) and args:
        return function(args[0] * scale, *args[1:], scale=1.0, **kwargs)
    return function(*args, scale=scale, **kwargs)


def _set_item(function: Callable[..., Any], self: torch.Tensor, index: Any, value: Any) -> Any:
    """PyTorch's version needs the value of a bound that comes from a tensor, as in `cache[at : at + 4] = new`."""
    items = list(index) if isinstance(index, tuple) else [index]
    bounds = [bound for item in items if isinstance(item, slice) for bound in (item.start, item.stop)]
    is_basic = all(item is None or item is ... or type(item) in (slice, int, torch.SymInt) for item in items)
    if not is_basic or not any(map(_comes_from_data, bounds)):
        return function(self, _with_tensor_lists(self, index), value)
    view, axis = self, 0
    for item in items:
        if isinstance(item, slice):
            numbers = (n.item() if isinstance(n, torch.Tensor) else n for n in (item.start, item.stop, item.step or 1))
            view, axis = aten.slice(view, axis, *numbers), axis + 1
        elif item is ...:
            axis += self.ndim - sum(other is not None and other is not ... for other in items)
        else:
            view, axis = (view.unsqueeze(axis), axis + 1) if item is None else (view.select(axis, item), axis)
    if not isinstance(value, torch.Tensor):
        return view.fill_(value)
    for length, given in zip(reversed(view.shape), reversed(value.shape), strict=False):
        if _comes_from_data(length) and example_size(given) not in (None, 1):
            check(length == given)  # torch 2.11 does not conclude it
    return view.copy_(value.view(value.shape[value.ndim - view.ndim :]) if value.ndim > view.ndim else value)


def _comes_from_data(number: Any) -> bool:
    return isinstance(number, torch.Tensor) or (isinstance(number, torch.SymInt) and example_size(number) is None)


# Each is called with the function that it stands in for, and then that function's arguments.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.linspace: _taking_sizes(aten.linspace.default, lambda steps, **_: [steps]),
    torch.logspace: _taking_sizes(aten.logspace.default, lambda steps, **_: [steps]),
    torch.fft.fftfreq: _taking_sizes(aten.fft_fftfreq.default, lambda n, **_: [n]),
    torch.fft.rfftfreq: _taking_sizes(aten.fft_rfftfreq.default, lambda n, **_: [n // 2 + 1]),
    torch.tril_indices: _taking_sizes(aten.tril_indices.default, lambda **named: [_lower_triangle(**named)]),
    torch.triu_indices: _taking_sizes(
        aten.triu_indices.default, lambda row, col, offset, **_: [_lower_triangle(col, row, -offset)]
    ),
    torch.bartlett_window: _window(aten.bartlett_window.periodic),
    torch.blackman_window: _window(aten.blackman_window.periodic),
    torch.hamming_window: _window(aten.hamming_window.periodic_alpha_beta, alpha=0.54, beta=0.46),
    torch.hann_window: _window(aten.hann_window.periodic),
    torch.kaiser_window: _window(aten.kaiser_window.beta, beta=12.0),
    **dict.fromkeys((torch.istft, torch.Tensor.istft), _taking_sizes(aten.istft.default, lambda length, **_: [length])),
    **{
        getattr(F, name + suffix): functools.partial(_adaptive_max_pool, getattr(aten, name).default)
        for name in ("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
        for suffix in ("", "_with_indices")
    },
    F.one_hot: _one_hot,
    F.scaled_dot_product_attention: _attention,
    torch.as_tensor: _as_tensor,
    torch.unravel_index: _unravel_index,
    torch.Tensor.__getitem__: lambda function, self, index: function(self, _with_tensor_lists(self, index)),
    torch.Tensor.__setitem__: _set_item,
    torch.Tensor.new_tensor: _new_tensor,
    torch.Tensor.fill_diagonal_: _fill_diagonal,
}
