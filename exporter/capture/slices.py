"""`x[:4]` on a dynamic axis has the size `min(4, n)`. PyTorch would assume `n >= 4`, or else `n < 4`."""

from __future__ import annotations

from typing import Any

import torch

from exporter.capture.torch_hooks import fake_over, with_usual_kernel
from exporter.torch_internals import FakeTensor, example_size, statically_known_true

_PAST_ANY_AXIS = 2**62


def exact_slice(self: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> torch.Tensor:
    is_plain = type(self) is FakeTensor and self.ndim and not (self.is_conj() or self.is_neg() or self.requires_grad)
    is_fixed = all(isinstance(bound, int | None) for bound in (start, end, step)) and step > 0
    if not is_plain or not is_fixed or isinstance(length := self.shape[dim], int) or example_size(length) is None:
        return with_usual_kernel(torch.ops.aten.slice.Tensor, self, dim, start, end, step)
    start, end = start or 0, _PAST_ANY_AXIS if end is None else end
    first = _place(start, length)
    if start < 0 and end >= _PAST_ANY_AXIS:
        span = _place(-start, length)
    elif start >= 0 > end:  # in one form with the others, so that `x[1:-1]` and `x[2:]` have the same size
        span = _not_negative(length + end - start)
    else:
        span = _not_negative(_place(end, length) - (start if start >= 0 else first))
    sizes, strides = list(self.shape), list(self.stride())
    offset = self.storage_offset() + first * strides[dim]
    sizes[dim], strides[dim] = (span + (step - 1)) // step if step > 1 else span, strides[dim] * step
    with self.fake_mode.shape_env.suppress_guards():
        return fake_over(self.fake_mode, self, sizes, strides, offset, self.device)


def _place(bound: int, length: Any) -> Any:
    if bound < 0:
        return _not_negative(length + bound)
    if bound >= _PAST_ANY_AXIS:
        return length
    return bound if not bound or _is_never_negative(length - bound) else torch.sym_min(length, bound)


def _not_negative(number: Any) -> Any:
    return number if _is_never_negative(number) else torch.sym_max(number, 0)


def _is_never_negative(number: Any) -> bool:
    """Also where an axis has size 1, which PyTorch's own reasoning leaves out."""
    if isinstance(number, int) or not statically_known_true(number >= 0):
        return statically_known_true(number >= 0)
    expression, ranges = number.node.expr, number.node.shape_env.var_to_range
    least = {symbol: 1 if ranges[symbol].lower == 2 else ranges[symbol].lower for symbol in expression.free_symbols}
    return bool(expression.xreplace(least) >= 0)
