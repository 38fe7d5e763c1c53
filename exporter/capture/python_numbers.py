"""`len(x)`, `int(n)`, `float(n)` and `math.sqrt(n)` must give plain numbers, and so they fix a dynamic size.

A module in which that happens gets versions of them that pass symbols through, for the length of a second trace.
"""

from __future__ import annotations

import contextlib
import math
import re
import types
from collections.abc import Callable, Iterator
from linecache import getlines
from typing import Any

import torch

from exporter.capture.sources import user_frame
from exporter.capture.torch_hooks import watching_fixed_numbers
from exporter.torch_internals import FakeTensor, sym_log2


def _passing_symbols(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], (torch.SymInt, torch.SymFloat, FakeTensor)):
            return plain(*args, **kwargs)
        number = args[0].item() if isinstance(args[0], FakeTensor) else args[0]
        return symbolic(torch.sym_ite(number, 1, 0) if isinstance(number, torch.SymBool) else number, *args[1:])

    return function


def _type_passing_symbols(plain: type, symbolic: Callable[..., Any]) -> type:
    class LikePlain(type):
        __call__ = staticmethod(_passing_symbols(plain, symbolic))
        __instancecheck__ = staticmethod(lambda instance: isinstance(instance, plain))
        __subclasscheck__ = staticmethod(lambda kind: issubclass(kind, plain))

    return LikePlain(plain.__name__, (plain,), {})


def _log(number: Any, base: float = math.e) -> Any:
    return sym_log2(torch.sym_float(number)) / math.log2(base)


_ON_SYMBOLS: dict[Any, Any] = {
    math.sqrt: torch.sym_sqrt,
    math.isqrt: lambda number: torch.sym_int(torch.sym_sqrt(number)),
    math.pow: lambda base, exponent: torch.sym_float(base) ** exponent,
    math.log: _log,
    math.log2: lambda number: _log(number, 2),
}
_MATH = {plain: _passing_symbols(plain, symbolic) for plain, symbolic in _ON_SYMBOLS.items()}
_SHADOWS = {
    "len": lambda sized: sized.shape[0] if isinstance(sized, FakeTensor) and sized.ndim else len(sized),
    "int": _type_passing_symbols(int, torch.sym_int),
    "float": _type_passing_symbols(float, torch.sym_float),
}
_MODULE = types.SimpleNamespace(**vars(math) | {plain.__name__: shadow for plain, shadow in _MATH.items()})
_NAMES = {*_SHADOWS, *(plain.__name__ for plain in _MATH)}
# As in `type(n) is int`, whose answer a shadow would change.
_AS_A_VALUE = r"(?:\bis|\bnot|==|!=|\btype\(.*\bin\b.*)\s*\b{}\b(?!\()"


class PythonNumbers:
    def __init__(self) -> None:
        self._noted: dict[int, dict[str, Any]] = {}  # the globals of modules
        self._shadowed = 0

    @property
    def is_worth_another_try(self) -> bool:
        return len(self._noted) > self._shadowed

    @contextlib.contextmanager
    def kept_symbolic(self) -> Iterator[None]:
        self._shadowed = len(self._noted)
        with contextlib.ExitStack() as stack:
            for namespace in self._noted.values():
                stack.enter_context(_shadowing(namespace))
            stack.enter_context(watching_fixed_numbers(self._note))
            yield

    def _note(self) -> None:
        if (frame := user_frame()) is not None and _NAMES.intersection(frame.f_code.co_names):
            self._noted[id(frame.f_globals)] = frame.f_globals


@contextlib.contextmanager
def _shadowing(namespace: dict[str, Any]) -> Iterator[None]:
    source = "".join(getlines(namespace.get("__file__") or ""))
    added = {
        name: shadow
        for name, shadow in _SHADOWS.items()
        if name not in namespace and not re.search(_AS_A_VALUE.format(name), source)
    }
    replaced = {name: plain for name, plain in namespace.items() if any(plain is known for known in (math, *_MATH))}
    namespace.update(added, **{name: _MATH.get(plain, _MODULE) for name, plain in replaced.items()})
    try:
        yield
    finally:
        namespace.update(replaced)
        for name in added:
            del namespace[name]
