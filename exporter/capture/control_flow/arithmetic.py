"""Versions of the functions on numbers in Python, `math` and NumPy that pass dynamic numbers through."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from exporter.capture.control_flow.branches import condition_of
from exporter.capture.control_flow.loops import while_loop
from exporter.capture.numbers import applied
from exporter.capture.overrides.arrays import tensor_of
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.capture.tracer import current_tracer
from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Number
from exporter.program.functions import MATH as ELEMENTARY
from exporter.program.symbols import choose, maximum, minimum

Function = Callable[..., Any]


def number_in(value: object) -> Number:
    held = tensor_of(value)
    return unwrapped(held.item() if isinstance(held, (torch.Tensor, np.generic)) else value)


def as_summand(value: object) -> object:
    """PyTorch would ask for the truth of a bool that is added or multiplied."""
    return current_tracer().wrapped(choose(unwrapped(value), 1, 0)) if isinstance(value, torch.SymBool) else value


def combined(name: str, *operands: object) -> object:
    """An operator on what may be a dynamic bool. With a tensor of bools, that stays one."""
    if any(isinstance(operand, torch.Tensor) and operand.dtype == torch.bool for operand in operands):
        return getattr(operator, name)(*(torch.full((), v) if isinstance(v, torch.SymBool) else v for v in operands))
    return getattr(operator, name)(*map(as_summand, operands))


def _on_numbers(plain: Function, symbolic: Function, *, reads_tensors: bool = True) -> Function:
    def version(*args: object, **kwargs: object) -> object:
        kinds = (*SYMBOLIC, torch.Tensor) if reads_tensors else SYMBOLIC
        if kwargs or not any(isinstance(tensor_of(arg), kinds) for arg in args):
            return plain(*args, **kwargs)
        numbers = list(map(number_in, args))
        is_symbolic = any(isinstance(number, Expr) for number in numbers)
        return current_tracer().wrapped(symbolic(*numbers)) if is_symbolic else plain(*numbers)

    return version


class _NumpyScalar:
    """The methods that a dynamic number has because NumPy computed it."""

    def item(self) -> Any:
        return current_tracer().wrapped(unwrapped(self))

    def astype(self, dtype: npt.DTypeLike) -> object:
        kind = np.dtype(dtype)
        if kind not in (np.int32, np.int64, np.float64):
            raise TypeError(f"a dynamic number can become an int32, an int64 or a float64, but not a {kind}")
        number = ex.to_float(unwrapped(self)) if kind.kind == "f" else ex.rounded("trunc", unwrapped(self))
        return _as_numpy(current_tracer().wrapped(number))


_NUMPY_KINDS = {kind: type(kind.__name__, (_NumpyScalar, kind), {}) for kind in (torch.SymInt, torch.SymFloat)}


def _as_numpy(number: Any) -> object:
    return _NUMPY_KINDS[type(number)](number.node) if type(number) in _NUMPY_KINDS else number


def _in_numpy(plain: Function, symbolic: Function) -> Function:
    version = _on_numbers(plain, symbolic, reads_tensors=False)
    return lambda *args, **kwargs: _as_numpy(version(*args, **kwargs))


def _log(number: Number, base: Number | None = None) -> Number:
    natural = applied("log", number)
    return natural if base is None else applied("truediv", natural, applied("log", base))


def _gcd(*numbers: Number) -> Number:
    def of_two(first: int, second: int) -> int:
        def step() -> None:
            nonlocal first, second
            first, second = second, current_tracer().wrapped(ex.remainder(unwrapped(first), unwrapped(second)))

        while_loop(None, lambda: second != 0, step)
        return first

    divisor = functools.reduce(of_two, map(current_tracer().wrapped, numbers))
    return unwrapped(abs(divisor))


def _bit_length(number: Number) -> Number:
    """From a logarithm that may be one too high."""
    size = ex.call("abs", ex.add(number, 0))
    estimate = minimum(ex.rounded("floor", ex.call("log2", maximum(size, 1))), 62)
    return estimate + ex.where(ex.less(size, ex.power(2, estimate)), 0, 1)


def _integer_root(number: Number) -> Number:
    estimate = ex.rounded("round", applied("sqrt", number))
    return estimate - ex.where(ex.less(number, estimate * estimate), 1, 0)


def _binomial(total: Number, chosen: Number) -> Number:
    count = int(current_tracer().wrapped(chosen))
    if not current_tracer().conditions.passes(ex.both(count >= 0, ex.at_most(0, total)), stands_in=True):
        raise ValueError("comb() takes no negative number")
    return ex.floor_divide(ex.product(ex.subtract(total, taken) for taken in range(count)), math.factorial(count))


def inverted(value: torch.Tensor | torch.SymInt | torch.SymBool) -> object:
    """`~value`. On a dynamic bool it is as on Python's."""
    return (
        current_tracer().wrapped(ex.subtract(-1, unwrapped(value)))
        if isinstance(value, (torch.SymInt, torch.SymBool))
        else ~value
    )


def _is_nan(number: Number) -> Condition:
    return ex.negate(ex.equal(number, number))


def _magnitude(number: Number) -> Number:
    return ex.call("abs", ex.to_float(number))


def _is_close(first: object, second: object, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> object:
    a, b, relative, absolute = (ex.to_float(number_in(number)) for number in (first, second, rel_tol, abs_tol))
    gap = _magnitude(ex.subtract(a, b))
    limits = (*(_magnitude(ex.multiply(relative, number)) for number in (a, b)), absolute)
    is_near = ex.both(ex.less(gap, math.inf), ex.either(*(ex.at_most(gap, limit) for limit in limits)))
    return current_tracer().wrapped(ex.either(ex.equal(a, b), is_near))


def _with_sign(number: Number, sign: Number) -> Number:
    is_negative = ex.less(sign, 0)
    if isinstance(sign, Expr) and sign.kind is float:  # -0.0 has a sign too
        is_negative = ex.either(is_negative, ex.less(ex.call("truediv", 1.0, sign), 0.0))
    return ex.multiply(_magnitude(number), ex.where(is_negative, -1.0, 1.0))


def _spreading_nan(extreme: Function) -> Function:
    return lambda first, second: ex.where(_is_nan(second), second, extreme(first, second))


def _isinstance(value: object, kinds: type | tuple[type, ...]) -> bool:
    return isinstance(value, kinds) or (isinstance(value, SYMBOLIC) and issubclass(value.node.pytype, kinds))


MATH: dict[Function, Function] = {
    **{
        getattr(math, name): functools.partial(applied, name)
        for name in (*ELEMENTARY, "fmod", "atan2", "floor", "ceil", "trunc")
    },
    math.log: _log,
    math.pow: functools.partial(applied, "float_pow"),
    math.copysign: _with_sign,
    math.degrees: lambda angle: ex.multiply(angle, 180 / math.pi),
    math.radians: lambda angle: ex.multiply(angle, math.pi / 180),
    math.comb: _binomial,
    math.gcd: _gcd,
    math.lcm: lambda first, second: ex.call("abs", first * second) // maximum(_gcd(first, second), 1),
    math.isqrt: _integer_root,
    math.fabs: _magnitude,
    math.isnan: _is_nan,
    math.isinf: lambda number: ex.equal(_magnitude(number), math.inf),
    math.isfinite: lambda number: ex.less(_magnitude(number), math.inf),
}
_NUMPY: dict[Function, Function] = {
    **{getattr(np, name): functools.partial(ex.call, name) for name in ("sqrt", "exp", "log", "log2", "log10")},
    np.floor: lambda number: ex.to_float(ex.rounded("floor", number)),
    np.ceil: lambda number: ex.to_float(ex.rounded("ceil", number)),
    np.round: lambda number: ex.to_float(ex.rounded("round", number)),
    np.maximum: _spreading_nan(maximum),
    np.minimum: _spreading_nan(minimum),
}
ARITHMETIC: dict[Function, Function] = {
    **{plain: _on_numbers(plain, symbolic) for plain, symbolic in MATH.items()},
    **{plain: _in_numpy(plain, symbolic) for plain, symbolic in _NUMPY.items()},
    int: _on_numbers(int, functools.partial(applied, "trunc")),
    float: _on_numbers(float, ex.to_float),
    math.isclose: _is_close,
    bool: lambda value=False: current_tracer().wrapped(condition_of(value)),
    divmod: lambda dividend, divisor: (dividend // divisor, dividend % divisor),
    isinstance: _isinstance,
}
bit_length = _on_numbers(int.bit_length, _bit_length)
