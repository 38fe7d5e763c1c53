"""Python's own functions need plain numbers. Converted code calls these versions, which pass symbols through."""

from __future__ import annotations

import builtins
import functools
import math
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from exporter.capture.control_flow.arithmetic import ARITHMETIC, MATH, bit_length
from exporter.capture.control_flow.containers import METHODS, holds_symbol
from exporter.capture.control_flow.iteration import ITERATION
from exporter.capture.control_flow.one_sided import OneSided
from exporter.capture.overrides.arrays import as_operands, numpy_version
from exporter.capture.overrides.constructors import legacy_constructor
from exporter.capture.tracer import active

_ABSENT = object()
_CACHED = type(functools.cache(len))


def callee(function: Any) -> Any:
    if (tracer := active.get()) is None:
        return function
    if (isinstance(function, types.BuiltinFunctionType) or function is pad_sequence) and function in tracer.overrides:
        return functools.partial(tracer.overrides[function], function)  # the function mode may be off here
    if isinstance(function, types.BuiltinMethodType) and (type(function.__self__), function.__name__) in METHODS:
        return functools.partial(METHODS[type(function.__self__), function.__name__], function.__self__)
    if isinstance(function, types.MethodType) and function.__func__ is getattr(torch.SymInt, "bit_length", None):
        return functools.partial(bit_length, function.__self__)
    if constructor := legacy_constructor(function):
        return constructor
    if tracer.has_arrays and _is_native(function):  # which would make plain ints of the scalars among its sizes
        return lambda *args, **kwargs: function(*as_operands(args), **as_operands(kwargs))
    if isinstance(function, _CACHED):
        return functools.partial(_uncached_on_symbols, function)
    return _VERSIONS.get(id(function)) or numpy_version(function) or function


def _is_native(function: object) -> bool:
    if not isinstance(function, types.BuiltinFunctionType) or function.__name__ == "from_numpy":
        return False
    return function.__module__ == "torch" or isinstance(function.__self__, torch.Tensor)


def _uncached_on_symbols(function: Any, *args: object, **kwargs: object) -> object:
    return (function.__wrapped__ if holds_symbol([*args, *kwargs.values()]) else function)(*args, **kwargs)


def _hasattr(holder: object, name: str) -> bool:
    if isinstance(value := getattr(holder, name, _ABSENT), OneSided):
        value.give_up()
    return value is not _ABSENT


_VERSIONS = {id(plain): version for plain, version in (ARITHMETIC | ITERATION | {hasattr: _hasattr}).items()}


def _shadow(plain: Any) -> object:
    def version(*args: object, **kwargs: object) -> object:
        return callee(plain)(*args, **kwargs)

    if not isinstance(plain, type):
        return version

    class LikePlain(type):
        __call__ = staticmethod(version)
        __instancecheck__ = staticmethod(lambda instance: isinstance(instance, plain))
        __subclasscheck__ = staticmethod(lambda kind: issubclass(kind, plain))

    return LikePlain(plain.__name__, (plain,), {})


def shadows(code: types.CodeType, namespace: Mapping[str, object]) -> dict[str, object]:
    """Code without source cannot be rewritten, but its module can have these versions as globals for a while."""
    plain = ("len", "min", "max") if "type" in code.co_names else ("len", "min", "max", "int", "float")
    used = {name: namespace[name] for name in code.co_names if name in namespace}
    shadowed = {name: vars(builtins)[name] for name in plain if name in code.co_names and name not in used}
    shadowed |= {name: value for name, value in used.items() if any(value is known for known in (math, *MATH))}
    module = types.SimpleNamespace(**vars(math) | {function.__name__: _shadow(function) for function in MATH})
    return {name: module if value is math else _shadow(value) for name, value in shadowed.items()}
