"""Forcing the sides of branches on values: a value is overridden where it leaves a tensor, in eager and in the graph.

Eager runs the model as written, so this also shows what the capture lost of a side that no input is known to take.
"""

from __future__ import annotations

import collections
import contextlib
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import onnx_ir as ir
import torch
from torch.overrides import TorchFunctionMode

from exporter.capture.capturing import Captured
from exporter.capture.sources import EXPORTER, TORCH, describe
from exporter.capture.values import interpreter_over_copies
from exporter.isolation.randomness import private_randomness
from exporter.isolation.running_code import unwatched
from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.interpreter import Interpreter
from exporter.program.statements import (
    Block,
    Guard,
    If,
    Loop,
    Op,
    Statement,
    blocks_of,
    operands_of,
    variables_in,
    walk,
)

aten = torch.ops.aten
Forced: TypeAlias = Mapping[str, float]  # by source line, what each value that leaves a tensor there becomes
Exits: TypeAlias = dict[str, list[float]]  # by source line, the values that left a tensor, before they were forced

_LEAVING_OPS = (aten.item.default, aten._local_scalar_dense.default)
_LEAVING_METHODS = {getattr(torch.Tensor, name) for name in ("item", "__bool__", "__int__", "__float__", "__index__")}
_RELAYS = ("__torch_function__", "handle_torch_function", unwatched.__name__)  # between a call and its mode
_MOST_READS = 200_000  # of the program's variables in one run, as a forced value may keep a loop going
_MOST_THRESHOLDS = 4


class _Unfit(Exception):
    """The forced values take the model where its results mean nothing."""


class Forcing:
    """The ways to force one program, from the example outwards."""

    def __init__(self, captured: Captured, compiled: Callable[[], ir.Model]) -> None:
        self._captured, self._compiled = captured, compiled
        self._choices = {} if captured.trains else _choices_in(captured.program.body)
        self._pending: collections.deque[Forced] = collections.deque([{}] if self._choices else [])
        self._offered: set[str] = set()
        self.sides_taken: set[tuple[str, bool]] = set()  # by the latest run that `follows`

    def __iter__(self) -> Iterator[Forced]:
        """First with nothing forced. Each run that `follows` adds the lines that it is the first to reach."""
        while self._pending:
            yield self._pending.popleft()

    @contextlib.contextmanager
    def in_eager(self, forced: Forced) -> Iterator[Exits]:
        with _ForcingMode(self._choices, forced) as mode:
            yield mode.exits

    def follows(self, forced: Forced, exits: Exits, calls: int) -> bool:
        """Whether the program lets the same values leave as eager, and stays within its guards and among numbers."""
        if not exits:
            return False
        run = _ForcedRun(self._captured, forced)
        try:
            with torch.no_grad(), private_randomness():
                run.run(self._captured.program.body.statements)
        except Exception:  # whatever an op raises, no input can take this path
            return False
        alike = [line for line, values in run.exits.items() if _are_alike(values, exits.get(line, []), calls)]
        if not forced.keys() <= set(alike):
            return False
        for line in alike:
            if line in self._choices and line not in self._offered:
                self._offered.add(line)
                self._pending += ({**forced, line: other} for other in self._choices[line].others(run.exits[line]))
        self.sides_taken = run.sides_taken
        return True

    def model(self, forced: Forced) -> ir.Model:
        """The graph that the export would give if the program had these constants."""
        body = self._captured.program.body
        blocks = {block: block.statements for block in (body, *(b for step in walk(body) for b in blocks_of(step)))}
        try:
            for block, statements in blocks.items():
                block.statements = [part for statement in statements for part in _overridden(statement, forced)]
            return self._compiled()
        finally:
            for block, statements in blocks.items():
                block.statements = statements


def described(forced: Forced) -> str:
    return "the example, forcing " + " and ".join(f"{value} at {line}" for line, value in forced.items())


class _Choice:
    """The comparisons that a value is put to once it has left its tensor."""

    def __init__(self, symbol: Expr) -> None:
        self.symbol = symbol
        self.comparisons: list[Expr] = []

    def others(self, seen: Sequence[float]) -> list[float]:
        """One for each answer that the comparisons can give and the first value seen does not."""
        if self.symbol.kind is bool:
            return [not seen[0]]
        steps = [(limit, 1 if self.symbol.kind is int else max(abs(limit), 1) / 2) for limit in self._limits()]
        values = [self.symbol.kind(limit + sign * step) for limit, step in steps for sign in (1, -1, 0)]
        found: dict[tuple[object, ...], float] = {}
        for value in (seen[0], *values):
            found.setdefault(tuple(ex.evaluate(test, {self.symbol: value}) for test in self.comparisons), value)
        return list(found.values())[1:]

    def _limits(self) -> list[float]:
        limits = [arg for test in self.comparisons for arg in test.args if not isinstance(arg, Expr)]
        limits += [-ex.terms_of(test.args[0]).get((), 0) for test in self.comparisons if len(test.args) == 1]
        return [limit for limit in dict.fromkeys(limits) if abs(limit) < 2**31][:_MOST_THRESHOLDS]


def _choices_in(body: Block) -> dict[str, _Choice]:
    """The lines worth forcing: not one that only a guard reads, that decides a `while`, or a library's unused test."""
    statements = list(walk(body))
    exits = (step for step in statements if _leaves(step))
    choices = {step.results: (step.origin.source, _Choice(step.results)) for step in exits}
    if not choices:
        return {}
    parts: dict[Expr, None] = {}
    for number in (number for step in statements if not isinstance(step, Guard) for number in operands_of(step)):
        if isinstance(number, Expr):
            ex.fold(number, lambda _: None, parts)
    for part in parts:
        if part.op in ("zero", "nonnegative", "eq", "lt", "le") and len(part.symbols) == 1:
            for symbol in part.symbols & choices.keys():
                choices[symbol][1].comparisons.append(part)
    guarded = ex.symbols_in(step.condition for step in statements if isinstance(step, Guard))
    endless = ex.symbols_in(
        step.body.outputs[0] for step in statements if isinstance(step, Loop) and step.count is None
    )
    return {
        line: choice
        for symbol, (line, choice) in choices.items()
        if symbol not in endless and (symbol.kind is bool or choice.comparisons)
        if symbol in parts or not (symbol in guarded or _is_in_library(line))
    }


def _is_in_library(line: str) -> bool:
    return "site-packages" in (getattr(sys.modules.get(line.partition("/")[0]), "__file__", None) or "")


def _leaves(statement: Statement) -> TypeGuard[Op]:
    return isinstance(statement, Op) and statement.target in _LEAVING_OPS and isinstance(statement.results, Expr)


def _overridden(statement: Statement, forced: Forced) -> list[Statement]:
    if not (_leaves(statement) and statement.origin.source in forced):
        return [statement]
    tensor, origin = statement.args[0], statement.origin
    constant = tensor.new(tensor.shape)
    return [
        Op(aten.full_like.default, [tensor, forced[origin.source]], {}, constant, (), origin),
        Op(statement.target, [constant], {}, statement.results, (), origin),
    ]


def _are_alike(ours: Sequence[float], eager: Sequence[float], calls: int) -> bool:
    pairs = zip(ours, eager, strict=False)
    return len(ours) * calls == len(eager) and all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs)


class _ForcingMode(TorchFunctionMode):
    def __init__(self, lines: Collection[str], forced: Forced) -> None:
        self._lines, self._forced = lines, forced
        self.exits: Exits = {}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in _LEAVING_METHODS:
            frame = sys._getframe(1)
            while frame.f_back is not None and frame.f_code.co_name in _RELAYS:
                frame = frame.f_back
            file = frame.f_code.co_filename
            if not file.startswith((TORCH, EXPORTER)) and (line := describe(file, frame.f_lineno)) in self._lines:
                self.exits.setdefault(line, []).append(args[0].item())
                if line in self._forced:
                    return func(torch.full_like(args[0], self._forced[line]))
        return func(*args, **(kwargs or {}))


class _ForcedRun(Interpreter):
    def __init__(self, captured: Captured, forced: Forced) -> None:
        program = captured.program
        given = dict(zip(program.inputs, (input.example for input in captured.inputs), strict=True))
        weights = {weight.variable: weight.tensor for weight in program.weights}
        vars(self).update(vars(interpreter_over_copies(given | weights, program.body)))
        self._forced, self._reads = forced, 0
        self.exits: Exits = {}
        self.sides_taken: set[tuple[str, bool]] = set()

    def value(self, operand: object) -> Any:
        self._reads += 1
        if self._reads > _MOST_READS:
            raise _Unfit
        return super().value(operand)

    def step(self, statement: Statement) -> None:
        if isinstance(statement, Guard) and not self.value(statement.condition):
            raise _Unfit
        if isinstance(statement, If):
            self.sides_taken.add((statement.origin.source, bool(self.value(statement.condition))))
        if _leaves(statement):
            self.exits.setdefault(statement.origin.source, []).append(self.value(statement.args[0]).item())
        for part in _overridden(statement, self._forced):
            super().step(part)
        if self._forced and isinstance(
            statement, Op
        ):  # what becomes of a NaN, as in a cast to an int, is not specified
            results = map(self.value, variables_in(statement.results))
            if any(isinstance(result, torch.Tensor) and result.isnan().any() for result in results):
                raise _Unfit
