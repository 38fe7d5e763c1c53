"""Both answers to a question that no converted `if` or loop can take, by running the code around it once for each.

That code is a *part*: a `try` statement, one round of a loop, a side of a branch, or the whole call. The If opens at
the question, and its first side is the rest of the part. Its second side is the whole part again, from the Python state
in which it began, with the same answers up to that question. So the part must not have written an outer tensor by then.
Where the two runs cannot be merged, the next trace takes the next part outwards.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from exporter.capture.assertions import catching_frame
from exporter.capture.control_flow.branches import Branch
from exporter.capture.control_flow.merging import Unmergeable, with_saved_state
from exporter.capture.control_flow.sites import Implied
from exporter.capture.control_flow.variables import Cells, Names, cells_of
from exporter.capture.signals import GraphBreak, Site
from exporter.capture.sources import model_frames, user_location
from exporter.capture.tracer import Forks, Tracer
from exporter.capture.values import may_draw
from exporter.isolation.code_usage import Home, home_of
from exporter.isolation.python_state import PythonState
from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.statements import Block, Op, Statement, blocks_of, variables_in, walk
from exporter.program.symbols import Scope
from exporter.program.tensors import ListVariable, Storage

_MOST_FORKS = 64  # within the outermost part that has any
_DEEPEST = 24  # questions on one path, which may be a loop without an end
_UNREPEATABLE = "the code before it does something else each time that it runs"
_MOST_OPS = 6000  # that such a part may record over all its runs


_Answer = tuple[frozenset[int], bool]  # with the numbers of the question's symbols, which are new in each run


@dataclasses.dataclass(eq=False)
class _Part:
    site: Site
    run: Callable[[], object]
    dead: Names
    cells: Cells
    block: Block  # in which it began
    is_block: bool  # whether it is all of that block, so that no outer part can take its questions
    asked: collections.Counter[tuple[str, int]]  # on the path so far, by line
    loops: int  # that are open around it
    is_caught: bool = False
    state: PythonState | None = None  # saved only if an earlier trace met a question here
    scope: Scope | None = None
    stretches: list[tuple[Block, int]] = dataclasses.field(default_factory=list)  # where the path's statements begin
    answers: list[_Answer] = dataclasses.field(default_factory=list)
    numbers: dict[Expr, int] = dataclasses.field(default_factory=dict)  # for symbols, in the order of their questions
    script: Sequence[_Answer] = ()  # the answers that this run has to give first
    opened: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    asked_before: collections.Counter[tuple[str, int]] = dataclasses.field(default_factory=collections.Counter)


class Reruns(Forks):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._parts: list[_Part] = []
        self._count = self._first_op = 0

    def part(
        self,
        site: Site,
        run: Callable[[], object],
        dead: Names = (),
        cells: Cells | None = None,
        is_block: bool = False,
    ) -> None:
        tracer, is_block = self._tracer, is_block or not self._parts
        asked = collections.Counter[tuple[str, int]]() if is_block else self._parts[-1].asked
        part = _Part(
            site, run, dead, cells_of(run) if cells is None else cells, tracer.block, is_block, asked, tracer.loops
        )
        is_armed = site in tracer.plan.parts
        if is_armed and not any(outer.state for outer in self._parts):
            self._count, self._first_op = 0, len(tracer.known.history)
        part.asked_before.update(asked if is_armed else ())
        self._parts.append(part)
        try:
            with_saved_state(tracer, site, [run], lambda state: self._begin(part, state)) if is_armed else run()
        finally:
            self._parts.pop()

    def answer(self, condition: Expr) -> bool | None:
        """None where the file can have only one side."""
        tracer, line = self._tracer, user_location()
        if not self._parts or tracer.plan.differentiates:
            return None
        if (every := Site(*line, Implied.EVERY_FORK)) in tracer.plan.graph_breaks:
            return self._on_one_side(every, condition, None)
        asked = self._parts[-1].asked
        asked[line] += 1
        site = Site(*line, Implied.EVERY_FORK - asked[line])
        graph_break = tracer.plan.graph_breaks.get(site)
        if graph_break is not None and graph_break.safe_answer is not None and not graph_break.is_caught:
            return self._on_one_side(site, condition, graph_break.safe_answer)
        outermost = max(place for place, part in enumerate(self._parts) if part.is_block)
        place = len(self._parts) - 1 - (graph_break.count if graph_break else 0)
        if place < outermost:
            if graph_break and graph_break.is_caught and any(map(self._can_take_error, self._parts[:outermost])):
                tracer.give_up(self._parts[outermost].site, graph_break.reason)
            return self._on_one_side(site, condition, graph_break.safe_answer if graph_break else None)
        part = self._parts[place]
        has_latest_fork = bool(part.stretches) and part.stretches[-1][0] is tracer.block
        if part is not self._parts[-1] and self._parts[place + 1].block is not tracer.block and not has_latest_fork:
            tracer.give_up_block("a question inside it needs more code around it")
        if part.state is None:
            if not place and len(tracer.known.history) > _MOST_OPS // 4:
                return None
            tracer.plan.parts.add(part.site)
            tracer.retrace()
        about = frozenset(part.numbers.setdefault(symbol, len(part.numbers)) for symbol in ex.by_age(condition.symbols))
        if len(part.answers) < len(part.script):
            expected, answer = part.script[len(part.answers)]
            if about != expected:
                tracer.give_up_block(_UNREPEATABLE)
            part.answers.append((about, answer))
            tracer.symbols.assume(condition if answer else ex.negate(condition))
            return answer
        return self._fork(part, site, condition, about)

    def _can_take_error(self, part: _Part) -> bool:
        """Whether it is a `try` or the whole call, with no Loop between it and here."""
        return part.loops == self._tracer.loops and (
            part is self._parts[0] or (not part.is_block and part.site.column >= 0)
        )

    def _on_one_side(self, site: Site, condition: Expr, safe_answer: bool | None) -> bool | None:
        conditions = self._tracer.conditions
        conditions.note(site)
        return None if safe_answer is None else conditions.follow(condition, safe_answer)

    def _begin(self, part: _Part, state: PythonState) -> None:
        part.state, part.scope = state, self._tracer.symbols.scope.child()
        part.is_caught = part is not self._parts[0] and catching_frame() is not None
        self._run(part, ())

    def _run(self, part: _Part, script: Sequence[_Answer]) -> None:
        block = self._tracer.block
        part.script, part.answers, part.stretches = script, [], [(block, len(block.statements))]
        part.numbers = {}
        part.asked.clear()
        part.asked.update(part.asked_before)
        with contextlib.ExitStack() as part.opened:
            part.run()
            if len(part.answers) < len(script):
                self._tracer.give_up_block(_UNREPEATABLE)

    def _fork(self, part: _Part, site: Site, condition: Expr, about: frozenset[int]) -> bool:
        tracer = self._tracer
        self._count += 1
        is_deep = len(part.answers) >= _DEEPEST
        if is_deep or self._count > _MOST_FORKS or len(tracer.known.history) - self._first_op > _MOST_OPS:
            tracer.plan.graph_breaks[site._replace(column=Implied.EVERY_FORK)] = GraphBreak("it has too many paths")
            tracer.retrace()
        if tracer.weights.rebound or not _can_repeat(part.stretches):
            for frame in model_frames():  # once converted, a caller may have a smaller part around the question
                if home_of(frame.f_code.co_filename) is Home.USER:
                    tracer.conditions.can_convert(frame)
            tracer.give_up(site, "the code before it writes a tensor in place or draws random numbers")
        script = [*part.answers, (about, False)]
        sides = part.run, lambda: self._run(part, script)
        branch = Branch(
            site, condition, sides, part.dead, part.cells, part.scope, part.is_caught, part is self._parts[0]
        )
        part.opened.enter_context(self._first_side(branch, part))
        part.answers.append((about, True))
        part.stretches.append((tracer.block, 0))
        return True

    @contextlib.contextmanager
    def _first_side(self, branch: Branch, part: _Part) -> Iterator[None]:
        assert part.state is not None
        try:
            with branch.first_side(part.state):
                yield
        except Unmergeable as error:
            self._tracer.give_up(branch.site, str(error))


def _can_repeat(stretches: Sequence[tuple[Block, int]]) -> bool:
    own: set[Storage] = set()
    for statement in (step for block, start in stretches for outer in block.statements[start:] for step in _in(outer)):
        if isinstance(statement, Op):
            if may_draw(statement.target, statement.args, statement.kwargs):
                return False
            if not own.issuperset(variable.storage for variable in statement.written):
                return False
            operands = variables_in([statement.args, statement.kwargs])
            if not any(isinstance(operand, ListVariable) for operand in operands):
                own |= {made.storage for made in variables_in(statement.results)} - {old.storage for old in operands}
    return True


def _in(statement: Statement) -> Iterator[Statement]:
    yield statement
    for block in blocks_of(statement):
        yield from walk(block)
