"""Tracing both sides of a branch, once each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import CellType
from typing import Any

import torch

from exporter.capture.control_flow.merging import Grows, Merger, saved_state, with_saved_state
from exporter.capture.control_flow.sequences import UNDEFINED, DynamicSequence
from exporter.capture.control_flow.sites import site_of
from exporter.capture.control_flow.state import Changes, PythonState, Unmergeable, cells_of, unbind, value_in
from exporter.capture.failures import summary_of
from exporter.capture.overrides.arrays import tensor_of
from exporter.capture.signals import Place, Site
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.capture.syntax.exits import RESULT, RETURNED
from exporter.capture.tracer import Tracer, active, current_tracer
from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Size
from exporter.program.statements import Block, If, Operand
from exporter.program.symbols import SIZE, decide, same, sample
from exporter.program.tensors import RAGGED, ListVariable, Variable

Side = Callable[[], object]
Names = tuple[str, ...]
Cells = Mapping[str, CellType]
_DEEPEST_COPY = 6  # each one doubles what follows it


def condition_of(value: Any) -> Condition:
    """A value's truth: a plain bool wherever it is known."""
    if type(value) is bool or active.get() is None:
        return bool(value)
    if isinstance(tensor_of(value), torch.Tensor):
        value = value.item()
    elif isinstance(value, DynamicSequence):
        value = value.length
    if not isinstance(value, (Expr, *SYMBOLIC)):
        return bool(value)
    condition = ex.truth(unwrapped(value))
    known = decide(condition)
    return condition if known is None else known


def as_value(condition: Condition) -> Any:
    return current_tracer().wrapped(condition) if isinstance(condition, Expr) else condition


def branch(place: Place | None, test: object, then: Side, otherwise: Side, dead: Names = ()) -> None:
    """`dead` are the names that the sides bind and that nothing reads afterwards."""
    condition = condition_of(test)
    if isinstance(condition, Expr):
        tracer, site = current_tracer(), site_of(place)
        if site not in tracer.plan.graph_breaks:
            trace = _Branch(site, condition, (then, otherwise), dead, cells_of(then, otherwise)).trace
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
            trace = _Branch(site, condition, sides, finally_dead, cells_of(then, otherwise, rest)).trace
            return with_saved_state(tracer, site, sides, trace)
    branch(place, condition, then, otherwise, dead)
    rest()
    return None


@contextlib.contextmanager
def open_branch(
    tracer: Tracer, site: Site, condition: Expr, running: Callable[..., None], otherwise: Side, dead: Names
) -> Iterator[None]:
    """A branch whose first side is the rest of a function that is running."""
    with saved_state(tracer, site, [running]) as state:
        try:
            with _Branch(site, condition, (running, otherwise), dead, cells_of(running)).first_side(state):
                yield
        except Grows as signal:
            if any(signal.items in outer for outer in tracer.states[:-1]):
                raise
            tracer.signal = None
            raise Unmergeable("a list has different lengths on its paths") from None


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


class _Branch(Merger):
    def __init__(self, site: Site, condition: Expr, sides: tuple[Side, Side], dead: Names, cells: Cells) -> None:
        super().__init__(site)
        self._condition, self._functions, self._dead, self._cells = condition, sides, dead, cells

    def trace(self, state: PythonState) -> None:
        with self.first_side(state):
            self._functions[0]()

    @contextlib.contextmanager
    def first_side(self, state: PythonState) -> Iterator[None]:
        """The caller runs that side within. The other follows, and then the merge."""
        tracer, site = self.tracer, self.site
        self._if = If(self._condition, tracer.new_block(site), tracer.new_block(site), [], tracer.origin("cond"))
        self._changes: list[Changes] = []
        self._unread: dict[int, int] = {}
        with self._side(0, state):
            yield
        with self._side(1, state):
            self._functions[1]()
        blocks, (first, second) = (self._if.then, self._if.otherwise), self._changes
        state.write(self.merged(state, (first, second), blocks, self._unread))
        if self._if.results or any(block.statements for block in blocks):
            tracer.block.statements.append(self._if)

    @contextlib.contextmanager
    def _side(self, side: int, state: PythonState) -> Iterator[None]:
        tracer, cells = self.tracer, self._cells
        with tracer.inside(self._if.otherwise if side else self._if.then):
            tracer.symbols.assume(ex.negate(self._condition) if side else self._condition)
            try:
                yield
            except Exception as error:
                tracer.conditions.convert_after(error)
                tracer.give_up(self.site, f"one side raises {summary_of(error)}", safe_answer=bool(side))
        unbind(cells, self._dead)
        if RETURNED in cells and value_in(cells[RETURNED]) is True:
            self._unread = {id(cell): side for name, cell in cells.items() if name != RESULT}
        self._changes.append(state.changes())
        state.restore()

    def tensors(self, first: Variable, second: Variable, original: object) -> Variable | torch.Tensor:
        size = self._size_of_elements if isinstance(first, ListVariable) else self._size
        result = self.merged_variable(first, second, map(size, first.shape, second.shape))
        self._add_result(result, first, second)
        return result if isinstance(result, ListVariable) else self.tracer.wrapped(result)

    def numbers(self, first: ex.Number, second: ex.Number, original: object) -> object:
        if self.is_outer(first) and self.is_outer(second):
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
        if self.is_outer(first) and self.is_outer(second):
            return self._either(first, second)
        return self.tracer.symbols.new("size", int, self._sample(first, second), SIZE)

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
