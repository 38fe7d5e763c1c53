"""Python's own functions need plain numbers. Converted code calls these versions, which pass symbols through."""

from __future__ import annotations

import builtins
import collections
import copy
import functools
import heapq
import math
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from exporter.capture.control_flow import lookalikes
from exporter.capture.control_flow.arithmetic import ARITHMETIC, MATH, bit_length
from exporter.capture.control_flow.comprehensions import search
from exporter.capture.control_flow.containers import holds_symbol
from exporter.capture.control_flow.iteration import ITERATION
from exporter.capture.control_flow.iterators import can_push, is_lazy_call
from exporter.capture.control_flow.lazy_calls import LAZY_CALLS
from exporter.capture.control_flow.lookups import METHODS, attribute_name
from exporter.capture.control_flow.loops import for_loop
from exporter.capture.control_flow.one_sided import OneSided
from exporter.capture.control_flow.sequences import DynamicSequence, is_dynamic, snapshot
from exporter.capture.control_flow.text import Text, join, reading_texts, rendered
from exporter.capture.overrides.arrays import as_operands, numpy_version
from exporter.capture.overrides.constructors import legacy_constructor
from exporter.capture.signals import Refusal
from exporter.capture.symbolic import SYMBOLIC
from exporter.capture.traced import Traced
from exporter.capture.tracer import active, current_tracer
from exporter.capture.values import may_draw
from exporter.isolation.code_usage import Home, home_of, home_of_class
from exporter.isolation.holders import base_of, contents_of, differ
from exporter.isolation.python_state import PythonState
from onnx_ops.core.arguments import leaves

_ABSENT = object()
_HOLDING = (Iterable, BaseException, torch.nn.Module, types.SimpleNamespace, functools.partial, type, super)
_CACHED = type(functools.cache(len))


def callee(function: Any) -> Any:
    if (tracer := active.get()) is None:
        return function
    if (isinstance(function, types.BuiltinFunctionType) or function is pad_sequence) and function in tracer.overrides:
        return functools.partial(tracer.overrides[function], function)  # the function mode may be off here
    if isinstance(function, types.BuiltinMethodType) and function.__name__ in _METHOD_NAMES:
        methods = (_METHODS.get((kind, function.__name__)) for kind in type(function.__self__).__mro__)
        if (method := next(filter(None, methods), None)) and _is_not_overridden(function):
            return functools.partial(method, function.__self__)
    if isinstance(function, types.MethodType) and function.__func__ is getattr(torch.SymInt, "bit_length", None):
        return functools.partial(bit_length, function.__self__)
    if isinstance(function, types.MethodDescriptorType) and function.__objclass__ is list:
        return functools.partial(_list_method, function)
    if constructor := legacy_constructor(function):
        return constructor
    if tracer.has_arrays and _is_native(function):  # which would make plain ints of the scalars among its sizes
        return lambda *args, **kwargs: function(*as_operands(args), **as_operands(kwargs))
    if isinstance(function, _CACHED):
        return functools.partial(_uncached_on_symbols, function)
    return _version_of(function, tracer.plan.has_text)


def _version_of(function: Callable[..., object], has_text: bool) -> Callable[..., object]:
    version = _VERSIONS.get(id(function)) or numpy_version(function)
    reads_text = has_text and (_is_foreign(function) if version is None else function in (int, float))
    return reading_texts(version or function) if reads_text else version or function


def _is_foreign(function: Callable[..., object]) -> bool:
    """Whether it may read a string's characters unseen. A container only holds the string."""
    if isinstance(function, (types.BuiltinFunctionType, types.MethodDescriptorType)):
        return not base_of(getattr(function, "__self__", None))
    kind = type(function.__self__) if isinstance(function, types.MethodType) else function
    if isinstance(kind, type):
        return home_of_class(kind) is Home.FRAMEWORK and not issubclass(kind, _HOLDING)
    return isinstance(function, types.FunctionType) and home_of(function.__code__.co_filename) is Home.FRAMEWORK


def _list_method(method: types.MethodDescriptorType, items: object, *args: object, **kwargs: object) -> object:
    """As in `list.append(items, item)`."""
    is_stand_in = isinstance(items, DynamicSequence)
    return (getattr(items, method.__name__) if is_stand_in else method.__get__(items))(*args, **kwargs)


def _is_native(function: object) -> bool:
    if not isinstance(function, types.BuiltinFunctionType) or function.__name__ == "from_numpy":
        return False
    return function.__module__ == "torch" or isinstance(function.__self__, torch.Tensor)


def _uncached_on_symbols(function: Any, *args: object, **kwargs: object) -> object:
    """A trace cannot tell which calls share a result, so none may change it."""
    tracer, is_dynamic_key = current_tracer(), holds_symbol([*args, *kwargs.values()])
    result = _without_effects(function.__wrapped__, args, kwargs) if is_dynamic_key else function(*args, **kwargs)
    storages = {leaf.variable.storage for leaf in leaves(result) if isinstance(leaf, Traced)}
    before = contents_of(result) if base_of(result) else None

    def check(is_changed: bool) -> None:
        if is_changed:
            raise Refusal(f"what `{function.__name__}` has cached is then changed.", "Change a copy.")

    if storages:
        tracer.op_checks.append(lambda op: check(any(written.storage in storages for written in op.written)))
    tracer.final_checks.append(lambda: check(before is not None and differ(contents_of(result), before)))
    return result


def _without_effects(function: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]) -> object:
    """Eager skips a call that it has cached."""
    tracer = current_tracer()
    state, start = PythonState(function, args, within=tracer.python), len(tracer.known.history)
    with state.watched():
        result = function(*args, **kwargs)
    if state.changes() or any(may_draw(op.target, op.args, op.kwargs) for op, _ in tracer.known.history[start:]):
        raise Refusal(f"`{function.__name__}` is cached by a dynamic key, and has side effects.", "Drop the cache.")
    return result


def _is_not_overridden(method: types.BuiltinMethodType) -> bool:
    """A version calls the method by its name, which after `super()` would lead back to the caller."""
    return isinstance(getattr(method.__self__, method.__name__), types.BuiltinMethodType)


def _getattr(holder: object, name: Any, *default: object) -> object:
    if default:
        lookalikes.of(current_tracer()).check_type(holder)
    if default and isinstance(holder, SYMBOLIC) and not hasattr(holder.node.pytype, name):
        return default[0]
    if isinstance(value := getattr(holder, attribute_name(holder, name), *default), OneSided):  # type: ignore[call-overload]
        value.give_up()
    return value


def _hasattr(holder: object, name: str) -> bool:
    is_there = _getattr(holder, name, _ABSENT) is not _ABSENT
    return hasattr(holder.node.pytype, name) if isinstance(holder, SYMBOLIC) else is_there


def _type(*args: Any) -> type:
    if len(args) != 1:
        return type(*args)
    lookalikes.of(current_tracer()).check_type(value := args[0])
    if isinstance(value, SYMBOLIC):
        return value.node.pytype
    if isinstance(value, DynamicSequence):
        return value.kind
    return str if isinstance(value, Text) else torch.Tensor if isinstance(value, Traced) else type(value)


def _isinstance(value: object, kinds: Any) -> bool:
    if isinstance(value, DynamicSequence):
        return issubclass(value.kind, kinds)
    is_instance = ARITHMETIC[isinstance](value, kinds)
    if lookalikes.of(current_tracer()).site_of(value):
        others = (False, 0, 0.0) if isinstance(value, SYMBOLIC) else (False, 0, 0.0, value)
        if any(isinstance(other, kinds) != is_instance for other in others):
            lookalikes.of(current_tracer()).check_type(value)
    return is_instance


def _id(value: object) -> int:
    marks = lookalikes.of(current_tracer())
    marks.check_identity(value)
    marks.check_which_tensor(value)
    return id(value)


def _deepcopy(value: object, memo: dict[int, object] | None = None) -> object:
    lookalikes.of(current_tracer()).check_copied(value)
    return copy.deepcopy(value, memo)


def _next(iterator: Iterator[object], *default: object) -> object:
    if not is_lazy_call(iterator):
        return next(iterator, *default)
    return search(next, lambda found: for_loop(None, iterator, found.add, found.stops), *default)


def _extend(items: list[object], others: Any) -> None:
    if is_dynamic(others) or can_push(others):
        for_loop(None, snapshot(others), lambda item: items.append(item))
    else:
        items.extend(others)


def _on_plain_lists(function: Callable[..., object]) -> Callable[..., object]:
    """For one that reads a list's memory, and so would not see the items of a dynamic one."""

    def version(*args: object, **kwargs: object) -> object:
        if any(isinstance(arg, DynamicSequence) for arg in args):
            raise Refusal(f"{function.__name__} is given a list with a dynamic length.", "Use a tensor, and `sort`.")
        return function(*args, **kwargs)

    return version


_METHODS: dict[tuple[type, str], Callable[..., object]] = {
    **METHODS,
    **{(kind, "extend"): _extend for kind in (list, collections.deque)},
    (str, "format"): lambda template, *args, **kwargs: rendered(template.format, *args, **kwargs),
    (str, "join"): join,
    (torch.Size, "numel"): math.prod,
}
_METHOD_NAMES = {name for _, name in _METHODS}
_BUILTINS: dict[Any, Callable[..., object]] = {
    **{function: functools.partial(rendered, function) for function in (str, repr, format)},
    **{function: _on_plain_lists(function) for name, function in vars(heapq).items() if name.startswith("heap")},
    getattr: _getattr,
    hasattr: _hasattr,
    id: _id,
    copy.deepcopy: _deepcopy,
    next: _next,
    isinstance: _isinstance,
    torch.is_tensor: lambda value: _isinstance(value, torch.Tensor),
    type: _type,
}
_VERSIONS: dict[int, Callable[..., object]] = {
    id(plain): version for plain, version in (ARITHMETIC | ITERATION | LAZY_CALLS | _BUILTINS).items()
}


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
    plain = ("len", "min", "max", "type") if "type" in code.co_names else ("len", "min", "max", "int", "float")
    used = {name: namespace[name] for name in code.co_names if name in namespace}
    shadowed = {name: vars(builtins)[name] for name in plain if name in code.co_names and name not in used}
    shadowed |= {name: value for name, value in used.items() if any(value is known for known in (math, *MATH))}
    module = types.SimpleNamespace(**vars(math) | {function.__name__: _shadow(function) for function in MATH})
    return {name: module if value is math else _shadow(value) for name, value in shadowed.items()}
