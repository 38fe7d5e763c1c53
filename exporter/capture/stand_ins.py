"""Keeping a dynamic number or a merged value from answering for itself when code asks what it is.

`isinstance` and text get the right answers in any code. `type`, `is` and `except` ask nothing of an object, so
functions that have those are converted: the user's own always, and a library's if a variable holds a dynamic number.
"""

from __future__ import annotations

import contextlib
import dis
import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from exporter.capture.control_flow import lookalikes
from exporter.capture.control_flow.containers import has_dynamic_keys
from exporter.capture.control_flow.sequences import DynamicSequence
from exporter.capture.control_flow.text import Text, text_of
from exporter.capture.numbers import is_for_the_model
from exporter.capture.signals import Refusal
from exporter.capture.sources import describe
from exporter.capture.symbolic import SYMBOLIC, Node, unwrapped
from exporter.capture.tracer import Tracer, active
from exporter.isolation.code_usage import Home, Usage, home_of, is_models, usage_of
from exporter.isolation.patches import Replacement, attributes_replaced
from exporter.isolation.python_state import MUTATORS
from exporter.isolation.running_code import Watcher, on_return
from exporter.program.expressions import Expr

_IS = dis.opmap["IS_OP"]
_RELAYS = ("abc", "functools", "typing")  # they ask for a class on their caller's behalf
_KNOWING = ("torch", "exporter", "onnx_ops", "sympy")  # they tell dynamic numbers from plain ones on purpose


class StandIns(Watcher):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._given_one: dict[CodeType, dict[str, object]] = {}  # with their globals

    def ran(self, frame: FrameType) -> None:
        code, plan = frame.f_code, self._tracer.plan
        is_off_the_example = self._tracer.is_lost or not self._tracer.is_at_top
        if (
            is_off_the_example
            and home_of(code.co_filename) is Home.USER
            and code not in plan.converted
            and usage_of(code).has_while
        ):
            plan.to_convert[code] = frame.f_globals  # on this path it may never end, and a converted loop counts rounds
            if not code.co_flags & inspect.CO_GENERATOR:  # which may be here only to be closed
                self._tracer.retrace()
        may_ask = is_models(code) and ("type" in code.co_names or _IS in code.co_code[::2])
        if may_ask and (code not in plan.converted or code in plan.without_source):
            on_return(frame, self._look_at_variables)

    def called(self, owner: object, method: str, caller: FrameType) -> None:
        if method in MUTATORS and lookalikes.Lookalikes in self._tracer.notes:
            lookalikes.of(self._tracer).note_change(owner)

    def _look_at_variables(self, frame: FrameType) -> None:
        kinds = (*SYMBOLIC, Text, DynamicSequence) if "type" in frame.f_code.co_names else torch.SymBool
        if any(issubclass(type(value), kinds) for value in frame.f_locals.values()):
            self._given_one[frame.f_code] = frame.f_globals

    def convert_askers(self) -> None:
        """When the trace has ended."""
        tracer, plan = self._tracer, self._tracer.plan
        if not tracer.symbols.next_serial:
            return
        for usage, namespace in tracer.python.usages.items():
            code = usage.code
            if code in plan.converted:
                if code in self._given_one and _compares_with_bool(usage):
                    where = describe(code.co_filename, code.co_firstlineno)
                    raise Refusal(f"{where} uses `is` on a dynamic bool, and its source is not available.", "Use `==`.")
            elif (code in self._given_one and (_asks_for_type(usage) or _compares_with_bool(usage))) or (
                usage.home is Home.USER
                and (has_dynamic_keys in tracer.notes or plan.has_text or _may_ask(usage, tracer))
            ):
                plan.to_convert[code] = namespace


def _may_ask(usage: Usage, tracer: Tracer) -> bool:
    names = usage.code.co_names
    if lookalikes.of(tracer).has_mixed and not {"isinstance", "is_tensor", "hasattr", "getattr"}.isdisjoint(names):
        return True
    if "id" in names and tracer.sites:
        return True
    if "isinstance" in names and DynamicSequence in tracer.notes:
        return True
    return _asks_for_type(usage) or any(value is not None for value in _compared_by_identity(usage)) or _catches(usage)


def _asks_for_type(usage: Usage) -> bool:
    return "type" in usage.names and any(
        (step.opname, step.argval) == ("LOAD_GLOBAL", "type") for step in usage.instructions
    )


def _compared_by_identity(usage: Usage) -> Iterator[object]:
    """The constant on the right of each `is`, or else the instruction that gives that side."""
    for step, following in itertools.pairwise(usage.instructions if _IS in usage.code.co_code[::2] else ()):
        if following.opcode == _IS:
            yield step.argval if step.opname == "LOAD_CONST" else step


def _compares_with_bool(usage: Usage) -> bool:
    return any(type(value) is bool for value in _compared_by_identity(usage))


def _catches(usage: Usage) -> bool:
    """A `with` and a `finally` end their handlers with a RERAISE, but so does an `except` that does not match."""
    names = [step.opname for step in usage.instructions] if usage.code.co_exceptiontable else []
    return "CHECK_EXC_MATCH" in names or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)


def _class_of(number: Any) -> type:
    """`isinstance` and a class pattern fall back on `__class__`."""
    if (tracer := active.get()) is None or not isinstance(number.node, Node):
        return type(number)
    asker = frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _RELAYS:
        frame = frame.f_back
    if str(frame.f_globals.get("__name__")).partition(".")[0] in _KNOWING:
        return type(number)
    # In a call or an operator it is PyTorch that asks. The user's own `isinstance` gets converted.
    is_in_call = asker is frame and dis.opname[frame.f_code.co_code[frame.f_lasti]] not in ("MATCH_CLASS", "LOAD_ATTR")
    if not (is_in_call and home_of(frame.f_code.co_filename) is Home.USER):
        lookalikes.of(tracer).check_type(number)
    return number.node.pytype


def _text(number: Any, spec: str = "") -> str:
    return text_of(number, spec) if isinstance(number.node, Node) else str(number.node)


@contextlib.contextmanager
def answering_as_plain_numbers() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for kind in SYMBOLIC:
            # `setattr` would change the class of the class. The two replacements make Python read its dict anew.
            undo.enter_context(attributes_replaced([(kind, "__repr__", _text)]))
            (attributes,) = gc.get_referents(vars(kind))
            attributes["__class__"] = property(_class_of)
            undo.callback(attributes.pop, "__class__")
            undo.enter_context(attributes_replaced([(kind, "__format__", _text)]))
        yield


@contextlib.contextmanager
def comparisons_of_sizes() -> Iterator[list[tuple[str, Expr]]]:
    """Collects those that the model makes of one dynamic int with another, even where the answer is known."""
    seen: list[tuple[str, Expr]] = []  # the method, with each side

    def noting(name: str, plain: Callable[[object, object], object]) -> Replacement:
        def compare(first: object, second: object) -> object:
            if isinstance(second, torch.SymInt) and is_for_the_model():
                seen.extend((name, size) for size in map(unwrapped, (first, second)) if isinstance(size, Expr))
            return plain(first, second)

        return torch.SymInt, name, compare

    names = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
    with attributes_replaced([noting(name, getattr(torch.SymInt, name)) for name in names]):
        yield seen
