"""Functions whose schemas or C++ code take a size only as a plain int."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exporter.capture.control_flow.branches import choose
from exporter.capture.overrides.data import is_dynamic
from exporter.capture.overrides.signatures import Function, Overrides, ToTensor, ToTensors
from exporter.capture.sources import EXPORTER, TORCH, model_frames
from exporter.capture.symbolic import unwrapped
from exporter.capture.traced import Traced
from exporter.capture.tracer import current_tracer
from exporter.program import expressions as ex
from exporter.program.symbols import decide, sample
from exporter.program.tensors import dense_strides
from exporter.torch_internals import UPSAMPLERS
from onnx_ops.core.arguments import bind, leaves, map_leaves, unbind
from onnx_ops.torch_internals import OpOverload

aten = torch.ops.aten


def _record(
    target: OpOverload, args: object, kwargs: object, like: Tensor, shape: Iterable[object], *dtypes: torch.dtype | None
) -> Any:
    """A call that PyTorch's dispatcher would not take, with a result of this shape for each dtype."""
    tracer = current_tracer()
    results = tuple(tracer.variable(like).new(map(tracer.operand, shape), dtype) for dtype in dtypes or [None])
    operands, named = map_leaves(tracer.operand, [args, kwargs])
    tracer.emit(target, operands, named, results if dtypes else results[0])
    return tuple(map(tracer.wrapped, results)) if dtypes else tracer.wrapped(results[0])


def _taking_sizes(target: OpOverload, last_axes: Callable[..., Sequence[object]], **defaults: object) -> Function:
    """For an op whose schema says `int` where it means a size. The lowerings take dynamic ones all the same."""

    def traceable(function: ToTensor, *args: object, **kwargs: object) -> Tensor:
        if not is_dynamic([args, kwargs]) or "out" in kwargs:
            return function(*args, **kwargs)
        fixed_args, fixed_kwargs = map_leaves(_fixed, [args, kwargs])
        like, named = function(*fixed_args, **fixed_kwargs), bind(target, args, defaults | kwargs)
        sizes = last_axes(**named)
        return _record(target, *unbind(target, named), like, (*like.shape[: -len(sizes)], *sizes))

    return traceable


def _fixed(leaf: object) -> object:
    return type(sample(unwrapped(leaf)))(2) if is_dynamic(leaf) else leaf


def _window(target: OpOverload, **defaults: float) -> Function:
    return _taking_sizes(target, lambda window_length, **_: [window_length], periodic=True, **defaults)


def _lower_triangle(row: int, col: int, offset: int, **_: object) -> int:
    """The number of its elements."""

    def stairs(rows: Any) -> Any:
        rising = torch.sym_min(rows := torch.sym_max(rows, 0), col)
        return rising * (rising + 1) // 2 + (rows - rising) * col

    return stairs(row + offset) - stairs(offset)


def _adaptive_max_pool(
    target: OpOverload, function: Function, input: Tensor, output_size: object, return_indices: bool = False
) -> object:
    rank = int(target.__name__.partition("pool")[2][0])
    given = output_size if isinstance(output_size, (list, tuple)) else [output_size] * rank
    sizes = [input.shape[axis] if size is None else size for axis, size in enumerate(given, start=-rank)]
    if not is_dynamic(sizes):
        return function(input, output_size, return_indices=return_indices)
    results = _record(target, (input, sizes), {}, input, (*input.shape[:-rank], *sizes), None, torch.int64)
    return results if return_indices else results[0]


def _upsample(target: OpOverload, function: ToTensor, input: Tensor, *args: Any, **kwargs: object) -> Tensor:
    if kwargs or len(args) < 2 or args[0] is not None or not is_dynamic(args[-1]):
        return function(input, *args, **kwargs)
    sizes = [torch.sym_int(length * factor) for length, factor in zip(input.shape[2:], args[-1], strict=True)]
    return _record(target, (input, *args), {}, input, (*input.shape[:2], *sizes))


def _one_hot(function: ToTensor, input: Tensor, num_classes: int = -1) -> Tensor:
    if not is_dynamic(num_classes):
        return function(input, num_classes)
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


def _unravel_index(function: ToTensors, indices: Tensor, shape: int | Sequence[int]) -> Sequence[Tensor]:
    if not is_dynamic(shape):
        return function(indices, shape)
    coordinates, rest = [], indices.long()
    for size in reversed(list(leaves(shape))):
        coordinates.append(rest % size)
        rest = rest // size
    return tuple(reversed(coordinates))


def _fill_diagonal(function: ToTensor, self: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    if wrap or self.ndim != 2:
        return function(self, fill_value, wrap)
    self.diagonal().fill_(fill_value)
    return self


def unfold(function: ToTensor, self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not is_dynamic([size, step]):
        return function(self, dimension, size, step)
    shape, strides = [*self.shape, size], [*self.stride(), self.stride(dimension)]
    axis = dimension % self.ndim
    if not current_tracer().conditions.passes(unwrapped(size <= shape[axis]), stands_in=True):
        raise RuntimeError("the window of unfold() is longer than the axis")
    shape[axis], strides[axis] = (shape[axis] - size) // step + 1, strides[axis] * step
    return self.as_strided(shape, strides)


def _attention(function: ToTensor, *args: Tensor, scale: Any = None, **kwargs: object) -> Tensor:
    if is_dynamic(kwargs.get("is_causal")):
        calls = (
            functools.partial(_attention, function, *args, scale=scale, **kwargs | {"is_causal": flag})
            for flag in (True, False)
        )
        return choose(None, kwargs["is_causal"], *calls)
    if is_dynamic(scale) and args:
        return function(args[0] * scale, *args[1:], scale=1.0, **kwargs)
    return function(*args, scale=scale, **kwargs)


def _equal(_: object, input: Tensor, other: Tensor) -> object:
    """Compares the part that both have, so that nothing depends on whether their sizes agree."""
    pairs = list(zip(input.shape, other.shape, strict=False))
    agree = ex.both(input.ndim == other.ndim, *(ex.equal(*map(unwrapped, pair)) for pair in pairs))
    if (known := decide(agree)) is False:
        return False
    for axis, pair in enumerate(() if known else pairs):
        input, other = (tensor.narrow(axis, 0, torch.sym_min(*pair)) for tensor in (input, other))
    return current_tracer().wrapped(ex.both(known or agree, unwrapped((input == other).all().item())))


def _elementwise_loss(function: ToTensor, input: Tensor, target: Tensor, *args: object, **kwargs: object) -> Tensor:
    """It compares the two shapes only to warn that they broadcast."""
    if is_dynamic([input.shape, target.shape]) and not current_tracer().plan.differentiates:
        input, target = torch.broadcast_tensors(input, target)
    return function(input, target, *args, **kwargs)


def _is_for_pytorch() -> bool:
    files = (frame.f_code.co_filename for frame in model_frames())
    return next((file for file in files if not file.startswith(EXPORTER)), TORCH).startswith(TORCH)


def _check_layout(tensor: Tensor, *, with_offset: bool = False) -> None:
    tracer = current_tracer()
    storage = tensor.variable.storage if isinstance(tensor, Traced) else None
    if storage and (site := tracer.sites.get(storage)) and (with_offset or not storage.is_layout_known):
        tracer.give_up(site, "its paths lay out a tensor differently, and the code then asks how")


def _of_layout(function: Function, self: Tensor, *args: object, **kwargs: object) -> object:
    if current_tracer().sites and not _is_for_pytorch():
        _check_layout(self, with_offset=function is Tensor.storage_offset)
    return function(self, *args, **kwargs)


def _is_contiguous(function: Function, self: Tensor, memory_format: torch.memory_format | None = None) -> object:
    """Exact at every size. But PyTorch asks only to spare a copy, and a branch would cost more."""
    is_plain = memory_format in (None, torch.contiguous_format)
    is_channels_last = (memory_format, self.ndim) in ((torch.channels_last, 4), (torch.channels_last_3d, 5))
    if _is_for_pytorch() or not (is_plain or is_channels_last):
        return function(self, memory_format=memory_format or torch.contiguous_format)
    _check_layout(self)
    shape, strides = (list(map(unwrapped, numbers)) for numbers in (self.shape, self.stride()))
    dense = dense_strides(shape, None if is_plain else [0, *range(2, self.ndim), 1])
    in_place = map(ex.either, map(ex.equal, strides, dense), (ex.equal(size, 1) for size in shape))
    condition = ex.either(ex.both(*in_place), *(ex.equal(size, 0) for size in shape if is_plain))
    known = decide(condition)
    return current_tracer().wrapped(condition if known is None else known)


FUNCTIONS: Overrides = {
    Tensor.is_contiguous: _is_contiguous,
    **dict.fromkeys((Tensor.stride, Tensor.storage_offset), _of_layout),
    **dict.fromkeys((F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss), _elementwise_loss),
    **dict.fromkeys((torch.equal, Tensor.equal), _equal),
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
    **dict.fromkeys((torch.istft, Tensor.istft), _taking_sizes(aten.istft.default, lambda length, **_: [length])),
    **{
        getattr(F, name + suffix): functools.partial(_adaptive_max_pool, getattr(aten, name).default)
        for name in ("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
        for suffix in ("", "_with_indices")
    },
    **{function: functools.partial(_upsample, getattr(aten, name).vec) for name, function in UPSAMPLERS.items()},
    F.one_hot: _one_hot,
    F.scaled_dot_product_attention: _attention,
    torch.unravel_index: _unravel_index,
    Tensor.fill_diagonal_: _fill_diagonal,
    Tensor.unfold: unfold,
}
