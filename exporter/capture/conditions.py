"""Answering the questions that a trace asks about sizes and values. None goes unrecorded."""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import math
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn, Protocol

import numpy as np
import torch

from exporter.capture.assertions import catching_frame, truth_that_passes
from exporter.capture.op_checks import needs_guard
from exporter.capture.shortcuts import is_unchecked, shortcut_answer
from exporter.capture.signals import Internal, Plan, Refusal, Site
from exporter.capture.sources import EXPORTER, TORCH, describe, model_frames
from exporter.capture.symbolic import Question
from exporter.capture.values import ExampleValues
from exporter.graph.origin import Origin
from exporter.isolation.code_usage import Home, is_models, usage_of
from exporter.isolation.randomness import private_randomness
from exporter.isolation.silence import warnings_ignored
from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Number
from exporter.program.samples import Sample, satisfying
from exporter.program.statements import Block, Guard, variables_in
from exporter.program.symbols import Symbols, bounds, decide, sample
from exporter.program.tensors import Variable
from exporter.torch_internals import running_backward, untraced
from onnx_ops.core.arguments import leaves, map_leaves
from onnx_ops.torch_internals import OpOverload

ARITHMETIC_GUARD = "arithmetic"  # the origin of a guard that stands for an error of Python's or of an op's
# These ask only to choose a layout or a shortcut, and the way for large sizes is right for all.
_RIGHT_EITHER_WAY = ("AccumulateGrad", "CumsumBackward0", "RepeatBackward0")
_MOST_GUESSES = 200
_MOST_GUARDS = 256  # from one line: beyond that, a loop is following the example without an end in sight
_MOST_VALUES = 32  # of a number that is needed as a plain one, for each to get a side
_LARGEST_PROBE = 1 << 16  # elements
_RELAYS = (EXPORTER, *(os.path.join(TORCH, name) for name in ("__init__.py", "fx", "_tensor.py", "overrides.py")))
_RELAYS += (os.path.dirname(np.__file__) + os.sep,)
_OPS_IN_PYTHON = os.path.join(TORCH, "_")


class Caught(Internal):
    """Leaves an op's shape rule with a condition of that op, where the model might catch the op's error."""

    def __init__(self, condition: Expr) -> None:
        self.condition = condition


class _Forks(Protocol):
    def answer(self, condition: Expr) -> bool | None: ...


class _Tracer(Protocol):
    """What conditions need of the tracer that owns them."""

    plan: Plan
    symbols: Symbols
    example: ExampleValues
    block: Block
    is_decomposing: bool
    locate: Callable[[], tuple[str, str]]

    @property
    def forks(self) -> _Forks: ...
    @property
    def is_at_top(self) -> bool: ...
    @property
    def is_lost(self) -> bool: ...
    def origin(self, op: str, name: str = "") -> Origin: ...
    def retrace(self) -> NoReturn: ...
    def give_up_block(self, reason: str) -> NoReturn: ...


class Conditions:
    """The oracle for the model's own code and for decompositions. Shape functions have theirs."""

    def __init__(self, tracer: _Tracer) -> None:
        self._tracer = tracer
        self._guesses = 0
        self._guards: collections.Counter[str] = collections.Counter()
        self._op_start: int | None = None  # while an op is inferred, the serial of the first symbol that it makes
        self._op: OpOverload | None = None
        self.graph_breaks: dict[str, str] = {}  # the line of each branch or loop that has become a guard, and why
        self.stated: dict[Expr, str] = {}  # what holds for the whole program, with the line that says so

    def truth(self, condition: Expr, question: Question) -> bool:
        if question in (Question.OR_FALSE, Question.OR_TRUE):
            return question is Question.OR_TRUE
        if question is Question.REQUIRED:
            self.require(condition)
            return True
        frame = None if self._tracer.is_decomposing else _asking_frame()
        if question is Question.CHECK and frame is not None and _is_called_check(frame):
            return self.passes(condition)
        if question in (Question.CHECK, Question.NATIVE_CHECK):
            # PyTorch's own code turns a broadcast that it cannot decide into a check for equal sizes.
            is_pytorchs = question is Question.NATIVE_CHECK or self._tracer.is_decomposing
            is_suspect = (condition.op == "zero" and is_pytorchs) or (
                frame is None and self._op is None and not is_pytorchs
            )
            return self.follow(condition, True) if is_suspect else self.assume(condition)
        if question is Question.NATIVE and running_backward() in _RIGHT_EITHER_WAY:
            return bool(sample(condition))
        if question is Question.NATIVE or frame is None:
            return self.follow(condition, bool(sample(condition)))
        if (answer := shortcut_answer(condition, frame)) is not None:
            return answer
        passing = True if _is_called_check(frame) else truth_that_passes(frame)
        if passing is not None and not (catching_frame() and self.can_convert(frame)):
            return self.passes(condition if passing else ex.negate(condition)) == passing
        if self.can_convert(frame):
            return self._guess(condition)
        return (
            self.follow(condition) if frame.f_code in self._tracer.plan.without_source else self.either_way(condition)
        )

    def _guess(self, condition: Expr) -> bool:
        """This trace is lost, but it may find more to convert."""
        self._guesses += 1
        usages = [usage_of(frame.f_code) for frame in model_frames() if is_models(frame.f_code)]
        may_not_end = any(usage.has_while for usage in usages if usage.home is Home.USER or usage is usages[0])
        if may_not_end or self._guesses > _MOST_GUESSES:
            self._tracer.retrace()
        answer = bool(sample(condition))
        self._tracer.symbols.assume(condition if answer else ex.negate(condition))
        return answer

    def either_way(self, condition: Condition, otherwise: bool | None = None) -> bool:
        """A plain answer. The file has both if the code around the question can be run for each, or else a guard."""
        if (known := decide(condition)) is not None or not isinstance(condition, Expr):
            return bool(known)
        answer = self.forked(condition)
        return self.follow(condition, otherwise) if answer is None else answer

    def forked(self, condition: Expr) -> bool | None:
        """None where the file can have only one side."""
        if self._tracer.is_lost:
            return self._guess(condition)
        return None if self._op_start is not None else self._tracer.forks.answer(condition)

    def passes(self, condition: Condition, *, stands_in: bool = False) -> bool:
        """For a condition without which Python raises. It is a guard, or a branch if the model might catch that.

        `stands_in` says that the error would be Python's own, not one that the model raises.
        """
        if (known := decide(condition)) is not None or not isinstance(condition, Expr):
            return bool(known)
        tracer, asking = self._tracer, _asking_frame()
        if tracer.is_decomposing or self._op is not None or (asking is not None and is_unchecked(asking)):
            return self.assume(condition)
        if catcher := catching_frame():
            self.can_convert(catcher)
            return self.either_way(condition, True)
        if tracer.is_at_top and tracer.example.of(condition, run=False) is False:
            return self._fails(condition)
        is_pytorchs = asking is None or asking.f_code.co_filename.startswith(TORCH)
        self._check(condition) if stands_in or is_pytorchs else self.require(condition)
        return True

    def value(self, number: Expr) -> int | float:
        frame = None if self._tracer.is_decomposing else _asking_frame()
        if frame is not None and self.can_convert(frame):
            self._tracer.retrace()
        if number.kind is float and self._tracer.example.of(number, run=False) is None:
            raise Refusal(
                "Python code needs a float that depends on the inputs as a plain number, which a graph cannot give it.",
                "Keep it a tensor, or pass it to a function that takes one.",
            )
        return self._fixed(number) if frame is None else self.plain(number)

    def plain(self, number: Expr) -> Any:
        """With a side for each value, if it can have only a few."""
        low, high = bounds(number) if number.kind is int else (0, math.inf)
        if high - low >= _MOST_VALUES:
            return self._fixed(number)
        while low < high:
            is_low = number <= (middle := int(low + high) // 2)
            if (answer := decide(is_low)) is None and isinstance(is_low, Expr):
                answer = self.forked(is_low)
            if answer is None:
                return self._fixed(number)
            low, high = (low, middle) if answer else (middle + 1, high)
        return int(low)

    def _fixed(self, number: Expr) -> Any:
        value = self._at_example(number)
        if value is None:
            self._tracer.give_up_block("it needs a number that changes within it as a plain one")
        self.require(ex.equal(number, value))
        return value

    @contextlib.contextmanager
    def within_op(self, target: OpOverload) -> Iterator[None]:
        outer, self._op, self._op_start = (self._op, self._op_start), target, self._tracer.symbols.next_serial
        try:
            yield
        finally:
            self._op, self._op_start = outer

    def check_op(self, condition: Expr, target: Callable[..., object], operands: Sequence[Any]) -> None:
        """On the side where the condition fails, the op runs on zeros so as to raise the very error of eager."""
        if self.either_way(condition, True):
            return
        symbols = self._tracer.symbols
        at = symbols.scope.sample
        if ex.evaluate(condition, at):  # no sample was found that also meets the block's other facts
            at = next(satisfying(ex.negate(condition), at, symbols.declared_facts), at)
        if _can_probe(operands, at):
            _run_on_zeros(target, operands, at)
        self._tracer.give_up_block("the error of an op in it cannot be found")

    def check_broadcast(self, target: OpOverload, operands: Sequence[object]) -> None:
        """In a `try`. Elsewhere the node raises, and nothing has to be known of the sizes."""
        if torch.Tag.pointwise in target.tags or target.overloadpacket is torch.ops.aten.floor_divide:
            shapes = (reversed(tensor.shape) for tensor in variables_in(operands))
            pairs = (
                pair
                for sizes in itertools.zip_longest(*shapes, fillvalue=1)
                for pair in itertools.combinations(sizes, 2)
            )
            fits = ex.both(*(ex.either(ex.equal(a, b), ex.equal(a, 1), ex.equal(b, 1)) for a, b in pairs))
            if isinstance(fits, Expr) and decide(fits) is None and catching_frame(of_op=True):
                self.check_op(fits, target, operands)

    def check_smallest_sizes(self, target: OpOverload, operands: Sequence[object]) -> None:
        """In a `try`. A shape function may let sizes pass on which the kernel raises."""
        numbers = (n for leaf in leaves(operands) for n in (leaf.shape if isinstance(leaf, Variable) else [leaf]))
        symbols = ex.symbols_in(numbers)
        if len(symbols) != 1 or (symbol := symbols.pop()).kind is not int or not catching_frame(of_op=True):
            return
        for size in (0, 1):
            is_other = ex.negate(ex.equal(symbol, size))
            raises = not decide(is_other) and _raises_at(target, operands, {symbol: size})
            if (
                raises
                and isinstance(is_other, Expr)
                and not _raises_at(target, operands, {symbol: max(sample(symbol), 2)})
            ):
                self.check_op(is_other, target, operands)

    def assume(self, condition: Condition) -> bool:
        """For a condition without which an op raises. False if the example is seen to fail it."""
        tracer = self._tracer
        if not isinstance(condition, Expr):
            return condition
        start = self._op_start
        is_about_result = start is not None and any(symbol.serial >= start for symbol in condition.symbols)
        if decide(condition) is None and not is_about_result and catching_frame(of_op=start is not None):
            if start is not None and not tracer.is_decomposing:
                raise Caught(condition)
            return self.follow(condition, True)
        if tracer.is_at_top and tracer.example.of(condition, run=False) is False:
            return self._fails(condition)
        op = None if is_about_result or tracer.is_decomposing or decide(condition) is not None else self._op
        self._check(condition) if op is not None and needs_guard(op, condition) else self._state(condition)
        return True

    def _fails(self, condition: Expr) -> bool:
        """The error most likely ends the export. But native code, such as `getattr` with a default, may catch it."""
        self.require(ex.negate(condition))
        return False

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
        if (known := decide(condition)) is not None or not isinstance(condition, Expr):
            return bool(known)
        graph_break = self._tracer.plan.graph_breaks[site]
        guards = self._guards.total()
        safe_answer = graph_break.safe_answer if otherwise is None else otherwise
        is_settled = graph_break.safe_answer is not None and not graph_break.is_caught
        answer = (self.follow if is_settled else self.either_way)(condition, safe_answer)
        if self._guards.total() > guards:
            self.note(site)
        return answer

    def value_at(self, site: Site, number: Expr) -> int:
        guards = self._guards.total()
        value = self.plain(number)
        if self._guards.total() > guards:
            self.note(site)
        return value

    def note(self, site: Site) -> None:
        reason = self._tracer.plan.graph_breaks[site].reason
        self.graph_breaks.setdefault(describe(site.file, site.line), reason)

    def reasons(self) -> list[str]:
        return [f"{line} cannot be converted as it is: {reason}" for line, reason in self.graph_breaks.items()]

    def require(self, condition: Condition) -> None:
        if isinstance(condition, Expr) and not decide(condition):
            origin = self._tracer.origin("requires")
            self._guards[origin.source] += 1
            if self._guards[origin.source] > _MOST_GUARDS and origin.source:
                raise Refusal(
                    f"a loop that cannot be converted has come to this line {_MOST_GUARDS} times.",
                    "Give the loop a test or a `break` on a tensor, and keep its state in tensors of fixed ranks.",
                )
            if (frame := _asking_frame()) is not None and frame.f_code in self._tracer.plan.without_source:
                self.graph_breaks.setdefault(origin.source, "its source is not available; put the function in a file")
            self._tracer.block.statements.append(Guard(condition, origin))
            self._state(condition)

    def _check(self, condition: Expr) -> None:
        """A guard that turns away only what eager does."""
        self._tracer.block.statements.append(Guard(condition, self._tracer.origin(ARITHMETIC_GUARD, "requires")))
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
        if is_about_stand_in(error):
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            for frame in [caller for caller in frames if is_models(caller.f_code)][-2:]:
                self.can_convert(frame)

    def converts_caller(self) -> bool:
        """Whether the next trace will run the model's innermost function in its converted form."""
        frame = next((frame for frame in model_frames() if is_models(frame.f_code)), None)
        return frame is not None and self.can_convert(frame)

    def can_convert(self, frame: FrameType) -> bool:
        plan, code = self._tracer.plan, frame.f_code
        if code not in plan.converted:
            plan.to_convert[code] = frame.f_globals
        # A generator's loop can be converted only together with the one that takes its items.
        is_iterator = code.co_flags & inspect.CO_GENERATOR or code.co_name in ("__next__", "__getitem__")
        consumer = frame.f_back if is_iterator else None
        while (
            consumer is not None
            and consumer.f_code.co_filename.startswith(EXPORTER)
            and consumer.f_code.co_flags & inspect.CO_GENERATOR
        ):
            consumer = consumer.f_back
        is_with_consumer = consumer is not None and is_models(consumer.f_code) and self.can_convert(consumer)
        return code in plan.to_convert or is_with_consumer


def _can_probe(operands: Sequence[object], at: Sample) -> bool:
    return not any(ex.evaluate(tensor.type.numel, at) > _LARGEST_PROBE for tensor in variables_in(operands))


def _run_on_zeros(target: Callable[..., object], operands: Sequence[object], at: Sample) -> None:
    def zeros(leaf: object) -> object:
        if not isinstance(leaf, Variable):
            return ex.evaluate(leaf, at)
        return torch.zeros([ex.evaluate(size, at) for size in leaf.shape], dtype=leaf.dtype)

    with untraced():
        args, kwargs = map_leaves(zeros, operands)
        target(*args, **kwargs)


def _raises_at(target: OpOverload, operands: Sequence[object], at: Sample) -> bool:
    if not _can_probe(operands, at):
        return False
    with untraced(), private_randomness(), warnings_ignored():
        try:
            _run_on_zeros(target, operands, at)
        except (RuntimeError, IndexError, ValueError):
            return True
    return False


def is_about_stand_in(error: BaseException) -> bool:
    text = str.__str__(str(error)) if isinstance(error, (TypeError, AttributeError, Refusal)) else ""
    return any(
        name in text for name in ("SymInt", "SymFloat", "SymBool", "TracedArray", "DynamicSequence", "TensorList")
    )


def _is_called_check(asking: FrameType) -> bool:
    """Whether this frame has called `torch._assert`, `torch._check` or one of their like."""
    called = next((frame for frame in model_frames() if frame.f_back is asking), asking).f_code
    return called.co_filename.startswith(TORCH) and called.co_name.startswith(("_assert", "_check"))


def _asking_frame() -> FrameType | None:
    """None if it is one of PyTorch's ops that asks."""
    frame = next((frame for frame in model_frames() if not frame.f_code.co_filename.startswith(_RELAYS)), None)
    return None if frame is None or frame.f_code.co_filename.startswith(_OPS_IN_PYTHON) else frame
