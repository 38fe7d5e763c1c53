"""What converted code calls in place of Python's own syntax. On plain values, each does what that syntax does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from exporter.capture.control_flow.arithmetic import as_summand
from exporter.capture.control_flow.branches import as_value, branch, choose, condition_of, if_statement
from exporter.capture.control_flow.builtins import callee
from exporter.capture.control_flow.comprehensions import comprehension, search
from exporter.capture.control_flow.containers import (
    concatenate,
    eq,
    is_in,
    is_not,
    is_same,
    item,
    key_in,
    ne,
    not_in,
    repeated,
)
from exporter.capture.control_flow.formatting import interpolated, printable
from exporter.capture.control_flow.iteration import transposed, unpacked
from exporter.capture.control_flow.loops import for_loop, while_loop
from exporter.capture.control_flow.optionals import is_none, nothing, present
from exporter.capture.syntax.catching import passes, raise_if_any, try_statement
from exporter.program import expressions as ex

__all__ = [
    "as_summand",
    "branch",
    "callee",
    "choose",
    "comprehension",
    "concatenate",
    "eq",
    "for_loop",
    "if_statement",
    "interpolated",
    "is_in",
    "is_none",
    "is_not",
    "is_same",
    "item",
    "key_in",
    "ne",
    "not_in",
    "nothing",
    "passes",
    "present",
    "printable",
    "raise_if_any",
    "repeated",
    "search",
    "transposed",
    "try_statement",
    "unpacked",
    "while_loop",
]


def truth(value: Any) -> Any:
    return as_value(condition_of(value))


def negate(value: Any) -> Any:
    return as_value(ex.negate(condition_of(value)))


def both(place: Any, first: Any, second: Callable[[], Any]) -> Any:
    return choose(place, first, second, lambda: False if isinstance(first, torch.SymBool) else first)


def either(place: Any, first: Any, second: Callable[[], Any]) -> Any:
    return choose(place, first, lambda: True if isinstance(first, torch.SymBool) else first, second)


def is_certain(test: Any) -> bool:
    """For a test that only decides on a message."""
    return condition_of(test) is True
