"""What a trace puts in place of the calls that no mode sees."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from exporter.capture.overrides.arrays import TracedArray
from exporter.capture.overrides.symbolics import call_symbolic
from exporter.capture.overrides.torch_internals import Script
from exporter.capture.torchscript.interpreter import run_script
from exporter.capture.tracer import active
from exporter.isolation.patches import Replacement, step_counts_as_numbers, torch_patched
from exporter.torch_internals import has_dispatch_mode


def patched(*, differentiates: bool = False) -> contextlib.AbstractContextManager[None]:
    replacements = [
        (torch, "from_numpy", _from_numpy),
        _diverted(torch.ScriptMethod),
        _diverted(torch.jit.ScriptFunction),
    ]
    return torch_patched([*replacements, *_symbolics_called(), *(step_counts_as_numbers() if differentiates else ())])


def _is_tracing() -> bool:
    """Not in another thread, nor while the trace computes a value."""
    return active.get() is not None and has_dispatch_mode()


def _from_numpy(array: object, plain: Callable[[object], torch.Tensor] = torch.from_numpy) -> torch.Tensor:
    return array.tensor.detach() if type(array) is TracedArray else plain(array)


def _diverted(kind: type) -> Replacement:
    plain = kind.__call__

    def call(script: Script, /, *args: object, **kwargs: object) -> object:
        return (run_script if _is_tracing() and _has_graph(script) else plain)(script, *args, **kwargs)

    return kind, "__call__", call


def _has_graph(script: Script) -> bool:
    try:
        return script.graph is not None
    except RuntimeError:  # a method written in C++
        return False


def _symbolics_called() -> Iterator[Replacement]:
    """By way of `forward`, as libraries take a Function's `apply` when they are imported."""
    for function in dict.fromkeys(_subclasses(torch.autograd.Function)):
        if hasattr(function, "symbolic"):
            diverted = functools.wraps(function.forward)(functools.partial(_forward, function, function.forward))
            yield function, "forward", staticmethod(diverted)


def _subclasses(kind: type[object]) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _forward(function: Any, plain: Callable[..., object], /, *args: object) -> object:
    if not _is_tracing():
        return plain(*args)
    inputs = args[1:] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else args
    return call_symbolic(function.symbolic, function.apply, inputs, lambda: plain(*args))
