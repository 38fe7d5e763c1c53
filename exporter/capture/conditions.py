"""Answering the questions that a trace asks about sizes and values. None goes unrecorded."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, Protocol

import numpy as np

from exporter.capture.assertions import catching_frame, truth_that_passes
from exporter.capture.shortcuts import shortcut_answer
from exporter.capture.signals import GraphBreak, Plan, Site
from exporter.capture.sources import EXPORTER, TORCH, describe, model_frames
from exporter.capture.symbolic import Question
from exporter.capture.values import ExampleValues
from exporter.graph.origin import Origin
from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Number
from exporter.program.statements import Block, Guard
from exporter.program.symbols import Symbols, decide, sample
from exporter.torch_internals import running_backward

_OP_ERRORS = ("BaseException", "Exception", "RuntimeError", "IndexError")
# These ask only to choose a layout or a shortcut, and the way for large sizes is right for all.
_RIGHT_EITHER_WAY = ("AccumulateGrad", "CumsumBackward0", "RepeatBackward0")
_MOST_GUESSES = 200
_RELAYS = (EXPORTER, *(os.path.join(TORCH, name) for name in ("__init__.py", "fx", "_tensor.py", "overrides.py")))
_RELAYS += (os.path.dirname(np.__file__) + os.sep,)
_OPS_IN_PYTHON = os.path.join(TORCH, "_")


class DependsOnData(RuntimeError):
    """A float that comes from an input is needed as a plain number."""


class _Tracer(Protocol):
    """What conditions need of the tracer that owns them."""

    plan: Plan
    symbols: Symbols
    example: ExampleValues
    block: Block
    is_decomposing: bool
    locate: Callable[[], tuple[str, str]]

    @property
    def is_at_top(self) -> bool: ...
    @property
    def is_lost(self) -> bool: ...
    def origin(self, op: str) -> Origin: ...
    def retrace(self) -> NoReturn: ...
    def give_up_block(self, reason: str) -> NoReturn: ...


class Conditions:
    """The oracle for the model's own code and for decompositions. Shape functions have theirs."""

    def __init__(self, tracer: _Tracer) -> None:
        self._tracer = tracer
        self._guesses = 0
        self.graph_breaks: dict[str, None] = {}  # each branch or loop that stayed Python, and why
        self.stated: dict[Expr, str] = {}  # what holds for the whole program, with the line that says so

    def truth(self, condition: Expr, question: Question) -> bool:
        if question in (Question.OR_FALSE, Question.OR_TRUE):
            return question is Question.OR_TRUE
        frame = None if self._tracer.is_decomposing else _asking_frame()
        if question in (Question.CHECK, Question.NATIVE_CHECK):
            # PyTorch's own code turns a broadcast that it cannot decide into a check for equal sizes.
            is_suspect = condition.op == "zero" and (question is Question.NATIVE_CHECK or self._tracer.is_decomposing)
            return self.follow(condition, True) if is_suspect else self.assume(condition)
        if question is Question.NATIVE and running_backward() in _RIGHT_EITHER_WAY:
            return bool(sample(condition))
        if question is Question.NATIVE or frame is None:
            return self.follow(condition, bool(sample(condition)))
        if (answer := shortcut_answer(condition, frame)) is not None:
            return answer
        if (passing := truth_that_passes(frame)) is not None and not catching_frame():
            return self.assume(condition if passing else ex.negate(condition)) == passing
        if not self.can_convert(frame):
            return self.follow(condition)
        self._guesses += 1  # this trace is lost, but it may find more to convert
        if self._guesses > _MOST_GUESSES:
            self._tracer.retrace()
        answer = bool(sample(condition))
        self._tracer.symbols.assume(condition if answer else ex.negate(condition))
        return answer

    def value(self, number: Expr) -> int | float:
        frame = None if self._tracer.is_decomposing else _asking_frame()
        if frame is not None and self.can_convert(frame):
            self._tracer.retrace()
        if number.kind is float and self._tracer.example.of(number, run=False) is None:
            raise DependsOnData
        return self._fixed(number)

    def _fixed(self, number: Expr) -> Any:
        value = self._at_example(number)
        if value is None:
            self._tracer.give_up_block("it needs a number that changes within it as a plain one")
        self.require(ex.equal(number, value))
        return value

    def assume(self, condition: Condition) -> bool:
        """For a condition without which eager raises. False if the example is seen to fail it."""
        tracer = self._tracer
        if not isinstance(condition, Expr):
            return condition
        if catching_frame(_OP_ERRORS):
            return self.follow(condition, True)
        if tracer.is_at_top and tracer.example.of(condition, run=False) is False:
            return False
        self._state(condition)
        return True

    def follow(self, condition: Condition, otherwise: bool | None = None) -> bool:
        """The example's answer, which the file will require. `otherwise` is for where the example gives none."""
        if (known := decide(condition)) is not None:
            return known
        tracer = self._tracer
        answer = self._at_example(condition) if tracer.is_at_top or tracer.is_decomposing or otherwise is None else None
        if answer is None and (answer := otherwise) is None:
            self._tracer.give_up_block("a question inside it can be neither answered nor converted")
        self.require(condition if answer else ex.negate(condition))
        return bool(answer)

    def follow_at(self, site: Site, condition: Condition, otherwise: bool | None = None) -> bool:
        """For a branch or a loop that could not be converted."""
        graph_break = self._note(site)
        return self.follow(condition, graph_break.safe_answer if otherwise is None else otherwise)

    def value_at(self, site: Site, number: Expr) -> int:
        self._note(site)
        return self._fixed(number)

    def _note(self, site: Site) -> GraphBreak:
        graph_break = self._tracer.plan.graph_breaks[site]
        self.graph_breaks[f"{describe(site.file, site.line)} cannot be converted as it is: {graph_break.reason}"] = None
        return graph_break

    def require(self, condition: Condition) -> None:
        if isinstance(condition, Expr) and not decide(condition):
            self._tracer.block.statements.append(Guard(condition, self._tracer.origin("requires")))
            self._state(condition)

    def _state(self, condition: Expr) -> None:
        if self._tracer.is_at_top:
            self.stated.setdefault(condition, self._tracer.locate()[0])
        self._tracer.symbols.assume(condition)

    def _at_example(self, number: Number) -> Any:
        tracer = self._tracer
        return sample(number) if tracer.is_lost else tracer.example.of(number, run=not tracer.is_decomposing)

    def convert_after(self, error: BaseException) -> None:
        """Code that needs a real int fails on a dynamic one without asking. Its converted form may not."""
        if (isinstance(error, TypeError) and "Sym" in str(error)) or "TracedArray" in str(error):
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            for frame in [caller for caller in frames if not caller.f_code.co_filename.startswith((TORCH, *_RELAYS))][
                -2:
            ]:
                self.can_convert(frame)

    def can_convert(self, frame: FrameType) -> bool:
        plan = self._tracer.plan
        if frame.f_code not in plan.converted:
            plan.to_convert[frame.f_code] = frame.f_globals
        return frame.f_code in plan.to_convert


def _asking_frame() -> FrameType | None:
    """None if it is one of PyTorch's ops that asks."""
    frame = next((frame for frame in model_frames() if not frame.f_code.co_filename.startswith(_RELAYS)), None)
    return None if frame is None or frame.f_code.co_filename.startswith(_OPS_IN_PYTHON) else frame
