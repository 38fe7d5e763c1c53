"""What converted code calls in place of Python's own syntax. On plain values, each does what that syntax does."""

# ruff: noqa: F401
from __future__ import annotations

import torch

from exporter.capture.control_flow.arithmetic import as_summand
from exporter.capture.control_flow.branches import Side, as_value, branch, choose, condition_of, if_statement
from exporter.capture.control_flow.builtins import callee
from exporter.capture.control_flow.comprehensions import comprehension, search
from exporter.capture.control_flow.containers import concatenate, eq, is_in, is_same, item, key_in, ne, not_in, repeated
from exporter.capture.control_flow.formatting import interpolated, printable
from exporter.capture.control_flow.iteration import transposed, unpacked
from exporter.capture.control_flow.loops import for_loop, while_loop
from exporter.capture.control_flow.optionals import is_none, nothing, present
from exporter.capture.signals import Place
from exporter.capture.syntax.catching import passes, raise_if_any, try_statement
from exporter.program import expressions as ex


def truth(value: object) -> bool | torch.SymBool:
    return as_value(condition_of(value))


def negate(value: object) -> bool | torch.SymBool:
    return as_value(ex.negate(condition_of(value)))


def both(place: Place | None, first: object, second: Side) -> object:
    return choose(place, first, second, lambda: False if isinstance(first, torch.SymBool) else first)


def either(place: Place | None, first: object, second: Side) -> object:
    return choose(place, first, lambda: True if isinstance(first, torch.SymBool) else first, second)


def is_certain(test: object) -> bool:
    """For a test that only decides on a message."""
    return condition_of(test) is True
