"""All that a capture changes in PyTorch for the whole process. Each patch lasts for one trace."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.onnx._internal.exporter import _flags

from exporter.capture.overrides.arrays import TracedArray
from exporter.capture.overrides.symbolics import call_symbolic, ops_with_symbolics
from exporter.capture.overrides.table import OVERRIDES
from exporter.capture.torchscript.interpreter import run_script
from exporter.capture.tracer import active


class _TrueInThisThread:
    """A flag that leaves other threads as they are. PyTorch skips some checks under a true one."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread

    def __or__(self, other: bool) -> bool:
        return bool(self) | other

    def __and__(self, other: bool) -> bool:
        return bool(self) & other

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    __ror__, __rand__ = __or__, __and__


@contextlib.contextmanager
def patched() -> Iterator[None]:
    here = _TrueInThisThread()
    with (
        # Libraries read these three to choose a path that can be exported.
        _compiling_and_exporting(here),
        mock.patch.object(_flags, "_is_onnx_exporting", here),
        # Compiled functions run as written, and `torch.cond` hands over its branches as they are.
        torch.compiler.set_stance("force_eager"),
        # A shape function logs the error that it raises. We try some at sizes where they must fail.
        _silent_in_this_thread(logging.getLogger("torch._subclasses.fake_tensor")),
        # No mode sees these calls.
        mock.patch.object(torch, "from_numpy", _from_numpy),
        _diverted(torch.ScriptMethod),
        _diverted(torch.jit.ScriptFunction),
        _symbolics_called(),
        mock.patch.dict(OVERRIDES, ops_with_symbolics()),
    ):
        yield


def _compiling_and_exporting(flag: _TrueInThisThread) -> contextlib.AbstractContextManager[object]:
    compiler: Any = torch.compiler
    if hasattr(compiler, "_session_flags"):  # newer releases keep these for each thread themselves
        return compiler._session_flags(compiler._IS_COMPILING, compiler._IS_EXPORTING)
    return mock.patch.multiple(compiler, _is_compiling_flag=flag, _is_exporting_flag=flag)


def _is_tracing() -> bool:
    """Not in another thread, nor while the trace computes a value."""
    return active.get() is not None and torch._C._len_torch_dispatch_stack() > 0


def _from_numpy(array: Any, plain: Callable[[Any], torch.Tensor] = torch.from_numpy) -> torch.Tensor:
    return array.tensor.detach() if type(array) is TracedArray else plain(array)


def _diverted(kind: type) -> contextlib.AbstractContextManager[object]:
    plain = kind.__call__

    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (run_script if _is_tracing() and _has_graph(script) else plain)(script, *args, **kwargs)

    return mock.patch.object(kind, "__call__", call)


def _has_graph(script: Any) -> bool:
    try:
        return script.graph is not None
    except RuntimeError:  # a method written in C++
        return False


@contextlib.contextmanager
def _symbolics_called() -> Iterator[None]:
    """By way of `forward`, as libraries take a Function's `apply` when they are imported."""
    functions = {one: one.forward for one in _subclasses(torch.autograd.Function) if hasattr(one, "symbolic")}
    with contextlib.ExitStack() as patches:
        for function, forward in functions.items():
            diverted = functools.wraps(forward)(functools.partial(_forward, function, forward))
            patches.enter_context(mock.patch.object(function, "forward", staticmethod(diverted)))
        yield


def _subclasses(kind: type[object]) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _forward(function: Any, plain: Callable[..., Any], /, *args: Any) -> Any:
    if not _is_tracing():
        return plain(*args)
    inputs = args[1:] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else args
    return call_symbolic(function.symbolic, function.apply, inputs, lambda: plain(*args))


@contextlib.contextmanager
def _silent_in_this_thread(logger: logging.Logger) -> Iterator[None]:
    here = _TrueInThisThread()

    def is_from_another(record: logging.LogRecord) -> bool:
        return not here

    logger.addFilter(is_from_another)
    try:
        yield
    finally:
        logger.removeFilter(is_from_another)
