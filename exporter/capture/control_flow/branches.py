"""Tracing both sides of a branch, once each."""

from __future__ import annotations

import contextlib
import operator
import types
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch

from exporter.capture.assertions import catching_frame
from exporter.capture.control_flow.merging import Merger, with_saved_state
from exporter.capture.control_flow.sequences import DynamicSequence
from exporter.capture.control_flow.sites import site_of
from exporter.capture.control_flow.variables import Cells, Names, cells_of, unbind
from exporter.capture.failures import summary_of
from exporter.capture.overrides.arrays import tensor_of
from exporter.capture.signals import Place, Refusal, Site, is_failure
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.capture.syntax.exits import KEPT, RESULT, RETURNED
from exporter.capture.tracer import active, current_tracer
from exporter.errors import CaptureError
from exporter.isolation.code_usage import is_models
from exporter.isolation.holders import UNDEFINED, value_in
from exporter.isolation.python_state import Changes, PythonState
from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Size
from exporter.program.statements import Block, If, Operand
from exporter.program.symbols import SIZE, Scope, decide, same, sample
from exporter.program.tensors import RAGGED, ListVariable, Variable

Side = Callable[[], object]
_DEEPEST_COPY = 6  # each one doubles what follows it


def condition_of(value: Any) -> Condition:
    """A value's truth: a plain bool wherever it is known."""
    if type(value) is bool or active.get() is None:
        return bool(value)
    if isinstance(tensor_of(value), torch.Tensor):
        value = value.item()
    elif isinstance(value, DynamicSequence):
        value = value.kind is Iterator or value.length
    elif is_models_method(value, "__bool__"):
        value = type(value).__bool__(value)
    elif is_models_method(value, "__len__") and not hasattr(value, "__bool__"):
        value = own_length(value)
    if not isinstance(value, (Expr, *SYMBOLIC)):
        return bool(value)
    condition = ex.truth(unwrapped(value))
    known = decide(condition)
    return condition if known is None else known


def is_models_method(value: object, name: str) -> bool:
    method = getattr(type(value), name, None)
    return isinstance(method, types.FunctionType) and is_models(method.__code__)


def own_length(sized: Sized) -> int:
    """`len` would make a plain int of it."""
    length = type(sized).__len__(sized)
    if not isinstance(length, torch.SymInt):
        length = operator.index(length)
    if not current_tracer().conditions.passes(unwrapped(length >= 0), stands_in=True):
        raise ValueError("__len__() should return >= 0")
    return length


def as_value(condition: Condition) -> Any:
    return current_tracer().wrapped(condition) if isinstance(condition, Expr) else condition


def branch(place: Place | None, test: object, then: Side, otherwise: Side, dead: Names = ()) -> None:
    """`dead` are the names that the sides bind and that nothing reads afterwards."""
    condition = condition_of(test)
    if isinstance(condition, Expr):
        tracer, site = current_tracer(), site_of(place)
        if site not in tracer.plan.graph_breaks:
            trace = Branch(site, condition, (then, otherwise), dead, cells_of(then, otherwise)).trace
            return with_saved_state(tracer, site, (then, otherwise), trace)
        condition = tracer.conditions.follow_at(site, condition)
    (then if condition else otherwise)()
    return None


def if_statement(
    place: Place | None, test: object, then: Side, otherwise: Side, dead: Names, rest: Side, finally_dead: Names
) -> None:
    """`rest` is what follows in its block. Where the sides cannot be merged, each first gets its own trace of that."""
    condition = condition_of(test)
    if isinstance(condition, Expr):
        tracer, site = current_tracer(), site_of(place)
        graph_break = tracer.plan.graph_breaks.get(site)
        is_first_fallback = graph_break and (graph_break.count, graph_break.safe_answer) == (1, None)
        if is_first_fallback and len(tracer.states) < _DEEPEST_COPY:
            sides = _followed_by(then, rest), _followed_by(otherwise, rest)
            trace = Branch(site, condition, sides, finally_dead, cells_of(then, otherwise, rest)).trace
            return with_saved_state(tracer, site, sides, trace)
    branch(place, condition, then, otherwise, dead)
    rest()
    return None


def _followed_by(first: Side, second: Side) -> Side:
    return lambda: (first(), second())


def choose(place: Place | None, test: object, then: Side, otherwise: Side) -> Any:
    condition = condition_of(test)
    if not isinstance(condition, Expr):
        return (then if condition else otherwise)()
    result = UNDEFINED

    def keeping(side: Side) -> Side:
        def run() -> None:
            nonlocal result
            result = side()

        return run

    branch(place, condition, keeping(then), keeping(otherwise))
    return result


def try_statement(place: Place, run: Side, dead: Names) -> None:
    """The paths through a `try` or a `with` meet at its end."""
    if (tracer := active.get()) is None:
        run()
        return
    tracer.tries += 1
    try:
        tracer.forks.part(Site(*place), run, dead)
    finally:
        tracer.tries -= 1


class Branch(Merger):
    def __init__(
        self,
        site: Site,
        condition: Expr,
        sides: tuple[Side, Side],
        dead: Names,
        cells: Cells,
        start: Scope | None = None,
        is_caught: bool | None = None,
        is_whole_call: bool = False,
    ) -> None:
        """For a fork, `start` has the facts with which the second side begins again."""
        super().__init__(site)
        self._start, self._is_caught, self._is_whole_call = start, is_caught, is_whole_call
        self._condition, self._functions, self._dead, self._cells = condition, sides, dead, cells

    def trace(self, state: PythonState) -> None:
        with self.first_side(state):
            self._run(0)

    @contextlib.contextmanager
    def first_side(self, state: PythonState) -> Iterator[None]:
        """The caller runs that side within. The other follows, and then the merge."""
        tracer, site = self.tracer, self.site
        self._if = If(self._condition, tracer.new_block(site), tracer.new_block(site), [], tracer.origin("cond"))
        if self._start:
            self._if.otherwise.scope = self._start.child()
        self._changes: list[Changes] = []
        self._unread: dict[int, int] = {}
        with self._side(0, state):
            yield
        with self._side(1, state):
            self._functions[1]() if self._start else self._run(1)
        blocks, (first, second) = (self._if.then, self._if.otherwise), self._changes
        state.write(self.merged(state, (first, second), blocks, self._unread))
        self.watch_copies()
        if self._if.results or any(block.statements for block in blocks):
            tracer.block.statements.append(self._if)

    def _run(self, side: int) -> None:
        self.tracer.forks.part(self.site, self._functions[side], self._dead, self._cells, is_block=True)

    @contextlib.contextmanager
    def _side(self, side: int, state: PythonState) -> Iterator[None]:
        tracer, cells = self.tracer, self._cells
        with tracer.inside(self._if.otherwise if side else self._if.then):
            if not (side and self._start):
                tracer.symbols.assume(ex.negate(self._condition) if side else self._condition)
            try:
                yield
            except BaseException as error:
                if isinstance(error, CaptureError) or not is_failure(error):
                    raise
                tracer.conditions.convert_after(error)
                is_caught = bool(catching_frame()) if self._is_caught is None else self._is_caught
                is_caught &= not isinstance(error, Refusal)
                tracer.give_up(self.site, f"one side raises {summary_of(error)}", bool(side), is_caught)
        unbind(cells, self._dead)
        if RETURNED in cells and value_in(cells[RETURNED]) is True:
            unread = (name for name in cells if name != RESULT and KEPT + name not in self._dead)
            self._unread = {id(cells[name]): side for name in unread}
        self._changes.append(self.taken_back(state, self._is_whole_call))

    def tensors(self, first: Variable, second: Variable, original: object) -> Variable | torch.Tensor:
        size = self._size_of_elements if isinstance(first, ListVariable) else self._size
        result = self.merged_variable(first, second, map(size, first.shape, second.shape))
        self._add_result(result, first, second)
        return result if isinstance(result, ListVariable) else self.tracer.wrapped(result)

    def numbers(self, first: ex.Number, second: ex.Number, original: object) -> object:
        if self._can_hoist(first, second):
            return self.tracer.wrapped(self._either(first, second))
        kind = ex.kind_of(first)
        is_size = kind is int and all(map(self._holds_in, self._blocks, (first >= 0, second >= 0)))
        result = self.tracer.symbols.new("cond", kind, self._sample(first, second), *([SIZE] if is_size else []))
        self._add_result(result, first, second)
        return self.tracer.wrapped(result)

    def _add_result(self, result: Variable | Expr, first: Operand, second: Operand) -> None:
        self._if.results.append(result)
        self._if.then.outputs.append(first)
        self._if.otherwise.outputs.append(second)

    def _size(self, first: Size, second: Size) -> Size:
        if self._can_hoist(first, second):
            return self._either(first, second)
        return self.tracer.symbols.new("size", int, self._sample(first, second), SIZE)

    def _can_hoist(self, *numbers: ex.Number) -> bool:
        """Whether they can be computed before the branch, which may be what keeps a divisor from being zero."""
        parts: dict[Expr, None] = {}
        for number in numbers:
            if isinstance(number, Expr):
                ex.fold(number, lambda _: None, parts)
        divisors = (part.args[1] for part in parts if part.op in ("floordiv", "mod") and part.kind is int)
        return all(map(self.is_outer, numbers)) and all(decide(ex.truth(divisor)) for divisor in divisors)

    def _size_of_elements(self, first: Size, second: Size) -> Size:
        return first if RAGGED not in (first, second) and self.is_outer(first) and first == second else RAGGED

    def _either(self, first: Any, second: Any) -> Any:
        if ex.kind_of(first) is int:  # one of the two may serve on both sides
            for block, other in zip(self._blocks, (second, first), strict=True):
                with self.tracer.symbols.within(block.scope):
                    if same(first, second):
                        return other
        return ex.where(self._condition, first, second)

    def _holds_in(self, block: Block, condition: Condition) -> bool:
        with self.tracer.symbols.within(block.scope):
            return decide(condition) is True

    def _sample(self, first: ex.Number, second: ex.Number) -> ex.Number:
        side = 0 if sample(self._condition) else 1
        with self.tracer.symbols.within(self._blocks[side].scope):
            return sample((first, second)[side])
