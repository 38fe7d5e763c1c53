"""Python's own functions need plain numbers. Converted code calls these versions, which pass symbols through."""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from exporter.capture.control_flow.branches import condition_of
from exporter.capture.control_flow.containers import holds_symbol, item
from exporter.capture.control_flow.loops import as_tensor_list, dynamic_sequence, for_loop
from exporter.capture.control_flow.sequences import DynamicSequence, TensorList
from exporter.capture.overrides.arrays import tensor_of
from exporter.capture.symbolic import SYMBOLIC, expect, unwrapped
from exporter.capture.tracer import active, current_tracer
from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.symbols import maximum, minimum

Function = Callable[..., Any]
_CACHED = type(functools.cache(len))


def callee(function: Any) -> Any:
    if (tracer := active.get()) is None:
        return function
    if isinstance(function, types.BuiltinFunctionType) and function in tracer.overrides:
        return functools.partial(tracer.overrides[function], function)  # the function mode may be off here
    if isinstance(function, _CACHED):
        return functools.partial(_uncached_on_symbols, function)
    return _VERSIONS.get(id(function), function)


def _uncached_on_symbols(function: Any, *args: Any, **kwargs: Any) -> Any:
    return (function.__wrapped__ if holds_symbol([*args, *kwargs.values()]) else function)(*args, **kwargs)


def _number(value: Any) -> Any:
    return unwrapped(value.item() if isinstance(tensor_of(value), (torch.Tensor, np.generic)) else value)


def _on_numbers(plain: Function, symbolic: Function, *, reads_tensors: bool = True) -> Function:
    def version(*args: Any, **kwargs: Any) -> Any:
        kinds = (*SYMBOLIC, torch.Tensor) if reads_tensors else SYMBOLIC
        if kwargs or not any(isinstance(tensor_of(arg), kinds) for arg in args):
            return plain(*args, **kwargs)
        numbers = list(map(_number, args))
        is_symbolic = any(isinstance(number, Expr) for number in numbers)
        return current_tracer().wrapped(symbolic(*numbers)) if is_symbolic else plain(*numbers)

    return version


def _log(number: Any, base: Any = None) -> Any:
    natural = ex.call("log", number)
    return natural if base is None else ex.call("truediv", natural, ex.call("log", base))


def _len(sized: Any) -> Any:
    if isinstance(tensor_of(sized), torch.Tensor) and sized.ndim:
        return sized.shape[0]
    return sized.length if isinstance(sized, DynamicSequence) else len(sized)


def _bool(value: Any = False) -> Any:
    return current_tracer().wrapped(condition_of(value))


def _extreme(plain: Function, symbolic: Function, of_tensors: Function) -> Function:
    def version(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (sequence := dynamic_sequence(args[0])) is not None:
            items = as_tensor_list(sequence)
            extreme = (torch.amax if plain is max else torch.amin)(items.joined(0, stack=True), 0)
            return extreme if items.holds is torch.Tensor else extreme.item()
        values = list(args[0]) if len(args) == 1 else list(args)
        if kwargs or not any(isinstance(value, (torch.Tensor, *SYMBOLIC)) for value in values):
            return plain(values, **kwargs)
        if all(isinstance(value, torch.Tensor) for value in values):
            return functools.reduce(of_tensors, values)
        numbers = list(map(_number, values))
        if float in map(ex.kind_of, numbers):
            numbers = list(map(ex.to_float, numbers))
        return current_tracer().wrapped(functools.reduce(symbolic, numbers))

    return version


def _sum(iterable: Any, start: Any = 0) -> Any:
    total = start

    def add(item: Any) -> None:
        nonlocal total
        total = total + (torch.sym_ite(item, 1, 0) if isinstance(item, torch.SymBool) else item)

    if dynamic_sequence(iterable) is None and not isinstance(iterable, (list, tuple)):
        return sum(iterable, start)
    for_loop(None, iterable, add)
    return total


def _quantifier(stops_at: bool) -> Function:
    def version(iterable: Any) -> Any:
        found: Any = False

        def look(item: Any) -> None:
            nonlocal found
            condition = condition_of(item)
            found = current_tracer().wrapped(
                ex.either(unwrapped(found), condition if stops_at else ex.negate(condition))
            )

        for_loop(None, iterable, look, lambda: [found is True])
        return found if stops_at else torch.sym_not(found)

    return version


def _range(*args: Any) -> Any:
    numbers = list(map(_number, args))
    if not any(isinstance(number, Expr) for number in numbers):
        return range(*numbers)
    start, stop, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if float in map(ex.kind_of, numbers):
        raise TypeError("'float' object cannot be interpreted as an integer")
    expect(ex.truth(step), "range() arg 3 must not be zero")
    wrapped = current_tracer().wrapped
    count = maximum(-((start - stop) // step), 0)
    return DynamicSequence(wrapped(count), lambda index: wrapped(start + unwrapped(index) * step))


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (sequence := dynamic_sequence(iterable)) is None:
        return enumerate(iterable, start)
    return DynamicSequence(sequence.length, lambda index: (start + index, sequence.item(index)))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    sequences = list(map(dynamic_sequence, iterables))
    if all(sequence is None for sequence in sequences):
        return zip(*iterables, strict=strict)
    whole = [
        list(given) if sequence is None else sequence for given, sequence in zip(iterables, sequences, strict=True)
    ]
    length = functools.reduce(minimum, (unwrapped(_len(one)) for one in whole))
    return DynamicSequence(current_tracer().wrapped(length), lambda index: tuple(item(one, index) for one in whole))


def _reversed(sequence: Any) -> Any:
    dynamic = dynamic_sequence(sequence)
    return reversed(sequence if dynamic is None else dynamic)


def _collection(plain: type) -> Function:
    def version(*args: Any) -> Any:
        if not args or (sequence := dynamic_sequence(args[0])) is None:
            return plain(*args)
        return args[0].copy() if isinstance(args[0], TensorList) else sequence

    return version


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or (isinstance(value, SYMBOLIC) and issubclass(value.node.pytype, kinds))


_MATH: dict[Function, Function] = {
    **{getattr(math, name): functools.partial(ex.call, name) for name in ex.MATH},
    **{getattr(math, name): functools.partial(ex.rounded, name) for name in ("floor", "ceil", "trunc")},
    math.log: _log,
    math.pow: functools.partial(ex.call, "float_pow"),
    math.isqrt: lambda number: ex.rounded("floor", ex.call("sqrt", number)),
    math.fabs: lambda number: ex.call("abs", ex.to_float(number)),
    math.isnan: lambda number: ex.negate(ex.equal(number, number)),
    math.isinf: lambda number: ex.equal(ex.call("abs", ex.to_float(number)), math.inf),
    math.isfinite: lambda number: ex.less(ex.call("abs", ex.to_float(number)), math.inf),
}
_NUMPY: dict[Function, Function] = {
    **{getattr(np, name): functools.partial(ex.call, name) for name in ("sqrt", "exp", "log", "log2", "log10")},
    np.floor: lambda number: ex.to_float(ex.rounded("floor", number)),
    np.ceil: lambda number: ex.to_float(ex.rounded("ceil", number)),
    np.round: lambda number: ex.to_float(ex.rounded("round", number)),
    np.maximum: maximum,
    np.minimum: minimum,
}
_BY_FUNCTION: dict[Function, Function] = {
    **{plain: _on_numbers(plain, symbolic) for plain, symbolic in _MATH.items()},
    **{plain: _on_numbers(plain, symbolic, reads_tensors=False) for plain, symbolic in _NUMPY.items()},
    int: _on_numbers(int, functools.partial(ex.rounded, "trunc")),
    float: _on_numbers(float, ex.to_float),
    divmod: lambda dividend, divisor: (dividend // divisor, dividend % divisor),
    len: _len,
    max: _extreme(max, maximum, lambda first, second: torch.where(second > first, second, first)),
    min: _extreme(min, minimum, lambda first, second: torch.where(second < first, second, first)),
    bool: _bool,
    sum: _sum,
    any: _quantifier(True),
    all: _quantifier(False),
    range: _range,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    list: _collection(list),
    tuple: _collection(tuple),
    isinstance: _isinstance,
}
_VERSIONS = {id(plain): version for plain, version in _BY_FUNCTION.items()}


def _shadow(plain: Any) -> Any:
    def version(*args: Any, **kwargs: Any) -> Any:
        return callee(plain)(*args, **kwargs)

    if not isinstance(plain, type):
        return version

    class LikePlain(type):
        __call__ = staticmethod(version)
        __instancecheck__ = staticmethod(lambda instance: isinstance(instance, plain))
        __subclasscheck__ = staticmethod(lambda kind: issubclass(kind, plain))

    return LikePlain(plain.__name__, (plain,), {})


@contextlib.contextmanager
def shadows(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[None]:
    """Code without source cannot be rewritten, but its module can have these versions as globals for a while."""
    plain = (len, min, max) if "type" in code.co_names else (len, min, max, int, float)
    added = {
        one.__name__: _shadow(one) for one in plain if one.__name__ in code.co_names and one.__name__ not in namespace
    }
    used = {name: namespace[name] for name in code.co_names if name in namespace}
    replaced = {name: value for name, value in used.items() if any(value is known for known in (math, *_MATH))}
    module = types.SimpleNamespace(**vars(math) | {function.__name__: _shadow(function) for function in _MATH})
    namespace.update(added, **{name: module if value is math else _shadow(value) for name, value in replaced.items()})
    try:
        yield
    finally:
        namespace.update(replaced)
        for name in added:
            del namespace[name]
