"""What converted code calls in place of Python's own syntax. On plain values, each does what that syntax does."""

# ruff: noqa: F401
from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable, Iterable

import torch

from exporter.capture.conditions import is_about_stand_in
from exporter.capture.control_flow.arithmetic import as_summand, combined, inverted
from exporter.capture.control_flow.branches import (
    Side,
    as_value,
    branch,
    choose,
    condition_of,
    if_statement,
    try_statement,
)
from exporter.capture.control_flow.builtins import callee
from exporter.capture.control_flow.comprehensions import comprehension, search
from exporter.capture.control_flow.containers import (
    concatenate,
    eq,
    is_in,
    is_same,
    ne,
    not_in,
    repeated,
    with_plain_keys,
)
from exporter.capture.control_flow.iteration import exactly, transposed, unpacked
from exporter.capture.control_flow.iterators import consumer, lazily
from exporter.capture.control_flow.lookups import new_dict, new_set, subscripted
from exporter.capture.control_flow.loops import for_loop, while_loop
from exporter.capture.control_flow.optionals import bound, is_none, nothing, present, unbound
from exporter.capture.control_flow.text import formatted, joined, modulo
from exporter.capture.failures import summary_of
from exporter.capture.signals import Place, Refusal
from exporter.capture.tracer import active, current_tracer
from exporter.isolation.code_usage import Home, home_of
from exporter.program import expressions as ex

_LISTENING = {"catch_warnings", "redirect_stdout", "redirect_stderr", "addHandler"}


def truth(value: object) -> bool | torch.SymBool:
    return as_value(condition_of(value))


def negate(value: object) -> bool | torch.SymBool:
    return as_value(ex.negate(condition_of(value)))


def both(place: Place | None, first: object, second: Side) -> object:
    return choose(place, first, second, lambda: False if isinstance(first, torch.SymBool) else first)


def either(place: Place | None, first: object, second: Side) -> object:
    return choose(place, first, lambda: True if isinstance(first, torch.SymBool) else first, second)


def passes(test: object, answer: bool) -> bool:
    """For a test whose other answer only raises."""
    condition = condition_of(test)
    if not isinstance(condition, ex.Expr):
        return condition
    return answer == current_tracer().conditions.passes(condition if answer else ex.negate(condition))


def unless_logging(test: object, functions: Callable[[], Iterable[object]]) -> object:
    """A test that only decides on a message is taken as false, unless it is known to be true."""
    condition = condition_of(test)
    if not (isinstance(condition, ex.Expr) and all(map(_is_logger, functions()))):
        return as_value(condition)
    tracer = current_tracer()
    is_heard = any(usage.home is Home.USER and usage.names & _LISTENING for usage in tracer.python.usages)
    return is_heard and tracer.conditions.follow(condition)


def _is_logger(function: object) -> bool:
    return function in (print, warnings.warn) or isinstance(getattr(function, "__self__", None), logging.Logger)


def check_caught() -> None:
    """A handler must not take an error that only a stand-in has caused."""
    tracer, error = active.get(), sys.exception()
    if tracer is None or error is None:
        return
    if isinstance(error, Refusal):
        raise error
    if is_about_stand_in(error) and home_of(sys._getframe(1).f_code.co_filename) is Home.USER:
        tracer.conditions.convert_after(error)
        raise Refusal(f"the model catches an error that eager would not raise: {summary_of(error)}")
